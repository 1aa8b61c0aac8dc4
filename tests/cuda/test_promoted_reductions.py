"""Epilogues of a decoded weight's transposed sums, and reductions of several promoted products."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.descriptions import PRINTER
from tests.cuda.families import BF16, E4M3, F16, check, in_blocks
from tests.cuda.test_assembly import assert_assembles
from tests.cuda.test_hopper_types import every_code, slow, wide
from tests.cuda.test_reductions import assert_close
from tests.support import assert_identical
from tests.support import whole_numbers as whole


def assert_reduces_at_once(handle):
    """The kernel that multiplies is the one that reduces."""
    (text,) = (x for x in str(handle.last_operation).split("\nkernel ") if "wgmma" in x)
    assert "along rows" in text or "down columns" in text, text
    if "sums transposed" in text and "simulated" in str(handle.last_operation):
        assert "with 0 bank conflicts" in str(handle.last_operation)


def positions(z):
    return z.argmax(1), z.min(1)


def softmax(z):
    powers = np.exp(z / 256 - z.max(1, keepdims=True) / 256)
    return powers / powers.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("format", "block", "dtype"),
    [
        ("int4", (128, 1), BF16),
        *slow(("uint4", (16, 1), F16), ("int8", (None, 1), F16), ("nvfp4", (16, 1), BF16)),
    ],
)
def test_positions_along_a_decoded_weight(handle, hopper, format, block, dtype):
    x, w = whole(70, 144, dtype=dtype), every_code(format, block, 144, 264)
    check(lambda x, w: positions(wide(x, w)), x, w)
    assert_reduces_at_once(handle)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [40, 300])
@pytest.mark.parametrize(
    "function",
    [softmax, lambda z: gs.topk(z, 5), lambda z: (z, z.var(1), z.sum(0)), lambda z: z.max(0)],
    ids=["softmax", "top k", "both axes", "columns"],
)
@pytest.mark.parametrize("is_left", [False, True])
def test_every_reduction(handle, hopper, function, columns, is_left):
    x, w = (
        whole(columns if is_left else 136, 32, dtype=BF16),
        every_code("int4", (32, 1), 32, columns),
    )
    product = (lambda x, w: wide(w.T, x.T)) if is_left else wide
    assert_close(lambda x, w: function(product(x, w)), x, w, tolerance=1e-5)
    assert_reduces_at_once(handle)


@pytest.mark.slow
def test_two_weights_experts_and_gathered_rows(handle, hopper):
    x, ends = whole(140, 64, dtype=BF16), np.array([3, 3, 135])
    u, v = (every_code("int4", (32, 1), 64, 136, *groups) for groups in ((), (3,)))
    other = gs.Quantized(u.values[::-1], u.scales, format="int4", block=(32, 1))
    for function, *operands in [
        (lambda x, u, v: gs.relu(wide(x, u)) - wide(x, v), x, u, other),
        (lambda x, w, ends: gs.grouped_matmul(x, w, ends=ends, out_dtype="f4"), x, v, ends),
        (lambda x, w, rows: wide(x[rows], w), x, u, np.array([7, 139, 0, 7])),
    ]:
        check(lambda *given, function=function: positions(function(*given)), *operands)
        assert_reduces_at_once(handle)


@pytest.mark.parametrize(
    ("format", "cluster"), [("uint4", (1, 2)), *slow(("int8", (2, 1)), ("int4", (1, 1)))]
)
def test_many_rows_take_the_same_way_to_a_plain_epilogue(handle, hopper, force, format, cluster):
    force(Tiling(128, 128, 2, cluster=cluster))
    x, residual = whole(70, 32, dtype=F16), whole(70, 136, dtype=F16)
    w = every_code(format, (32, 1), 32, 136)
    check(lambda x, w, r: (gs.relu(x @ w) + r, wide(x, w) * r), x, w, residual)
    assert "sums transposed" in str(handle.last_operation)


@pytest.mark.slow
def test_two_weights_of_different_depths_with_split_k(handle, hopper, force):
    force(Tiling(128, 128, 2))
    x, u, v = whole(9, 256, dtype=BF16), whole(72, 256, dtype="i1"), whole(72, 32, dtype="i1")
    check(lambda x, u, v: wide(x, u.T) + 2 * wide(x[:, :32], v.T), x, u, v)
    check(lambda x, u: gs.matmul(x, u.T, split_k=2), x, u)
    assert "sums transposed" in str(handle.last_operation)


@pytest.mark.slow
def test_a_packed_weight_gives_a_row_the_same_bits_in_any_batch(handle, hopper):
    x = np.random.default_rng(0).standard_normal((130, 32)).astype(BF16)
    w = gs.pack(every_code("int4", (32, 1), 32, 600))
    fused = gs.fuse(lambda x, w: gs.logsumexp(wide(x, w) / 7, 1))
    assert_identical(fused(x[-1:], w), fused(x, w)[-1:])


@pytest.mark.parametrize("kind", ["FP8", pytest.param("blocks", marks=pytest.mark.slow)])
def test_three_promoted_products(handle, hopper, kind):
    def three(x, u, v, w):
        return positions((x @ u.T) * (x @ v.T) - x @ w.T)

    arrays = [whole(rows, 256, dtype=E4M3, seed=i) for i, rows in enumerate((9, 72, 72, 72))]
    if kind == "blocks":
        scales = in_blocks(72, 256, (1, 128)).scales
        how = {"format": "float8_e4m3fn", "block": (1, 128)}
        arrays = [gs.Quantized(x, scales[: len(x)], **how) for x in arrays]
    check(three, *arrays)
    assert_reduces_at_once(handle)


@pytest.mark.slow
@pytest.mark.parametrize("function", [positions, lambda z: z - z.max(1, keepdims=True)])
def test_the_four_products_of_planar_numbers(handle, hopper, function):
    a, b = (gs.Planar(whole(*x), whole(*x, seed=1)) for x in [(9, 64), (64, 136)])
    check(lambda a, b: function((a @ b).real - 2 * (a @ b).imag), a, b)
    assert_reduces_at_once(handle)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 8192])
def test_the_logits_of_a_quantised_head_take_little_memory(rows, tmp_path):
    codes, scales = np.zeros((65536, 256), "i1").T, np.ones((2, 65536), "f4")
    w = gs.Quantized(codes, scales, format="int4", block=(128, 1))
    fused = gs.fuse(lambda x, w: wide(x, w).argmax(1))
    plan = fused.plan(np.zeros((rows, 256), BF16), w, target="sm_90")
    assert plan.workspace_bytes < 1 << 20
    assert_assembles(PRINTER.source(plan.launches[0], "ptx"), "sm_90", tmp_path)
