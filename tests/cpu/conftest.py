from dataclasses import replace

import pytest

import gemmsmith as gs
from gemmsmith.cpu import hardware, targets
from gemmsmith.cpu.threads import pool
from tests.cpu import emulation
from tests.cpu.memory import fenced


def _avx512_shapes():
    """AVX-512's tiles and masks, in vectors that LLVM splits to fit this machine."""
    machine = targets.host().machine
    machine = machine._replace(traits=(*machine.traits, "masked stores"))
    return replace(targets.AVX512, name="avx512-shapes", machine=machine, requires=())


@pytest.fixture(params=["host", "portable", "avx512-shapes", "neon"])
def each_target(request, monkeypatch):
    """Makes one target the host's, for the test's calls and for any handle that it creates."""
    if request.param == "host":
        target = targets.host()
    elif request.param == "avx512-shapes":
        target = _avx512_shapes()
    else:
        target = targets.named(request.param)
    if not target.runs_here:
        emulation.install(monkeypatch)
    monkeypatch.setitem(targets.TARGETS, target.name, target)
    monkeypatch.setattr(targets, "host", lambda: target)
    with gs.Handle():
        yield target


@pytest.fixture
def small_caches(monkeypatch):
    """Small problems then have several blocks. It affects only functions that are fused anew."""
    monkeypatch.setattr(hardware, "caches", lambda: hardware.Caches(l1=2 << 10, l2=96 << 10))


@pytest.fixture
def fenced_scratch(monkeypatch):
    """Workspaces start as NaN and end at an unreadable page."""
    allocate = pool.workspace

    def workspace(size):
        memory = allocate(size)
        memory[len(memory) - size :] = 0xFF
        return fenced(memory)

    monkeypatch.setattr(pool, "workspace", workspace)
