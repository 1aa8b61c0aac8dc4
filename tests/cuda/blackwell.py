"""One call for each family of `tcgen05` kernels, with values whose products are exact."""

import numpy as np

import gemmsmith as gs
from gemmsmith.cuda.plan.hopper import Planner
from tests.conv.oracles import channels_last
from tests.cuda.families import BF16, E4M3, E5M2, ENDS, F16, halves
from tests.support import whole_numbers as whole

CLUSTERS = {
    "one block": ((1, 1), False),
    "blocks that share B": ((2, 1), False),
    "blocks that share A": ((1, 2), False),
    "a pair": ((2, 1), True),
    "pairs that share A": ((2, 2), True),
}


def prefer(monkeypatch, name, columns=None, widest=False):
    """Of the tilings that the planner offers, take one with such a cluster if there is one."""
    ranked = Planner.ranked

    def misses(entry):
        tiling = entry[1].tiling
        is_other = (tiling.cluster, tiling.is_paired) != CLUSTERS[name]
        distance = -tiling.columns if widest else abs(tiling.columns - (columns or tiling.columns))
        return is_other, entry[1].is_transposed, distance

    monkeypatch.setattr(Planner, "ranked", lambda planner: sorted(ranked(planner), key=misses))


def times(a, b, **options):
    return gs.matmul(a, b, algorithm="tcgen05", **options)


def product(a, b, m=150, n=72, k=144, algorithm="tcgen05", **options):
    operands = whole(m, k, dtype=a), whole(n, k, dtype=b, seed=1).T
    return lambda a, b: gs.matmul(a, b, algorithm=algorithm, **options), *operands


def in_blocks(format, *shape, seed=0):
    """Its last axis is K. The blocks' scales differ, but are powers of two."""
    rng, size = np.random.default_rng(seed), 16 if format == "nvfp4" else 32
    values = rng.choice(np.float32([-4, -2, -1, 0, 1, 2, 3]), shape)
    values[..., ::size] = 6
    scales = 2.0 ** rng.integers(0, 3, (*shape[:-1], -(-shape[-1] // size)))
    values *= scales.repeat(size, -1)[..., : shape[-1]].astype(np.float32)
    values *= 1.75 if format == "nvfp4" else 1  # so that its global scale is a power of two
    return gs.quantize(values, format, block=(1, size))


def scaled(format, m=150, n=72, k=320):
    return times, in_blocks(format, m, k), in_blocks(format, n, k, seed=1).T


def layer(x, w, bias, scale, residual):
    z = gs.relu(times(x, w) + bias) * scale[:, None] + residual
    return z, z.astype(np.float32) > 3


def reductions(a, b):
    z = times(a, b, out_dtype=np.float32)
    return z.sum(1), z.argmax(1), (z * z).sum(0), z.max()


def centred(x, w):
    z = times(x, w.T)
    return z - z.max(1, keepdims=True)


def experts(x, w, ends, scales):
    return gs.grouped_matmul(x, w, ends=ends, algorithm="tcgen05") * gs.per_group(scales, ends)


def gated(x, u, v):
    return gs.relu(times(x, u.T)) * times(x, v.T)


def rotated(x, w, sine):
    z = times(x, w.T).reshape(len(x), -1, 64)
    return z + np.concatenate([-z[..., 32:], z[..., :32]], -1) * sine


def convolution(x, w):
    return gs.conv(x, w, padding=1, out_dtype=np.float32, algorithm="tcgen05")


def planar(dtype, *shape, seed=0):
    return gs.Planar(*(whole(*shape, dtype=dtype, seed=seed + i) for i in (0, 1)))


FAMILIES = {
    "bfloat16": product(BF16, BF16),
    "mxfp8": scaled("mxfp8"),
    "float16 across K": (times, whole(144, 136, dtype=F16).T, whole(144, 128, dtype=F16)),
    "nvfp4": scaled("nvfp4"),
    "int8": product("i1", "u1"),
    "mxfp4": scaled("mxfp4"),
    "float8": product(E4M3, E5M2),
    "tf32": product("f4", "f4", k=40, algorithm="tcgen05-tf32"),
    "epilogue": (layer, *halves((150, 40), (40, 72), (72,), (150,), (150, 72))),
    "float32": product("f4", "f4", k=40),
    "gated pair": (gated, *halves((150, 72), (88, 72), (88, 72), dtype=BF16)),
    "complex": product("c8", "c8", 40, 24, 20),
    "reductions": (reductions, whole(150, 16, dtype=F16), whole(16, 300, dtype=F16)),
    "planar": (times, planar(F16, 70, 40), planar(F16, 40, 72, seed=2)),
    "ragged": (
        experts,
        whole(90, 32, dtype=E4M3),
        whole(4, 32, 24, dtype=E4M3),
        ENDS,
        whole(4, 24),
    ),
    "odd sizes": product(F16, F16, 131, 75, 41),
    "whole rows": (centred, *halves((140, 24), (296, 24))),
    "split-K": product(F16, F16, 20, 24, 400, split_k=3),
    "ragged with block scales": (
        experts,
        *(in_blocks("mxfp8", 90, 160), in_blocks("mxfp8", 4, 24, 160).mT, ENDS, whole(4, 24)),
    ),
    "batch": (times, whole(2, 1, 20, 32, dtype=F16), whole(3, 32, 24, dtype=F16)),
    "two passes": (
        lambda a, b, c, d: times(a, b) - 2 * times(c, d),
        *halves((70, 72), (72, 40), (70, 136), (136, 40)),
    ),
    "ragged K": (
        lambda a, b, ends: gs.grouped_matmul(a, b, ends=ends, algorithm="tcgen05"),
        *(whole(9, 80, dtype=BF16), whole(80, 16, dtype=BF16), ENDS),
    ),
    "convolution": (
        convolution,
        *(channels_last(whole(2, 64, 9, 9, dtype=F16)), whole(24, 64, 3, 3, dtype=F16)),
    ),
    "one row": product(BF16, BF16, 1, 136, 200),
    "gated pair with block scales": (
        gated,
        *(in_blocks("mxfp4", rows, 256, seed=rows) for rows in (40, 72)),
        in_blocks("mxfp4", 72, 256),
    ),
    "rotary": (rotated, *halves((70, 40), (256, 40), (70, 1, 64))),
    "gathered rows": (
        lambda x, i, w: times(x[i], w),
        whole(9, 32, dtype=F16),
        np.arange(40) % 9,
        whole(32, 24, dtype=F16),
    ),
    "top k": (lambda a, b: gs.topk(times(a, b), 3), *halves((40, 16), (16, 600))),
}
