"""bfloat16 rows times packed 4-bit weights, which AVX-512 decodes two steps at a time."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmsmith as gs

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
CODES = {"uint4": range(16), "int4": range(-8, 8), "mxfp4": [*FP4, *np.negative(FP4)]}


@pytest.mark.sweep(5)
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize(
    ("format", "block", "has_zeros"),
    [
        ("uint4", (32, 1), True),
        ("int4", (48, 1), True),
        ("uint4", (None, None), True),
        ("int4", (128, 1), False),
        ("mxfp4", (32, 1), False),
    ],
)
def test_every_code_less_every_zero_point(format, block, has_zeros, rows):
    rng, depth, columns = np.random.default_rng(0), 167, 150
    counts = [
        -(-length // (size or length)) for length, size in zip((depth, columns), block, strict=True)
    ]
    codes, zeros = (rng.choice(CODES[format], shape) for shape in ((depth, columns), counts))
    scales = 2.0 ** rng.integers(-2, 2, counts)
    w = gs.Quantized(codes, scales, zeros if has_zeros else None, format=format, block=block)
    x = rng.integers(-4, 5, (rows, depth)).astype(ml_dtypes.bfloat16)
    with gs.Handle(provider="reference"):
        wanted = gs.matmul(x, w, out_dtype="float32")
    assert_array_equal(gs.matmul(x, gs.pack(w), out_dtype="float32"), wanted)
