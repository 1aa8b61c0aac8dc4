"""One call for each family of kernels, with small whole numbers so that results are exact."""

import ml_dtypes
import numpy as np

import gemmsmith as gs
from tests.conv.oracles import channels_last
from tests.support import assert_identical
from tests.support import whole_numbers as whole

F16, BF16 = np.float16, ml_dtypes.bfloat16
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
ENDS = np.array([5, 5, 70, 80])


def product(a, b, m=70, n=72, k=112, **options):
    """B is stored as weights are, with K contiguous."""
    operands = whole(m, k, dtype=a), whole(n, k, dtype=b, seed=1).T
    return lambda a, b: gs.matmul(a, b, **options), *operands


def layer(x, w, bias, scale, residual):
    z = gs.relu(x @ w + bias) * scale[:, None] + residual
    return z, z.astype(np.float32) > 3


def reductions(a, b):
    z = gs.matmul(a, b, out_dtype=np.float32)
    return z.sum(1), z.max(1), (z * z).sum(0), z.min(0), z.max()


def experts(x, w, ends, scales):
    return gs.grouped_matmul(x, w, ends=ends) * gs.per_group(scales, ends)


def convolution(x, w, bias):
    z = gs.conv(x, w, stride=2, padding=1, out_dtype=np.float32)
    return gs.relu(z + bias[:, None, None]), z.sum((0, 2, 3))


def gated(x, u, v):
    return gs.relu(x @ u.T) * (x @ v.T)


def two_passes(a, b, c, d):
    return a @ b - 2 * (c @ d)


def centred(x, w, bias, residual):
    """As LayerNorm does, it returns to the columns after each of two reductions."""
    z = x @ w.T + bias + residual
    shifted = z - z.max(1, keepdims=True)
    total = shifted.astype(np.float32).sum(1, keepdims=True)
    return np.where(total < -400, shifted, z), total


def halves(*shapes, dtype=F16):
    return [whole(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def scan(dtype, length, scan=gs.cumsum, **options):
    wide = np.float32 if np.dtype(dtype).itemsize == 2 else None
    return lambda x: scan(x, out_dtype=wide, **options), whole(length, dtype=dtype)


def in_blocks(rows, depth, block, format="float8_e4m3fn"):
    values = whole(rows, depth, dtype=E4M3 if format.startswith("float") else "i1")
    scales = 2.0 ** (whole(rows // block[0], depth // block[1]) % 2)
    return gs.Quantized(values, scales, format=format, block=block)


FAMILIES = {
    "float16": product(F16, F16),
    "bfloat16": product(BF16, BF16),
    "int8": product("i1", "u1"),
    "float8": product(E4M3, E5M2),
    "float16 by int8": product(F16, "i1"),
    "float32": product("f4", "f4"),
    "float64": product("f8", "f8", 33, 20, 19),
    "int64": product("i8", "i2", 33, 20, 19),
    "tf32": product("f4", "f4", algorithm="tf32"),
    "tf32x3": product("f4", "f4", 33, 20, 19, algorithm="tf32x3"),
    "complex": product("c8", "c8", 33, 20, 19),
    "split-K": product(F16, F16, 20, 24, 400, split_k=3),
    "batch": (np.matmul, whole(2, 1, 20, 32, dtype=F16), whole(3, 32, 24, dtype=F16)),
    "epilogue": (layer, *halves((70, 40), (40, 72), (72,), (70,), (70, 72))),
    "gated pair": (gated, *halves((70, 72), (88, 72), (88, 72), dtype=BF16)),
    "two passes": (two_passes, *halves((70, 72), (72, 40), (70, 136), (136, 40))),
    "whole rows": (centred, *halves((70, 24), (296, 24), (296,), (70, 296))),
    "one row": product(BF16, BF16, 1, 136, 200),
    "odd sizes": product(F16, F16, 67, 75, 41),
    "plain reductions": (lambda x: (x.sum(0), x.max(1)), whole(70, 136)),
    "reductions": (reductions, whole(70, 16, dtype=F16), whole(16, 75, dtype=F16)),
    "ragged": (
        experts,
        whole(80, 32, dtype=E4M3),
        whole(4, 32, 24, dtype=E4M3),
        ENDS,
        whole(4, 24),
    ),
    "ragged K": (
        lambda a, b, ends: gs.grouped_matmul(a, b, ends=ends),
        *(whole(9, 80, dtype=BF16), whole(80, 16, dtype=BF16), ENDS),
    ),
    "convolution": (
        convolution,
        *(channels_last(whole(2, 8, 9, 11, dtype=F16)), whole(12, 8, 3, 3, dtype=F16), whole(12)),
    ),
    "convolution by im2col": (
        convolution,
        *(channels_last(whole(2, 64, 4, 5, dtype=F16)), whole(12, 64, 3, 3, dtype=F16), whole(12)),
    ),
    "block scales": (np.matmul, in_blocks(40, 256, (1, 128)), in_blocks(24, 256, (8, 128)).T),
    "int4 weights": (np.matmul, whole(3, 256, dtype=BF16), in_blocks(72, 256, (1, 64), "int4").T),
    "depthwise": (lambda x, w: gs.conv(x, w, groups=5), whole(2, 5, 6, 7), whole(5, 1, 3, 3)),
    "element-wise": (lambda x, y: np.where(x > 0, x * y, -1), whole(37, 5), whole(5)),
    "scan of float16": scan(F16, 9000, method="matmul"),
    "scan of bfloat16 by 16": scan(BF16, 700, segment_size=16),
    "totals of float16": scan(F16, 9000, gs.segment_sum, segment_size=5000),
    "scan of float32": scan("f4", 9000, exclusive=True),
    "totals of int8": scan("i1", 80, gs.segment_sum, ends=ENDS.tolist()),
}


HALF_PRODUCTS = [
    *("float16", "bfloat16", "split-K", "batch", "epilogue", "gated pair", "two passes"),
    *("whole rows", "one row", "odd sizes", "reductions"),
]
"""Those that take `wgmma` where there is one."""


def check(function, *arrays):
    fused = gs.fuse(function)
    found, wanted = fused(*arrays), fused.reference(*arrays)
    for one, other in zip(*(x if type(x) is tuple else [x] for x in (found, wanted)), strict=True):
        assert_identical(np.asarray(one), np.asarray(other))
