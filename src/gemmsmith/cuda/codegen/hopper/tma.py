"""The tensor memory accelerator, which copies boxes between global and shared memory.

One thread starts a copy. What lies beyond the array's edges reads as zeros, and is not written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import Mapped
from gemmsmith.cuda.codegen.hopper.scheduler import Tile
from gemmsmith.ir import I32, U16, Value, gpu

_COPY = "cp.async.bulk.tensor"
_BOX = "[$, {$, $, $}]"


class Plane(NamedTuple):
    """One matrix of an array. A box starts in a `line`, at a `position` along it."""

    map: Value
    number: Value
    shift: Value | None = None  # from a line of a ragged array to that of its map

    @classmethod
    def of(cls, array: Mapped, maps: Sequence[Value], tile: Tile) -> Plane:
        if tile.group and array.edge == "start":
            return cls(maps[array.map], tile.group.start, -tile.group.start)
        if tile.group and array.edge == "end":
            shift = ir.as_value(array.lines).to(I32) - tile.group.stop
            return cls(maps[array.map], tile.group.stop, shift)
        number = ir.constant(0, I32)
        for coordinate, step in zip(tile.batch, array.plane_steps, strict=True):
            number += coordinate.to(I32) * ir.as_value(step).to(I32)
        return cls(maps[array.map], number)

    def load(
        self,
        target: Value,
        position: Value,
        line: Value,
        barrier: Barrier,
        blocks: Value | None = None,
        guard: Value | None = None,
    ) -> None:
        start_load(
            "3d.shared::cluster.global", target, self._box(position, line), barrier, blocks, guard
        )

    def prefetch(self, position: Value, line: Value, guard: Value) -> None:
        """Prefetch a box into L2."""
        box = self._box(position, line)
        gpu.instruction("cp.async.bulk.prefetch.tensor.3d.L2.global", _BOX, (), *box, guard=guard)

    def store(self, source: Value, position: Value, line: Value, guard: Value) -> None:
        """Store a box as a group of its own, for `wait_for_stores`."""
        inputs = *self._box(position, line), source
        opcode = f"{_COPY}.3d.global.shared::cta.bulk_group"
        gpu.instruction(opcode, f"{_BOX}, [$]", (), *inputs, guard=guard)
        gpu.instruction("cp.async.bulk.commit_group")

    def _box(self, position: Value, line: Value) -> tuple[Value, ...]:
        return self.map, position, line if self.shift is None else line + self.shift, self.number


def start_load(
    mode: str,
    target: Value,
    box: Sequence[Value],
    barrier: Barrier,
    blocks: Value | None,
    guard: Value | None,
    offsets: Sequence[Value] = (),
) -> None:
    """`box` is a map and coordinates. With a mask of `blocks`, it lands and is counted in each."""
    opcode = f"{_COPY}.{mode}.mbarrier::complete_tx::bytes"
    operands = f"[$], [$, {gpu.registers(len(box) - 1)}], [$]"
    inputs = [target, *box, barrier.address, *offsets]
    if offsets:
        operands += f", {gpu.registers(len(offsets))}"
    if blocks is not None:
        opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, $"
        inputs.append(blocks.to(U16))
    gpu.instruction(opcode, operands, (), *inputs, guard=guard)


def prefetch_map(map: Value) -> None:
    gpu.instruction("prefetch.tensormap", "[$]", (), map)


def acquire_map(map: Value) -> None:
    """Have TMA forget any earlier map at this address. A barrier must follow."""
    gpu.instruction("fence.proxy.tensormap::generic.acquire.sys", "[$], 128", (), map)


def fence() -> None:
    """Order this thread's own accesses to shared memory before the copies that start later."""
    gpu.instruction("fence.proxy.async.shared::cta")


def wait_for_stores(but: int) -> None:
    """Wait until all but so many of this thread's latest stores have read their shared memory."""
    gpu.instruction("cp.async.bulk.wait_group.read", str(but))
