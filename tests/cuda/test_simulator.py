"""The simulator finds the faults that it promises to, in kernels that have been given them."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda import kernels
from gemmsmith.cuda.simulator.parser import SimulationError
from gemmsmith.cuda.codegen.ampere.stages import StageLayout
from gemmsmith.jit import cache
from tests.support import whole_numbers

A = whole_numbers(40, 160, dtype=np.float16)


def run_with(monkeypatch, old, new, function=lambda a: a @ a.T, array=A):
    original = kernels.ptx

    def spoilt(template):
        assert old in original(template)
        return original(template).replace(old, new, 1)

    monkeypatch.setattr(kernels, "ptx", spoilt)
    with gs.Handle(device="cuda-sim"):
        gs.fuse(function)(array)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bar.sync 0;", "", "race in shared memory"),
        ("cp.async.wait_group 1;", "", "read before its asynchronous copy is awaited"),
        ("cp.async.wait_group 1;", "cp.async.wait_group 2;", "read before its asynchronous copy"),
        ("cp.async.commit_group ;", "", "read before its asynchronous copy is awaited"),
        ("], 16, ", "+2], 16, ", "misaligned access to 16 bytes"),
        ("], 16, ", "+12800], 16, ", "out-of-bounds access .* in an allocation of 12800"),
        ("stages[24576]", "stages[20000]", "out-of-bounds access .* of shared memory"),
        ("bar.sync 0;", "sin.approx.f32 %r1, %r1;", "does not know `sin.approx"),
    ],
)
def test_a_fault_is_reported(monkeypatch, old, new, message):
    with pytest.raises(SimulationError, match=message):
        run_with(monkeypatch, old, new)


def test_a_block_that_waits_for_a_later_one(monkeypatch):
    with pytest.raises(SimulationError, match="deadlock"):
        run_with(monkeypatch, "st.release", "// ", gs.cumsum, np.ones(5000, np.float16))


def test_bank_conflicts_are_counted_without_the_swizzle(monkeypatch):
    monkeypatch.setattr(StageLayout, "offset", lambda self, row, k: row * 64 + k * 2)
    monkeypatch.setattr(cache, "_texts", {})
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", "")
    with gs.Handle(device="cuda-sim") as handle:
        assert np.array_equal(gs.fuse(lambda a: a @ a.T)(A), A @ A.T)
    # Each square of an ldmatrix falls in two sets of banks, and so takes three further turns.
    squares = 4 * 5 * 2 * 4 * 4  # warps, stages, steps, loads, squares
    assert f"with {3 * squares} bank conflicts" in str(handle.last_operation)
