"""The instruction sets that kernels are generated for. Tiles follow from these few numbers."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache

from gemmsmith.ir import Machine
from gemmsmith.jit import compiler


@dataclass(frozen=True)
class Target:
    name: str
    machine: Machine
    vector_bytes: int
    registers: int
    requires: tuple[str, ...] = ()

    @property
    def runs_here(self) -> bool:
        """LLVM aborts, or the CPU traps, on anything else."""
        same_family = self.machine.family == _BASELINE.family
        return same_family and compiler.host_features().issuperset(self.requires)


_BASELINE = Machine(compiler.host_triple(), "")


def _triple(family: str) -> str:
    return _BASELINE.triple if _BASELINE.family == family else f"{family}-unknown-linux-gnu"


_LEVEL_3 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_LEVEL_4 = (*_LEVEL_3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

AVX512 = Target(
    "avx512",
    Machine(_triple("x86_64"), "x86-64-v4", traits=("half", "masked stores")),
    vector_bytes=64,
    registers=32,
    requires=_LEVEL_4,
)
AVX2 = Target(
    "avx2",
    Machine(_triple("x86_64"), "x86-64-v3", traits=("half",)),
    vector_bytes=32,
    registers=16,
    requires=_LEVEL_3,
)
NEON = Target(
    "neon",
    Machine(_triple("aarch64"), "generic", "+neon", traits=("half",)),
    vector_bytes=16,
    registers=32,
)
PORTABLE = Target("portable", _BASELINE, vector_bytes=16, registers=16)

TARGETS = {target.name: target for target in (AVX512, AVX2, NEON, PORTABLE)}
"""Best first."""


def named(name: str, source: str = "target") -> Target:
    if name not in TARGETS:
        raise ValueError(f"{source} is {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]


@cache
def host() -> Target:
    """The best target that this CPU runs, up to the cap in GEMMSMITH_ISA."""
    ranked = list(TARGETS.values())
    if cap := os.environ.get("GEMMSMITH_ISA", "").strip().lower():
        ranked = ranked[ranked.index(named(cap, "GEMMSMITH_ISA")) :]
    return next(target for target in ranked if target.runs_here)
