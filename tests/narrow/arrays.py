"""Quantised arrays whose products are exact in any order, and their values by plain NumPy."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.kernel.formats import SCHEMES

E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
E2M1, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu

_BYTES = {"int8": [-128, -77, -1, 0, 5, 127], "uint8": [0, 1, 77, 128, 200, 255]}
_HALVES = np.array([-6, -3, -1.5, -1, -0.5, 0, 1, 2, 4], np.float32)


def rounded_to(element, values):
    return element.reference(element.reference_codes(values))


def _short_values(element):
    """Their dtype, and some of a format's values that are short enough to sum exactly."""
    held = rounded_to(element, _HALVES)
    if element.whole:
        return held.dtype, _BYTES.get(element.name, element.whole)
    return held.dtype, _HALVES[held == _HALVES]


CODES = {name: _short_values(scheme.element) for name, scheme in SCHEMES.items()}
"""For every format that is declared."""

each_format = pytest.mark.parametrize("format", CODES)


def along_rows(format):
    return 1, SCHEMES[format].scaling.length or 32


def down_columns(format):
    return along_rows(format)[::-1]


def exact(format, shape, block, place=lambda array: array, seed=0):
    rng, (dtype, codes) = np.random.default_rng([seed, *shape]), CODES[format]
    sides = zip(shape[-2:], block, strict=True)
    counts = (*shape[:-2], *(1 if size is None else -(-length // size) for length, size in sides))
    method = SCHEMES[format].scaling.method
    scale_dtype = {"power of two": E8M0, "two levels": E4M3}.get(method, np.float32)
    return gs.Quantized(
        place(rng.choice(codes, shape).astype(dtype)),
        place(rng.choice([0.5, 1], counts).astype(scale_dtype)),
        place(rng.choice(codes, counts).astype(dtype)) if method == "zero point" else None,
        format=format,
        block=block,
        global_scale=0.25 if method == "two levels" else 1.0,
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
