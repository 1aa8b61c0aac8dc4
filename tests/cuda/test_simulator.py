"""The simulator finds the faults that it promises to, in kernels that have been given them."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.ampere.stages import StageLayout
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.plan.hopper import Choice, Planner
from gemmsmith.cuda.simulator.parser import SimulationError
from gemmsmith.jit import cache
from tests.cuda.families import centred, halves
from tests.support import whole_numbers

pytestmark = pytest.mark.parametrize("handle", ["cuda-sim"], indirect=True)

A = whole_numbers(40, 160, dtype=np.float16)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bar.sync 0;", "", "race in shared memory"),
        ("cp.async.wait_group 1;", "", "read before its asynchronous copy is awaited"),
        ("cp.async.wait_group 1;", "cp.async.wait_group 2;", "read before its asynchronous copy"),
        ("cp.async.commit_group ;", "", "read before its asynchronous copy is awaited"),
        ("], 16, ", "+2], 16, ", "misaligned access to 16 bytes"),
        ("], 16, ", "+12800], 16, ", "out-of-bounds access .* in an allocation of 12800"),
        (r"(ldmatrix.*)\];", r"\1+24576];", "out-of-bounds access .* of shared memory"),
        ("bar.sync 0;", "sin.approx.f32 %r1, %r1;", "does not know `sin.approx"),
    ],
)
def test_a_fault_in_the_ampere_pipeline(handle, ampere, spoil, old, new, message):
    spoil(old, new)
    with pytest.raises(SimulationError, match=message):
        gs.fuse(lambda a: a @ a.T)(A)


WAIT = r"mbarrier.try_wait[^;]*;", "setp.eq.u32 p, 0, 0;"


@pytest.mark.parametrize(
    ("function", "shapes", "tiling", "waits"),
    [
        # A full stage, an empty one, and the last releases from the rest of the cluster.
        (np.matmul, [(130, 1200), (1200, 64)], Tiling(64, 64, 1, cluster=(2, 1)), 3),
        # A patch by TMA, a turn, and two exchanges along the rows. Those make the last needless.
        (centred, [(130, 960), (128, 960), (128,), (130, 128)], Tiling(64, 64, 2, True, (1, 2)), 6),
    ],
)
def test_no_wait_on_an_mbarrier_can_go(
    handle, hopper, spoil, monkeypatch, function, shapes, tiling, waits
):
    monkeypatch.setattr(Planner, "ranked", lambda _: [(1.0, Choice(tiling, False))])
    for which in range(waits):
        spoil(*WAIT, which)
        with pytest.raises(SimulationError):
            gs.fuse(function)(*halves(*shapes))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"wgmma.wait_group.sync.aligned 0;", "", "accumulator is used before its product"),
        (r"wgmma.wait_group.sync.aligned 1;", "", "written while it is being read"),
        (r"wgmma.fence.sync.aligned ;", "", "no `wgmma.fence`"),
        (r"fence.proxy.async.shared::cta ;", "", "no proxy fence"),
        (r"bar.warp.sync -1;", "", "race in shared memory"),
        (r"cp.async.bulk.wait_group.read \d;", "", "written while it is being read"),
        (r"(expect_tx.*), %r\d+;", r"\1, 128;", "an mbarrier expects 128 bytes"),
        (r"@%p\d+ mbarrier.arrive.shared::cluster.*", "", "deadlock"),
        (r"barrier.cluster.wait ;", "", "no mbarrier has been initialised"),
    ],
)
def test_a_fault_in_the_hopper_pipeline(handle, hopper, spoil, monkeypatch, old, new, message):
    choice = Choice(Tiling(128, 256, 2, cluster=(2, 1)), False)
    monkeypatch.setattr(Planner, "ranked", lambda _: [(1.0, choice)])
    spoil(old, new, None)
    with pytest.raises(SimulationError, match=message):
        gs.fuse(np.matmul)(*halves((40, 384), (384, 256)))


def test_a_block_that_waits_for_a_later_one(handle, spoil):
    spoil(".*red.relaxed.*", "")
    with pytest.raises(SimulationError, match="deadlock"):
        gs.fuse(gs.cumsum)(np.ones(9000, np.float32))


def test_blocks_start_in_no_order_and_only_a_few_at_a_time(handle, spoil):
    spoil(r"atom.global.add.u64 (%rd\d+),.*", r"cvt.u64.u32 \1, %ctaid.x;")  # no tickets
    with pytest.raises(SimulationError, match="deadlock"):
        gs.fuse(gs.cumsum)(np.ones(50_000))


def test_the_halves_of_a_state_arrive_apart(handle, spoil):
    """The spoilt kernel trusts the whole of a state once it has seen the first half's mark."""
    spoil(r"ld.relaxed.*\{(%rd\d+), (%rd\d+)\}.*", r"\g<0> or.b64 \2, \2, 4294967296;")
    x = np.ones(50_000)
    assert not np.array_equal(gs.fuse(gs.cumsum)(x), x.cumsum())


def test_bank_conflicts_are_counted_without_the_swizzle(handle, ampere, monkeypatch):
    monkeypatch.setattr(StageLayout, "offset", lambda self, row, k: row * 64 + k * 2)
    monkeypatch.setattr(cache, "_texts", {})
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", "")
    assert np.array_equal(gs.fuse(lambda a: a @ a.T)(A), A @ A.T)
    # Each square of an ldmatrix falls in two sets of banks, and so takes three further turns.
    squares = 4 * 5 * 2 * 4 * 4  # warps, stages, steps, loads, squares
    assert f"with {3 * squares} bank conflicts" in str(handle.last_operation)


def test_a_refill_can_overtake_the_reads_of_a_subtile(handle, hopper, spoil, force):
    force(Tiling(128, 256, 2))
    spoil(r"fence.proxy.async.shared::cta ;", "", None)
    with pytest.raises(SimulationError, match="overwrite its reads, with no proxy fence"):
        gs.fuse(lambda a, b, c: a @ b + c)(*halves((40, 64), (64, 256), (40, 256)))
