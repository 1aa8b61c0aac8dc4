"""`algorithm="tcgen05"`, on the simulator, and on a GPU of compute capability 10.0."""

import re

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.cuda.plan import costs, policy
from gemmsmith.cuda.plan.hopper import Choice, Planner
from gemmsmith.cuda.plan.tcgen05 import ARCHITECTURE
from gemmsmith.cuda.simulator.parser import SimulationError
from gemmsmith.cuda.targets import TARGETS
from tests.cuda import fake_driver
from tests.cuda.blackwell import CLUSTERS, FAMILIES, in_blocks, prefer, product, scaled, times
from tests.cuda.families import BF16, F16, check, halves
from tests.cuda.test_assembly import assert_assembles
from tests.support import assert_identical, slow, whole_numbers

simulated = pytest.mark.parametrize("handle", ["cuda-sim"], indirect=True)


@pytest.fixture
def blackwell(handle, device, retarget):
    """So few blocks that each has several tiles of a small product."""
    target = TARGETS["sm_100"] if device.name == "cuda-sim" else device.target
    if target.architecture.capability != 100 or not target.room_for(2):
        pytest.skip("this GPU has no tcgen05")
    retarget(target._replace(clusters=(8, 4, 2, 2, 1, 1, 1, 1)))
    return handle


def products_of(plan):
    found = [x for x in plan.launches if isinstance(x.kernel.config, HopperConfig)]
    assert found and all(x.kernel.family.startswith("tcgen05") for x in found), plan
    return found


def planned(function, *arrays):
    return gs.fuse(lambda *arrays: function(*arrays)).plan(*arrays, target="sm_100")


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep(12)
def test_every_family(blackwell, monkeypatch, family, cluster):
    prefer(monkeypatch, cluster)
    check(*FAMILIES[family])
    assert len(products_of(blackwell.last_operation)) == 1


@pytest.mark.parametrize("cluster", ["a pair", "blocks that share B"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep(11)
def test_every_family_assembles(monkeypatch, tmp_path, family, cluster):
    prefer(monkeypatch, cluster, widest=True)
    (launch,) = products_of(planned(*FAMILIES[family]))
    assert_assembles(PRINTER.source(launch, "ptx"), ARCHITECTURE, tmp_path)


@pytest.mark.parametrize("tiling", costs.TCGEN05_MENU, ids=str)
@pytest.mark.sweep(14)
def test_every_tiling_with_a_heavy_epilogue(monkeypatch, tmp_path, tiling):
    monkeypatch.setattr(Planner, "ranked", lambda _: [(1.0, Choice(tiling, False))])
    arrays = (np.empty(x, BF16) for x in [(512, 256), (768, 256), 768, (512, 768)])
    plan = planned(lambda x, w, b, r: gs.gelu(times(x, w.T) + b, "tanh") + r, *arrays)
    ptx = PRINTER.source(*products_of(plan), "ptx")
    assert_assembles(ptx, ARCHITECTURE, tmp_path)
    assert "st.global.v4" in ptx and not re.search(r"st\.shared|stmatrix|global\.shared", ptx)


@pytest.mark.parametrize("columns", [256, 192, 128, 64, 32, 16])
@pytest.mark.parametrize("cluster", ["a pair", "one block"])
@pytest.mark.parametrize("n", [264, 261])
@pytest.mark.sweep(7)
def test_every_width_in_both_layouts(blackwell, monkeypatch, columns, cluster, n):
    prefer(monkeypatch, cluster, columns)
    check(*product(BF16, BF16, 136, n, 80))
    (launch,) = products_of(blackwell.last_operation)
    config = launch.kernel.config
    assert config.tiling.columns == max(columns, 16 * config.tiling.blocks)
    assert config.warp_tile.lanes == (2 if n % 8 else 8)


@simulated
@pytest.mark.parametrize("grants", [(True, False), *slow((True,), (False,))], ids=str)
@pytest.mark.parametrize("cluster", ["pairs that share A", *slow("blocks that share B")])
@pytest.mark.parametrize("family", ["bfloat16", *slow("mxfp8")])
def test_preferred_and_fallback_clusters(blackwell, device, monkeypatch, grants, cluster, family):
    """Each block has several tiles, so it uses both buffers again."""
    monkeypatch.setattr(device, "grants_preferred", grants)
    prefer(monkeypatch, cluster, 32)
    check(*(scaled(family, 400, 200, 160) if family == "mxfp8" else product(BF16, BF16, 400, 200)))
    (launch,) = products_of(blackwell.last_operation)
    kernel = launch.kernel
    assert kernel.preferred_cluster_size == 2 * kernel.cluster_size
    assert kernel.config.order.tiles * kernel.preferred_cluster_size > 3 * kernel.blocks


@pytest.mark.parametrize("format", ["mxfp8", *slow("nvfp4", "mxfp4")])
def test_k_is_longer_than_the_ring_of_stages(blackwell, monkeypatch, format):
    prefer(monkeypatch, "a pair", 128)
    function, a, b = scaled(format, 24, 40, 1312 if format == "mxfp8" else 2592)
    check(lambda a, b: function(a, b, split_k=1), a, b)
    (launch,) = products_of(blackwell.last_operation)
    assert launch.kernel.config.passes[0].steps > launch.kernel.config.shared.stages


@pytest.mark.parametrize("format", ["mxfp4", *slow("nvfp4")])
def test_four_bit_codes_that_are_paired_across_k(blackwell, format):
    size = 16 if format == "nvfp4" else 32
    weight = np.ascontiguousarray(in_blocks(format, 39, 64).dequantize().T)
    check(times, in_blocks(format, 5, 64), gs.quantize(weight, format, block=(size, 1)))
    products_of(blackwell.last_operation)


def test_an_operand_that_is_quantised_in_the_call(blackwell):
    x, w = in_blocks("mxfp4", 5, 64).dequantize(), in_blocks("mxfp4", 24, 64, seed=1).T
    check(lambda x, w: times(gs.quantize(x, "mxfp4", block=(1, 32)), w), x, w)
    products_of(blackwell.last_operation)


def test_padding_ignores_scales_that_are_nan(blackwell):
    x = in_blocks("mxfp8", 12, 64).dequantize()
    x[9:] = np.nan
    a, b = gs.quantize(x, "mxfp8", block=(1, 32)), in_blocks("mxfp8", 2, 8, 64).mT
    found = gs.grouped_matmul(a, b, ends=[4, 9], algorithm="tcgen05")
    assert_identical(found[4:], np.vstack([x[4:9] @ b.dequantize()[1], np.zeros((3, 8), "f4")]))


def test_float32_keeps_its_accuracy_and_its_infinities(blackwell):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    exact = a.astype(np.float64) @ b
    assert abs(times(a, b) - exact).max() < 2e-5
    assert abs(gs.matmul(a, b, algorithm="tcgen05-tf32") - exact).max() > 1e-3
    a[0, 0], b[0] = np.inf, 1
    assert (times(a, b)[0] == np.inf).all()


@pytest.mark.parametrize("axis", [1, *slow(0)])
def test_too_many_scaled_products_for_a_reduction(blackwell, axis):
    def function(x, u, v, w):
        return (times(x, u.T) - times(x, v.T) + times(x, w.T)).max(axis)

    check(function, *(in_blocks("mxfp8", 8 + 16 * bool(i), 64, seed=i) for i in range(4)))
    products_of(blackwell.last_operation)


@simulated
def test_gradients_inherit_the_choice(blackwell):
    torch = pytest.importorskip("torch")
    a, b = (torch.tensor(x, requires_grad=True) for x in halves((16, 24), (24, 8)))
    found = torch.autograd.grad(times(a, b).sum(), (a, b))
    products_of(blackwell.last_operation)
    assert all(map(torch.equal, found, torch.autograd.grad((a @ b).sum(), (a, b))))


def test_c_is_not_read_when_beta_is_zero(blackwell):
    a, b = halves((20, 32), (32, 24))
    found = gs.gemm(a, b, np.full((20, 24), np.nan, F16), beta=0, algorithm="tcgen05")
    assert_identical(found, a @ b)
    (launch,) = products_of(blackwell.last_operation)
    assert sum(bool(view.row_stride) for view in launch.kernel.config.problem.views) == 1


def test_a_list_is_one_launch(blackwell, monkeypatch):
    monkeypatch.setattr(policy, "_WORTH_MAPS", 0)
    a, b = halves((140, 72), (20, 72)), halves((72, 40), (72, 136))
    for found, x, y in zip(gs.grouped_matmul(a, b, algorithm="tcgen05"), a, b, strict=True):
        assert_identical(found, x @ y)
    products_of(blackwell.last_operation)


@simulated
@pytest.mark.parametrize(
    ("pattern", "which", "message"),
    [
        (r"tcgen05.dealloc[^;]*;", 0, "dealloc"),
        (r"tcgen05.wait::ld[^;]*;", 0, "before a load is known to have ended"),
        (r"tcgen05.fence::after_thread_sync ;", None, "fence"),
    ],
)
def test_the_simulator_misses_an_instruction(blackwell, spoil, pattern, which, message):
    spoil(pattern, "", which)
    with pytest.raises(SimulationError, match=message):
        check(*product(BF16, BF16, 20, 24, 32))


def test_it_is_never_a_default():
    a, b = halves((256, 256), (256, 256))
    ptx = planned(np.matmul, a, b).source("ptx")
    assert "mma.sync" in ptx and "tcgen05" not in ptx and "sm_100a" not in ptx


def test_other_products_of_the_call_keep_their_accuracy():
    a, x = *halves((64, 64)), whole_numbers(64, 128)
    families = [x.kernel.family for x in planned(lambda a, x: times(a, a) @ x @ x.T, a, x).launches]
    assert sum("tcgen05" in family for family in families) == 1 and "tf32" not in str(families)


@pytest.mark.parametrize("target", [None, "sm_90", "sm_120"])
def test_other_hardware_refuses(target):
    with pytest.raises(gs.FusionError, match=r"(?s)tcgen05.*Leave `algorithm` out"):
        gs.fuse(times).plan(*halves((8, 8), (8, 8)), target=target)


@pytest.fixture
def b200(fake, monkeypatch):
    monkeypatch.setattr(fake_driver, "CAPABILITIES", [(10, 0), (10, 3)])
    return fake


@pytest.mark.parametrize(
    "family", ["int8", "bfloat16", "mxfp8", "mxfp4", "nvfp4", "tf32", "float8"]
)
@pytest.mark.parametrize("cluster", ["a pair", "one block"])
@pytest.mark.slow
def test_a_family_checks_itself_once(b200, monkeypatch, family, cluster):
    prefer(monkeypatch, cluster)
    counts = []
    with gs.Handle(device="cuda") as handle:
        for _ in range(2):
            b200.calls.clear()
            check(*FAMILIES[family])
            counts.append(len(b200.called("cuLaunchKernelEx")))
    assert counts[0] > counts[1] == len(handle.last_operation.launches)


def test_a_family_that_fails_its_check_writes_nothing(b200):
    b200.tamper = lambda ptx: re.sub(r"(tcgen05.mma[^;]*), %p\d+;", r"\1, 0;", ptx)
    a, out = halves((16, 16), (16, 16))
    target = b200.array(out)
    with pytest.raises(RuntimeError, match=r"tcgen05.* gives wrong results on cuda:0"):
        times(b200.array(a), b200.array(a), out=target)
    assert_identical(target.get(), out)


def test_a_later_blackwell_refuses(b200):
    with gs.Handle(device="cuda:1"), pytest.raises(gs.FusionError, match=r"capability 10\.0"):
        times(*halves((8, 8), (8, 8)))
