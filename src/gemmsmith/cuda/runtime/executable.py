"""The kernels of a call, loaded on a device. Calls that share a kernel share its launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, zip_longest
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.codegen import kernels
from gemmsmith.cuda.codegen.kernels import Template
from gemmsmith.cuda.launches import Launch
from gemmsmith.cuda.plan.calls import ALIGNMENT, CallPlan, Placed
from gemmsmith.cuda.plan.kernels import KernelPlan
from gemmsmith.cuda.runtime.devices import Device, Launcher

_Pick = Callable[[Sequence[int]], Sequence[int]]


class _Member(NamedTuple):
    kernel: KernelPlan
    buffers: Sequence[int]
    numbers: list[int]


class Executable:
    """Of one plan, or of several that advance in step. Any thread may launch it, on any stream."""

    def __init__(self, plans: Sequence[CallPlan], device: Device) -> None:
        self._device, self.workspace_bytes = device, 0
        self._offsets: list[int] = []
        self._constants: list[tuple[int, np.ndarray]] = []
        self._zeros: list[tuple[int, int]] = []
        *firsts, self._arrays = 0, *accumulate(plan.arrays for plan in plans)
        own = list(map(self._add, plans, firsts))
        self._launches = [
            launch
            for placed in zip_longest(*own)
            for launch in self._loaded([x for x in placed if x], is_listed=len(plans) > 1)
        ]

    def launch(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """`addresses` has each plan's inputs and then its results, with the bits of any that is
        passed by value. The workspace starts at a multiple of 256.

        It allocates nothing, and neither waits for the device nor reads from it.
        """
        if self._offsets:
            addresses = [*addresses, *[workspace + offset for offset in self._offsets]]
            for offset, data in self._constants:
                self._device.upload(workspace + offset, data, stream)
            for offset, size in self._zeros:
                self._device.clear(workspace + offset, size, stream)
        for launcher, pick in self._launches:
            launcher(pick(addresses), stream)

    def _reserve(self, nbytes: int) -> int:
        start = -(-self.workspace_bytes // ALIGNMENT) * ALIGNMENT
        self.workspace_bytes = start + nbytes if nbytes else self.workspace_bytes
        return start

    def _add(self, plan: CallPlan, first: int) -> list[Placed]:
        """Its kernels, with their buffers' positions among those of all the plans."""
        start, later = self._reserve(plan.workspace_bytes), self._arrays + len(self._offsets)
        positions = [*range(first, first + plan.arrays), *range(later, later + len(plan.offsets))]
        self._offsets += [start + offset for offset in plan.offsets]
        self._constants += [(start + at, np.frombuffer(x, np.uint8)) for at, x in plan.constants]
        self._zeros += [(start + at, size) for at, size in plan.zeros]
        return [Placed(kernel, tuple(positions[i] for i in own)) for kernel, own in plan.kernels]

    def _loaded(self, placed: list[Placed], is_listed: bool) -> Iterator[tuple[Launcher, _Pick]]:
        alike: dict[Template, list[_Member]] = defaultdict(list)
        for each in placed:
            template, numbers = each.lifted(is_listed)
            alike[template].append(_Member(*each, numbers))
        for template, members in alike.items():
            (kernel, buffers, numbers), ptx = members[0], kernels.ptx(template)
            sizes = kernel.threads, kernel.shared_bytes, kernel.cluster_size
            launch = Launch(kernel.blocks, *sizes, kernel.maps, len(buffers), tuple(numbers))
            if template.is_listed:
                yield self._listed(ptx, launch, members)
            elif launcher := self._device.load(ptx, launch):
                yield launcher, _picker(buffers)
            elif kernel.fallback:
                yield from self._loaded([Placed(kernel.fallback, tuple(buffers))], is_listed)
            else:
                size = launch.cluster_size
                raise RuntimeError(f"{self._device} cannot run a cluster of {size} blocks")

    def _listed(self, ptx: str, launch: Launch, members: list[_Member]) -> tuple[Launcher, _Pick]:
        """One launch, whose words are in a table in the workspace."""
        stops = accumulate(kernel.blocks for kernel, *_ in members)
        rows = [[stop, *own, *rest] for stop, (_, own, rest) in zip(stops, members, strict=True)]
        blank, own = np.array(rows, np.int64).view(np.uint64), slice(1, 1 + launch.buffers)
        position = self._arrays + len(self._offsets)
        self._offsets.append(self._reserve(blank.nbytes))
        launch = launch._replace(blocks=rows[-1][0], buffers=1, numbers=(len(rows),))
        launcher = self._device.load(ptx, launch)
        assert launcher is not None  # it has no clusters

        def launch_with_table(addresses: Sequence[int], stream: int) -> None:
            table = blank.copy()
            table[:, own] = np.array(addresses, np.uint64)[blank[:, own]]
            self._device.upload(addresses[position], table.reshape(-1).view(np.uint8), stream)
            launcher((addresses[position],), stream)

        return launch_with_table, tuple


def _picker(positions: Sequence[int]) -> _Pick:
    return itemgetter(*positions) if len(positions) > 1 else lambda words: (words[positions[0]],)
