from dataclasses import replace

import pytest

import gemmsmith as gs
from gemmsmith.cpu import hardware, targets
from gemmsmith.cpu.threads import pool
from tests.cpu import emulation
from tests.cpu.memory import fenced


def _avx512_shapes():
    """AVX-512's tiles and masks, in vectors that LLVM splits to fit this machine."""
    return _emulated(targets.AVX512, "avx512-shapes", "masked stores")


def _emulated(target, name, *traits):
    """A target's tiles and layouts on this machine, with its instructions emulated."""
    machine = targets.host().machine
    kept = [trait for trait in machine.traits if trait == "half"]
    return replace(
        target, name=name, machine=machine._replace(traits=(*kept, *traits)), requires=()
    )


@pytest.fixture(params=["host", "portable", "other width", "neon"])
def each_target(request, monkeypatch):
    """Makes one target the host's, for the test's calls and for any handle that it creates."""
    name = request.param
    if name == "other width":
        is_wide = targets.AVX512.runs_here
        yield from _as_host(targets.AVX2 if is_wide else _avx512_shapes(), monkeypatch)
    else:
        yield from _as_host(targets.host() if name == "host" else targets.named(name), monkeypatch)


@pytest.fixture(params=[*targets.TARGETS, "emulated"])
def each_instruction_set(request, monkeypatch):
    """Every target: natively, under QEMU, or failing both emulated. And one always emulated."""
    target = targets.named("avx512-bf16" if request.param == "emulated" else request.param)
    if request.param == "emulated" or not (target.runs_here or target.machine.family == "aarch64"):
        target = _emulated(target, f"{target.name}-emulated")
    yield from _as_host(target, monkeypatch)


def _as_host(target, monkeypatch):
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
