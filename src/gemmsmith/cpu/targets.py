"""The instruction sets that kernels are generated for. Tiles follow from these few numbers."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from gemmsmith.cpu import instructions as dots
from gemmsmith.cpu.instructions import DotProduct
from gemmsmith.ir import Machine
from gemmsmith.jit import compiler


@dataclass(frozen=True)
class Target:
    name: str
    machine: Machine
    vector_bytes: int
    registers: int
    requires: tuple[str, ...] = ()
    instructions: tuple[DotProduct, ...] = ()  # best first

    def extended(self, name: str, features: Sequence[str], *instructions: DotProduct) -> Target:
        """This target with more of LLVM's features, and the instructions that they bring."""
        listed = ",".join(filter(None, [self.machine.features, *(f"+{x}" for x in features)]))
        traits = (*self.machine.traits, *(instruction.name for instruction in instructions))
        return replace(
            self,
            name=name,
            machine=self.machine._replace(features=listed, traits=traits),
            requires=(*self.requires, *features),
            instructions=(*instructions, *self.instructions),
        )

    def without(self, unwanted: Container[DotProduct]) -> Target:
        return replace(self, instructions=tuple(x for x in self.instructions if x not in unwanted))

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

AVX2 = Target(
    "avx2",
    Machine(_triple("x86_64"), "x86-64-v3", traits=("half", "masked loads")),
    vector_bytes=32,
    registers=16,
    requires=_LEVEL_3,
).extended("avx2", (), dots.PMADDUBSW, dots.PMADDWD)
AVX2_VNNI = AVX2.extended("avx2-vnni", ["avxvnni"], dots.VPDPBUSD, dots.VPDPWSSD)
AVX512 = Target(
    "avx512",
    Machine(_triple("x86_64"), "x86-64-v4", traits=("half", "masked stores", "lookup")),
    vector_bytes=64,
    registers=32,
    requires=_LEVEL_4,
).extended("avx512", (), dots.PMADDUBSW, dots.PMADDWD)
AVX512_VNNI = AVX512.extended("avx512-vnni", ["avx512vnni"], dots.VPDPBUSD, dots.VPDPWSSD)
AVX512_BF16 = AVX512_VNNI.extended("avx512-bf16", ["avx512bf16"], dots.VDPBF16PS)
NEON = Target(
    "neon",
    Machine(_triple("aarch64"), "generic", "+neon", traits=("half",)),
    vector_bytes=16,
    registers=32,
)
NEON_DOT = NEON.extended("neon-dot", ["dotprod"], dots.SDOT, dots.UDOT)
NEON_I8MM = NEON_DOT.extended("neon-i8mm", ["i8mm"], dots.SMMLA, dots.UMMLA)
NEON_BF16 = NEON_I8MM.extended("neon-bf16", ["bf16"], dots.BFMMLA, dots.BFDOT)
PORTABLE = Target("portable", _BASELINE, vector_bytes=16, registers=16)
if _BASELINE.family == "x86_64":  # SSE2 has no product of 32-bit integers
    PORTABLE = PORTABLE.extended("portable", (), dots.PMADDWD)

TARGETS = {
    target.name: target
    for target in (
        *(AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2),
        *(NEON_BF16, NEON_I8MM, NEON_DOT, NEON, PORTABLE),
    )
}
"""Best first."""


def named(name: str, source: str = "target", others: Iterable[str] = ()) -> Target:
    if name not in TARGETS:
        raise ValueError(f"{source} is {name!r}; choose from {', '.join([*TARGETS, *others])}")
    return TARGETS[name]


@cache
def host() -> Target:
    """The best target that this CPU runs, up to the cap in GEMMSMITH_ISA."""
    ranked = list(TARGETS.values())
    if cap := os.environ.get("GEMMSMITH_ISA", "").strip().lower():
        ranked = ranked[ranked.index(named(cap, "GEMMSMITH_ISA")) :]
    return next(target for target in ranked if target.runs_here)
