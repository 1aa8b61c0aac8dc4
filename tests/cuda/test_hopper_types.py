"""Eight-bit, quantised and TF32 products, and ragged groups, on the warp-specialised kernel."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.plan import costs
from tests.cuda.families import BF16, E4M3, E5M2, F16, check
from tests.support import assert_identical, normal
from tests.support import whole_numbers as whole

pytestmark = pytest.mark.usefixtures("hopper")


def slow(*rows):
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


def shown(handle):
    return str(handle.last_operation)


def weight(k, n, dtype, *groups):
    return whole(*groups, n, k, dtype=dtype, seed=1).mT


def quantised(values, format, block, *, zeros=False):
    """With scales that are powers of two, so that every sum is exact."""
    *batch, rows, columns = values.shape
    shape = (*batch, *(-(-n // (b or n)) for n, b in zip((rows, columns), block, strict=True)))
    rng = np.random.default_rng(shape)
    scales = (2.0 ** rng.integers(-1, 2, shape)).astype("f4")
    points = rng.integers(0, 4, shape).astype("u1") if zeros else None
    return gs.Quantized(values, scales, points, format=format, block=block)


def wide(a, b):
    return gs.matmul(a, b, out_dtype=np.float32)


@pytest.mark.parametrize(
    ("a", "b", "opcode"),
    [
        ("i1", "i1", "k32.s32.s8.s8"),
        ("u1", "i1", "k32.s32.(u8.s8|s8.u8)"),
        (E4M3, E4M3, "k32.f32.e4m3.e4m3"),
        (E5M2, E4M3, "k32.f32.(e5m2.e4m3|e4m3.e5m2)"),
    ],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_eight_bit_operands(handle, uses, a, b, opcode, order):
    check(np.matmul, whole(70, 272, dtype=a), weight(272, 40, b).copy(order))
    uses(opcode, kernels=1 + (order == "C"))


def test_tf32_is_rounded_as_it_is_loaded(handle, uses):
    a, b = normal(40, 72), normal(24, 72).T
    found = gs.matmul(a, b, algorithm="tf32")
    uses("k8.f32.tf32.tf32")
    with gs.Handle(device="cpu"):
        wanted = gs.matmul(a, b, algorithm="tf32")
    assert np.median(abs(found - wanted)) < 1e-5 < np.median(abs(found - a @ b))


@pytest.mark.parametrize(("format", "dtype"), [("int8", "i1"), ("float8_e4m3fn", E4M3)])
def test_row_and_column_scales_join_the_epilogue(handle, uses, format, dtype):
    a = quantised(whole(70, 144, dtype=dtype), format, (1, None))
    check(lambda a, b: gs.relu(a @ b), a, quantised(weight(144, 40, dtype), format, (None, 1)))
    uses("k32")


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(
    ("format", "dtype", "block"),
    [
        ("float8_e4m3fn", E4M3, (128, 128)),
        *slow(("int8", "i1", (256, 1)), ("int8", "i1", (128, 24))),
    ],
)
def test_block_scales(handle, force, uses, format, dtype, block, is_swapped):
    force(Tiling(128, 64, 2), is_swapped)
    a = quantised(whole(70, 304, dtype=dtype), format, (1, 128))
    check(np.matmul, a, quantised(weight(304, 136, dtype), format, block))
    uses("k32")


def test_two_slabs_share_the_short_accumulator(handle, force, uses):
    force(Tiling(256, 32, 2, cluster=(1, 2)))
    a = quantised(whole(260, 256, dtype=E4M3), "float8_e4m3fn", (1, 128))
    check(np.matmul, a, quantised(weight(256, 40, E4M3), "float8_e4m3fn", (128, 128)))
    uses("n32k32")


WEIGHTS = [
    ("int4", (128, 1), BF16),
    ("uint4", (32, 1), F16),
    ("int8", (None, 1), BF16),
    ("nvfp4", (16, 1), BF16),
    *slow(
        ("int4", (None, 1), F16),
        ("uint4", (64, 1), BF16),
        ("uint8", (256, 1), F16),
        ("uint8", (128, 1), BF16),
        ("int8", (16, 8), F16),
        ("float8_e4m3fn", (128, 128), BF16),
        ("mxfp4", (32, 1), BF16),
        ("mxfp4", (32, 1), F16),
        ("mxfp8", (32, 1), BF16),
        ("nvfp4", (16, 1), F16),
    ),
]


def every_code(format, block, k, n, *groups):
    rng = np.random.default_rng(3)
    if format.endswith("fp4") or format == "mxfp8":
        values = rng.choice([0, 0.5, -1, 1.5, -2, 3, -4, 6], (*groups, n, k))
        values[..., :: block[0]] = 6
        values *= np.repeat(2.0 ** rng.integers(-1, 2, (*groups, n, k)), block[0], -1)[..., :k]
        values[..., 0, 0] = 6 * 448  # so that the global scale is 1
        with gs.Handle(device="cpu"):
            return gs.quantize(values.astype("f4").mT, format, block=block)
    low, high = {"int4": (-8, 8), "uint4": (0, 16), "uint8": (0, 256)}.get(format, (-128, 128))
    values = rng.integers(low, high, (*groups, n, k)).mT
    dtype = E4M3 if format.startswith("float") else "u1" if low == 0 else "i1"
    return quantised(values.astype(dtype), format, block, zeros=low == 0)


@pytest.mark.parametrize(("format", "block", "dtype"), WEIGHTS)
def test_a_weight_is_decoded_in_registers(handle, uses, format, block, dtype):
    check(wide, whole(5, 288, dtype=dtype), every_code(format, block, 288, 72))
    uses("k16.f32")
    assert "simulated" not in shown(handle) or "with 0 bank conflicts" in shown(handle)


def test_four_consumers_decode_through_a_ring_that_wraps(handle, force, uses):
    force(Tiling(256, 16, 4), True)
    w = every_code("uint4", (128, 1), 128 * 13, 264)
    check(lambda x, w: gs.matmul(x, w, split_k=1, out_dtype="f4"), whole(3, 128 * 13, dtype=F16), w)
    uses("n16k16")


def test_a_weight_of_odd_depth_on_the_left(handle, uses):
    check(wide, every_code("int4", (32, 1), 41, 72).T, whole(41, 40, dtype=BF16))
    uses("k16.f32", kernels=2)


def test_a_gated_pair_of_weights_with_split_k(handle, uses):
    def gated(x, u, v):
        return gs.relu(gs.matmul(x, u, split_k=2)) - gs.matmul(x, v, split_k=2)

    u, v = (every_code("int4", block, 384, 64) for block in [(128, 1), (None, 1)])
    check(gated, whole(3, 384, dtype=F16), u, v)
    uses("k16.f32", kernels=2)


def test_reductions_follow_every_type(handle):
    x = whole(20, 128, dtype=BF16)
    check(lambda a, b: wide(a, b).max(1), x, every_code("int4", (32, 1), 128, 72))
    check(lambda a, b: (a @ b).sum(1), whole(20, 128, dtype=E4M3), weight(128, 200, E4M3))
    assert "wgmma" in shown(handle)


ENDS = np.array([5, 5, 140, 141, 150])


def experts(x, w, bias, ends):
    return gs.grouped_matmul(x, w, ends=ends) + gs.per_group(bias, ends)


@pytest.mark.parametrize(
    ("tiling", "is_swapped"),
    [
        (Tiling(128, 64, 2, cluster=(1, 2)), False),
        (Tiling(64, 32, 1, cluster=(1, 2)), True),
        *slow((Tiling(64, 64, 1, cluster=(2, 1)), False)),
    ],
)
def test_ragged_rows(handle, force, uses, tiling, is_swapped):
    force(tiling, is_swapped)
    x, w = whole(150, 72, dtype=F16), weight(72, 136, F16, 5).copy("K")
    w[1] = x[141:] = np.nan  # an idle expert, and the neighbour of a group of one row
    check(experts, x, w, whole(5, 136, dtype=F16), ENDS)
    uses("k16")


def test_ragged_rows_that_tma_cannot_take(handle, uses):
    check(
        experts,
        whole(37, 150, dtype=F16).T,
        whole(5, 37, 21, dtype=F16),
        whole(5, 1, dtype=F16),
        ENDS,
    )
    uses("k16", kernels=3)


def test_ragged_columns(handle, uses):
    a, b = whole(5, 24, 64, dtype=BF16), weight(64, 150, BF16)
    check(lambda a, b: gs.grouped_matmul(a, b, ends=ENDS.tolist()), a, b)
    uses("k16")


@pytest.mark.parametrize("order", ["C", "F"])
def test_ragged_depth(handle, uses, order):
    a, b = whole(72, 150, dtype=F16).copy(order), whole(150, 40, dtype=F16)
    b[141:] = np.nan
    check(lambda a, b, ends: gs.grouped_matmul(a, b, ends=ends), a, b, ENDS)
    uses("k16", kernels=1 + (order == "C"))


def test_ragged_reductions(handle):
    def totals(x, w, ends):
        z = gs.grouped_matmul(x, w, ends=ends, out_dtype=np.float32)
        return z.max(1), z.sum(0)

    operands = whole(150, 16, dtype=F16), weight(16, 72, F16, 5), ENDS
    check(totals, *operands)
    check(lambda *given: totals(*given)[0], *operands)
    assert "1 kernel," in shown(handle)


@pytest.mark.parametrize("dtype", [F16, pytest.param("i1", marks=pytest.mark.slow)])
@pytest.mark.parametrize("ends", [[5, 5, 37, 38], *slow(([0, 16, 144, 150],))], ids=str)
def test_reductions_across_ragged_groups_store_no_product(handle, dtype, ends):
    """Every value is negative, so an empty split must not count as zero."""

    @gs.fuse
    def columns(x, w, ends):
        z = gs.grouped_matmul(x, w, ends=ends).astype("i4" if dtype == "i1" else "f4") - 200
        return z.argmax(0), z.min(0), z.var(0)

    operands = whole(ends[-1] + 3, 16, dtype=dtype), weight(16, 24, dtype, 4), np.array(ends)
    for found, wanted in zip(columns(*operands), columns.reference(*operands), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)
    (product,) = (x for x in shown(handle).split("\nkernel ") if "wgmma" in x)
    assert "down columns" in product and "store" not in product


def test_quantised_experts(handle, uses):
    def run(x, w, ends):
        return gs.grouped_matmul(x, w, ends=ends, out_dtype=np.float32)

    x = quantised(whole(150, 144, dtype=E4M3), "float8_e4m3fn", (1, None))
    check(run, x, quantised(weight(144, 40, E4M3, 5), "float8_e4m3fn", (None, 1)), ENDS)
    uses("k32")
    check(run, whole(150, 128, dtype=BF16), every_code("mxfp4", (32, 1), 128, 64, 5), ENDS)
    uses("k16")


@pytest.mark.parametrize("ends", [[20, 70], [90, 10], [-5, 1 << 40]], ids=str)
def test_ends_on_the_device_lead_no_kernel_astray(handle, resident, ends):
    x, w = whole(80, 16, dtype=F16), weight(16, 16, F16, 2)
    x[70:] = np.nan
    found = np.asarray(gs.grouped_matmul(resident(x), resident(w), ends=resident(np.array(ends))))
    first, last = np.maximum.accumulate(np.clip(ends, 0, 80))
    assert_identical(found[:last], np.concatenate([x[:first] @ w[0], x[first:last] @ w[1]]))
    assert not found[last:].any()


@pytest.mark.parametrize(
    ("format", "is_swapped"),
    [("float8_e4m3fn", False), *slow(("int8", False), ("float8_e4m3fn", True))],
)
def test_padding_is_zero_whatever_its_scales_are(handle, force, uses, format, is_swapped):
    force(Tiling(64, 32, 1), is_swapped)
    dtype = "i1" if format == "int8" else E4M3
    down, across = np.ones((2, 48, 1), "f4")
    down[9:] = across[32:] = np.nan
    x = gs.Quantized(whole(12, 128, dtype=dtype), down[:12], format=format, block=(1, None))
    w = weight(128, 16, dtype, 3)
    w = gs.Quantized(w, across.reshape(3, 1, 16), format=format, block=(None, 1))
    check(lambda x, w, ends: gs.grouped_matmul(x, w, ends=ends), x, w, np.array([3, 9, 9]))
    uses("k32")


def test_two_products_share_a_cut_of_k(handle, uses):
    def both(a, b, c, ends):
        return gs.grouped_matmul(a, b, ends=ends) + gs.grouped_matmul(a, c, ends=ends)

    b, c = (whole(32, 8, dtype=BF16, seed=seed) for seed in (1, 2))
    check(both, whole(32, 8, dtype=BF16).T, b, c, np.array([10, 32]))
    uses("k16")


@pytest.mark.slow
def test_a_transposed_input_meets_a_gated_pair_in_small_blocks(handle, uses):
    u, v = (every_code("int4", (16, 1), 128, 64) for _ in "uv")
    check(lambda x, u, v: wide(x, u) + wide(x, v) / 2, whole(128, 64, dtype=BF16).T, u, v)
    uses("k16", kernels=2)


@pytest.mark.slow
@pytest.mark.parametrize("tiling", [*costs.DEEP_MENU[-2:], *costs.UNFOLDING_MENU[-5:]], ids=str)
def test_the_tilings_of_special_menus(handle, force, uses, tiling):
    force(tiling._replace(cluster=(1, 2)))
    check(lambda a, b: gs.relu(a @ b), whole(200, 72, dtype=F16), weight(72, 232, F16))
    uses(f"n{tiling.columns}k16")
