"""The GPU architectures that kernels are generated for."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.ir import Machine


class Target(NamedTuple):
    """`ptx` is the version of the language, times ten, which the driver has to know."""

    capability: int
    ptx: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    @property
    def machine(self) -> Machine:
        traits = ("half", "aligned elements")
        return Machine("nvptx64-nvidia-cuda", self.name, f"+ptx{self.ptx}", traits)


TARGETS = {
    target.name: target
    for target in (Target(80, 70), Target(89, 84), Target(90, 84), Target(100, 86), Target(120, 87))
}


def best_for(capability: int) -> Target:
    """A driver compiles the PTX of any earlier architecture."""
    earlier = [target for target in TARGETS.values() if target.capability <= capability]
    if not earlier:
        raise RuntimeError(f"this GPU is an sm_{capability}, and gemmsmith needs sm_80 or later")
    return earlier[-1]
