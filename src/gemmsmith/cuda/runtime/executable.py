"""A plan's kernels, loaded on a device. The calls of a list share each kernel's launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backend.interface import Executable
from gemmsmith.backend.plans import Launch, Plan
from gemmsmith.cuda import launches
from gemmsmith.cuda.codegen import kernels
from gemmsmith.cuda.codegen.kernels import Template
from gemmsmith.cuda.plan.kernels import KernelPlan
from gemmsmith.cuda.runtime.devices import ALIGNMENT, Device, Launcher
from gemmsmith.graph import tapes
from gemmsmith.ir.gpu import RECORD_BYTES

_Pick = Callable[[Sequence[int]], Sequence[int]]


class _Member(NamedTuple):
    kernel: KernelPlan
    buffers: Sequence[int]
    numbers: list[int]


class CudaExecutable(Executable):
    """Its buffers are addresses, or the bits of those passed by value."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        allocations, offsets, self.workspace_bytes, _ = plan.workspace
        located = list(enumerate(zip(offsets, allocations, strict=True), plan.arrays))
        read = {
            own[view.buffer]
            for members in plan.rounds
            for kernel, own in members
            for view in kernel.config.problem.all_views
        }
        self._offsets = list(offsets)
        self._constants: list[tuple[int, Any]] = [
            (at, tapes.again(np.frombuffer, x.contents, np.uint8))
            for number, (at, x) in located
            if x.contents and number in read
        ]
        self._zeros = [(at, x.nbytes) for _, (at, x) in located if x.is_zeroed]
        is_listed = max(map(len, plan.rounds), default=0) > 1
        self._launches = [x for members in plan.rounds for x in self._loaded(members, is_listed)]

    def launch(self, buffers: Sequence[int], workspace: int, stream: int) -> Plan:
        device, conflicts = self._device, self._device.bank_conflicts
        if self._offsets:
            buffers = [*buffers, *[workspace + offset for offset in self._offsets]]
            for offset, data in self._constants:
                device.upload(workspace + offset, data, stream)
            for offset, size in self._zeros:
                device.clear(workspace + offset, size, stream)
        for launcher, pick in self._launches:
            launcher(pick(buffers), stream)
        if conflicts is None or device.bank_conflicts is None:
            return self._plan
        conflicts = device.bank_conflicts - conflicts
        return self._plan.with_note(f"simulated, with {conflicts} bank conflicts")

    def _loaded(
        self, placed: Sequence[Launch], is_listed: bool
    ) -> Iterator[tuple[Launcher, _Pick]]:
        alike: dict[Template, list[_Member]] = defaultdict(list)
        for kernel, own in placed:
            template, numbers = kernels.lift(kernel.config, len(kernel.maps), len(own), is_listed)
            alike[template].append(_Member(kernel, own, numbers))
        for template, members in alike.items():
            (kernel, buffers, numbers), ptx = members[0], kernels.ptx(template)
            sizes = kernel.threads, kernel.shared_bytes, kernel.cluster_size
            parameters = kernel.maps, len(buffers), tuple(numbers)
            launch = launches.Launch(
                kernel.blocks, *sizes, *parameters, kernel.preferred_cluster_size
            )
            if template.is_listed:
                yield self._listed(ptx, launch, members)
            elif launcher := tapes.again(self._device.load, ptx, launch):
                yield launcher, _picker(buffers)
            elif kernel.fallback:
                yield from self._loaded([Launch(kernel.fallback, tuple(buffers))], is_listed)
            else:
                size = launch.cluster_size
                raise RuntimeError(f"{self._device} cannot run a cluster of {size} blocks")

    def _listed(
        self, ptx: str, launch: launches.Launch, members: list[_Member]
    ) -> tuple[Launcher, _Pick]:
        """One launch, whose tensor maps and words are in a table in the workspace."""
        maps = [x._replace(buffer=own[x.buffer]) for kernel, own, _ in members for x in kernel.maps]
        encode = self._device.encoder(maps) if maps else lambda _: b""
        stops = accumulate(kernel.blocks for kernel, *_ in members)
        rows = [[stop, *own, *rest] for stop, (_, own, rest) in zip(stops, members, strict=True)]
        blank, own = np.array(rows, np.int64).view(np.uint64), slice(1, 1 + launch.buffers)
        position = self._plan.arrays + len(self._offsets)
        self._offsets.append(-(-self.workspace_bytes // ALIGNMENT) * ALIGNMENT)
        self.workspace_bytes = self._offsets[-1] + len(maps) * RECORD_BYTES + blank.nbytes
        launch = launch._replace(blocks=rows[-1][0], maps=(), buffers=1, numbers=(len(rows),))
        launcher = self._device.load(ptx, launch)
        assert launcher is not None  # it has no clusters

        def launch_with_table(addresses: Sequence[int], stream: int) -> None:
            table = blank.copy()
            table[:, own] = np.array(addresses, np.uint64)[blank[:, own]]
            data = np.frombuffer(encode(addresses) + table.tobytes(), np.uint8)
            self._device.upload(addresses[position], data, stream)
            launcher((addresses[position],), stream)

        return launch_with_table, tuple


def _picker(positions: Sequence[int]) -> _Pick:
    return itemgetter(*positions) if len(positions) > 1 else lambda words: (words[positions[0]],)
