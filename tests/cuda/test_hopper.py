"""The warp-specialised kernel, on the simulator and on a GPU that has `wgmma`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.cuda.plan import costs
from gemmsmith.graph.operations import OPERATIONS
from tests.cuda.families import BF16, F16, FAMILIES, HALF_PRODUCTS, centred, check, halves, layer
from tests.graph.checks import applied
from tests.support import assert_identical, normal, whole_numbers

pytestmark = pytest.mark.usefixtures("hopper")

COOPERATIVE, PINGPONG = Tiling(128, 64, 2), Tiling(128, 64, 2, is_pingpong=True)
on_gpu_only = pytest.mark.parametrize(
    "handle", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def operands(m, n, k, orders="CF", dtype=F16):
    shapes = [(m, k), (k, n)]
    return [x.copy(order) for x, order in zip(halves(*shapes, dtype=dtype), orders, strict=True)]


def shown(handle):
    return str(handle.last_operation)


@pytest.mark.parametrize("family", HALF_PRODUCTS)
def test_every_family_uses_wgmma(handle, family):
    check(*FAMILIES[family])
    assert "wgmma" in shown(handle)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_every_layout_is_multicast_with_no_bank_conflicts(handle, force, orders, cluster):
    force(COOPERATIVE._replace(cluster=cluster))
    check(np.matmul, *operands(264, 136, 136, orders))
    assert "1 kernel," in shown(handle)
    assert "simulated" not in shown(handle) or "with 0 bank conflicts" in shown(handle)


@pytest.mark.parametrize("tiling", costs.MENU, ids=lambda x: f"{x.rows}x{x.columns} {x.schedule}")
@pytest.mark.sweep(2)
def test_every_tiling_goes_round_its_ring(handle, force, tiling):
    force(tiling)
    check(np.matmul, *operands(tiling.rows + 8, 2 * tiling.columns + 8, 200, dtype=BF16))


@on_gpu_only
@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("tiling", costs.MENU, ids=lambda x: f"{x.rows}x{x.columns} {x.schedule}")
def test_no_choice_changes_the_bits(handle, force, tiling, orders):
    shapes = [(600, 1304), (1304, 1000)]
    a, b = (normal(*x, dtype=BF16).copy(order) for x, order in zip(shapes, orders, strict=True))
    force(COOPERATIVE)
    wanted = gs.fuse(np.matmul)(a, b)
    np.testing.assert_allclose(wanted.astype("f4"), a.astype("f4") @ b.astype("f4"), 2**-8, 1e-3)
    if orders == "FC" and tiling.columns % 32:
        tiling = tiling._replace(columns=32)
    for cluster, is_transposed in (((2, 1), False), ((1, 2), True)):
        force(tiling._replace(cluster=cluster), is_transposed)
        assert_identical(gs.fuse(np.matmul)(a, b), wanted)


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("columns", [32, 96])
def test_narrow_boxes_across_k(handle, force, orders, columns):
    force(Tiling(64, columns, 1, cluster=(2, 1)), is_transposed=orders == "FF")
    check(np.matmul, *operands(136, 136, 72, orders))


@pytest.mark.parametrize(
    "tiling", [COOPERATIVE._replace(columns=192), PINGPONG._replace(columns=96)]
)
def test_an_epilogues_matrices_go_through_shared_memory(handle, force, tiling):
    force(tiling)
    check(layer, *halves((264, 72), (72, 392), (392,), (264,), (264, 392)))
    assert shown(handle).count("TMA") == 3


@pytest.mark.parametrize("depth", [24, 136, 330])
@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.sweep(2)
def test_an_epilogues_inputs_are_read_during_the_product(handle, force, depth, inputs):
    force(Tiling(128, 256, 2))
    arrays = halves((264, depth), (depth, 264), *[(264, 264)] * inputs)
    check(lambda x, w, *others: (x @ w + others[0]) * others[-1], *arrays)
    ptx = PRINTER.source(handle.last_operation.launches[-1], "ptx")
    assert ptx.index("ldmatrix") < ptx.rindex("wgmma.mma_async")


@pytest.mark.parametrize("tiling", [COOPERATIVE, PINGPONG])
def test_rows_that_span_a_cluster_are_one_kernel(handle, force, tiling):
    force(tiling._replace(cluster=(1, 5)))
    check(centred, *halves((300, 24), (296, 24), (296,), (300, 296)))
    assert "1 kernel," in shown(handle)


def test_layer_norm(handle):
    def norm(x, w, scale):
        z = x @ w.T
        z = z - z.mean(1, keepdims=True)
        return z / np.sqrt((z * z).mean(1, keepdims=True) + 1e-5) * scale

    fused, arrays = gs.fuse(norm), [normal(*x, dtype=F16) for x in [(20, 64), (520, 64), (520,)]]
    np.testing.assert_allclose(fused(*arrays), fused.reference(*arrays), 2**-10, 1e-4)
    assert "1 kernel," in shown(handle)


def test_a_long_row_is_reduced_in_a_run_of_tiles(handle, force):
    force(COOPERATIVE._replace(columns=128))
    check(lambda a, b: ((a @ b).max(1), (a @ b).astype("f4").sum(0)), *operands(150, 330, 16))


@pytest.mark.parametrize("columns", [75, 136])
def test_a_result_that_tma_cannot_take_leaves_its_neighbours_alone(
    handle, force, resident, columns
):
    force(PINGPONG)
    (a, b), whole = operands(140, columns, 16), np.full((142, 153), np.nan, F16)
    whole = resident(whole)
    out = replace(whole, address=whole.address + 2 * (153 + 3), shape=(140, columns))
    assert_identical(np.asarray(gs.matmul(a, b, out=out)), a @ b)
    assert "shared memory" in shown(handle)
    assert np.isnan(np.asarray(whole)).sum() == whole.size - 140 * columns


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:70, 1:42],
        lambda x: x[:70, :82:2],
        lambda x: x[69::-1, 40::-1],
        lambda x: x.T[1:71, :41],
        lambda x: np.broadcast_to(x[0, :41], (70, 41)),
        lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel(), 41)[:560:8],
    ],
    ids=["offset", "strided", "reversed", "turned", "broadcast", "overlapping"],
)
def test_an_operand_that_tma_cannot_take_is_copied_first(handle, resident, view):
    a, b = view(whole_numbers(88, 88, dtype=F16)), whole_numbers(41, 24, dtype=F16)
    assert_identical(np.asarray(gs.matmul(resident(a), b)), a @ b)
    assert "2 kernels," in shown(handle)
    assert "wgmma" in shown(handle)


def test_what_lies_past_an_operands_edge_is_not_read(handle, resident):
    a, b = (np.full((48, 48), np.nan, F16) for _ in range(2))
    a[:37, :35], b[:35, :29] = operands(37, 29, 35)
    a, b = a[:37, :35], b[:35, :29]
    assert_identical(np.asarray(gs.matmul(resident(a), resident(b))), a @ b)
    assert "1 kernel," in shown(handle)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_plain_product_takes_a_scale_for_each_group_of_rows(handle, batch):
    def scaled(a, b, scales, ends):
        return (a @ b) * gs.per_group(scales, ends)

    check(scaled, *halves((*batch, 80, 64), (*batch, 64, 64), (3, 1)), np.array([5, 30, 80]))


def test_heads_that_interleave_are_read_in_place(handle):
    q, k = (x.transpose(0, 2, 1, 3) for x in halves((2, 24, 3, 16), (2, 40, 3, 16)))
    check(lambda q, k, bias: q @ k.mT + bias, q, k, whole_numbers(3, 24, 40, dtype=F16))
    assert "1 kernel," in shown(handle)


@pytest.mark.parametrize("slices", [2, 21])
def test_slices_of_k_are_added_before_the_epilogue(handle, slices):
    function = lambda a, b: gs.relu(gs.matmul(a, b, split_k=slices) + 3)  # noqa: E731
    check(function, *operands(9, 24, 64 * slices - 24))
    assert f"split-K  {slices} slices" in shown(handle)


def test_a_value_that_feeds_a_product_is_rounded_and_stays_on_tensor_cores(handle):
    x, u, v = halves((9, 40), (40, 24), (24, 16), dtype=BF16)
    check(lambda x, u, v: gs.relu(x @ u * 37) @ v, x, u, v)
    assert shown(handle).count("wgmma") == 2


def test_the_fallback_runs_where_the_preferred_cluster_cannot(handle, device, force, monkeypatch):
    force(COOPERATIVE._replace(cluster=(2, 1)))
    load, sizes = device.load, []

    def without_clusters(ptx, launch):
        sizes.append(launch.cluster_size)
        return load(ptx, launch) if launch.cluster_size == 1 else None

    monkeypatch.setattr(device, "load", without_clusters)
    check(np.matmul, *operands(264, 72, 72))
    assert "cluster  2 x 1 preferred; fallback 1 x 1" in shown(handle)
    assert sizes == [2, 1]


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_approximate_functions_round_as_the_precise_ones_do(handle, dtype):
    quick = [operation for operation in OPERATIONS.values() if operation.approximate]
    floors = [1e-14 * (operation.name == "gelu_tanh") for operation in quick]

    def activations(x):
        return [applied(operation, x) for operation in quick]

    with np.errstate(all="ignore"):
        x = np.arange(0, 1 << 16, 1, np.uint16).view(dtype)
        wide, fused = x.astype(np.float64), gs.fuse(activations)
        found = fused(x)
        assert "ex2.approx" in handle.last_operation.source("ptx")
        for one, exact, floor in zip(found, fused.reference(wide), floors, strict=True):
            bounds = [(exact * (1 + x) + floor * np.sign(x)).astype(dtype) for x in (-1e-5, 1e-5)]
            ends = [x.astype(np.float64) for x in (*bounds, exact.astype(dtype))]
            low, high, value = np.min(ends, 0) - floor, np.max(ends, 0) + floor, one.astype("f8")
            assert np.array_equal(np.isnan(value), np.isnan(exact))
            assert not ((value < low) | (value > high)).any()


def test_pytorchs_gates_make_nan_of_minus_infinity_at_no_cost(handle):
    def gates(x):
        return F.silu(x), F.gelu(x, approximate="tanh")

    x = torch.tensor([-np.inf, -3e38, -200, -1, 0, 2, np.nan]).bfloat16()
    torch.testing.assert_close(gs.fuse(gates)(x), gates(x), equal_nan=True)
    assert "where" not in shown(handle)


def test_a_wide_result_keeps_the_precise_functions(handle):
    fused = gs.fuse(lambda x: (gs.sigmoid(x), gs.sigmoid(x).astype(np.float32)))
    assert "approx" not in fused.plan(normal(8, dtype=F16)).source("ptx")
