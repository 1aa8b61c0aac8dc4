"""Quantised arrays whose products are exact in any order, and their values by plain NumPy."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs

E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
E2M1, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu

_HALVES = [-6, -3, -1.5, -0.5, 0, 1, 2, 4]
CODES = {
    "int8": (np.int8, [-128, -77, -1, 0, 5, 127]),
    "uint8": (np.uint8, [0, 1, 77, 128, 200, 255]),
    "int4": (np.int8, range(-8, 8)),
    "uint4": (np.uint8, range(16)),
    "float8_e4m3fn": (E4M3, _HALVES),
    "float8_e5m2": (E5M2, _HALVES),
    "mxfp8": (E4M3, _HALVES),
    "mxfp4": (E2M1, _HALVES),
    "nvfp4": (E2M1, _HALVES),
}
LENGTHS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}

each_format = pytest.mark.parametrize("format", CODES)


def along_rows(format):
    return 1, LENGTHS.get(format, 32)


def down_columns(format):
    return along_rows(format)[::-1]


def exact(format, shape, block, place=lambda array: array, seed=0):
    rng, (dtype, codes) = np.random.default_rng([seed, *shape]), CODES[format]
    sides = zip(shape[-2:], block, strict=True)
    counts = (*shape[:-2], *(1 if size is None else -(-length // size) for length, size in sides))
    scale_dtype = E8M0 if format.startswith("mx") else E4M3 if format == "nvfp4" else np.float32
    return gs.Quantized(
        place(rng.choice(codes, shape).astype(dtype)),
        place(rng.choice([0.5, 1], counts).astype(scale_dtype)),
        place(rng.choice(codes, counts).astype(dtype)) if format.startswith("u") else None,
        format=format,
        block=block,
        global_scale=0.25 if format == "nvfp4" else 1.0,
    )


def spread(x, shape, block):
    for axis, size in zip((-2, -1), block, strict=True):
        x = np.repeat(x, size or shape[axis], axis)
    return x[..., : shape[-2], : shape[-1]]


def values_of(x):
    """In float64, from the public attributes alone."""
    x = x.unpack() if isinstance(x, gs.Packed) else x
    if not isinstance(x, gs.Quantized):
        return x.astype(np.float64)
    values = x.values.astype(np.float64)
    if x.zero_points is not None:
        values -= spread(x.zero_points, x.shape, x.block)
    return values * spread(x.scales.astype(np.float64), x.shape, x.block) * x.global_scale


def assert_product(result, a, b, dtype=np.float32):
    assert (result.shape, result.dtype) == ((values_of(a) @ values_of(b)).shape, dtype)
    np.testing.assert_array_equal(result, (values_of(a) @ values_of(b)).astype(dtype))
