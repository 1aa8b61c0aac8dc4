"""The GPU architectures that kernels are generated for."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.ir import Machine

LARGEST_CLUSTER = 8


class Architecture(NamedTuple):
    """`ptx` is the version of the language, times ten, which the driver has to know.

    Only calls that ask for it get one that `has_tcgen05`.
    """

    capability: int
    ptx: int
    has_tcgen05: bool = False

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_tma_kernel(self) -> bool:
        return self.has_wgmma or self.has_tcgen05

    @property
    def has_run_on_hardware(self) -> bool:
        """The others try each family of kernels on a small input, at its first use."""
        return self.capability == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it ends: a programmatic launch."""
        return self.capability == 90

    @property
    def machine(self) -> Machine:
        traits = ("half", "bfloat16", "aligned elements")
        name = self.name + "a" * self.has_tma_kernel
        return Machine("nvptx64-nvidia-cuda", name, f"+ptx{self.ptx}", traits)


class Target(NamedTuple):
    """A device, as planners see it.

    `clusters` tells how many clusters of 1, 2 and more blocks it can run at once, if each block
    fills a multiprocessor. Only a device that has `wgmma` or `tcgen05` is asked.
    """

    architecture: Architecture
    clusters: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.architecture.name

    def room_for(self, cluster_size: int) -> int:
        return self.clusters[cluster_size - 1] if cluster_size <= len(self.clusters) else 0


_H100 = (132, 66, 39, 30, 22, 17, 15, 15)
_B200 = tuple(148 // size for size in range(1, LARGEST_CLUSTER + 1))
"""An upper bound, for plans that are made without a device."""

TARGETS = {
    target.name: target
    for target in (
        Target(Architecture(80, 70)),
        Target(Architecture(89, 84)),
        Target(Architecture(90, 84), _H100),
        Target(Architecture(100, 86), _B200),
        Target(Architecture(120, 87)),
    )
}


def best_for(capability: int) -> Architecture:
    """A driver compiles the PTX of any earlier architecture, unless that has `wgmma`."""
    earlier = [
        found
        for found, _ in TARGETS.values()
        if found.capability == capability or (found.capability < capability and not found.has_wgmma)
    ]
    if not earlier:
        raise RuntimeError(f"this GPU is an sm_{capability}, and gemmsmith needs sm_80 or later")
    return earlier[-1]
