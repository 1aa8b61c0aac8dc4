"""Bulk copies: plain loads, and those through tiled tensor maps of three axes or im2col ones."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.simulator import im2col
from gemmsmith.cuda.simulator.mbarriers import Mbarriers
from gemmsmith.cuda.simulator.memory import Array, GlobalMemory, check_alignment
from gemmsmith.cuda.simulator.parser import Operand, SimulationError, Statement, unknown
from gemmsmith.cuda.simulator.registers import Registers
from gemmsmith.cuda.simulator.shared import swizzled

_MAP = struct.Struct("<q8x3Q2Q2QQ?47x")
"""A real one is opaque, so this layout is the simulator's own."""


def encoded(
    address: int,
    shape: tuple[int, int, int],
    strides: tuple[int, int],
    box: tuple[int, int],
    itemsize: int,
    rounds: bool,
) -> bytes:
    """A tensor map, if it keeps the rules of `cuTensorMapEncodeTiled`."""
    rules = {
        "an address that is a multiple of 16": address % 16 == 0,
        "sizes from 1 to 2^32": all(0 < size <= 2**32 for size in shape),
        "strides that are multiples of 16 below 2^40": all(
            0 < x < 2**40 and not x % 16 for x in strides
        ),
        "a box of at most 256 lines as long as a swizzle": 0 < box[1] <= 256
        and box[0] * itemsize in (16, 32, 64, 128),
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulationError(f"a tensor map needs {rule}")
    return _MAP.pack(address, *shape, *strides, *box, itemsize, rounds)


class _Box(NamedTuple):
    """The addresses of a box's bytes that lie within its array, and which bytes those are.

    Lines of 16 bytes are not swizzled, and a plain copy counts as such lines.
    """

    addresses: Array
    is_inside: Array
    ends_unevenly: bool
    is_tf32: bool
    alignment: int = 128

    def places(self, start: int) -> Array:
        """Where the box's bytes lie in shared memory."""
        line_bytes = self.is_inside.shape[1]
        check_alignment(np.array([start]), 8 * line_bytes if line_bytes > 16 else self.alignment)
        return swizzled(start + np.arange(self.is_inside.size), line_bytes)


class Tma:
    """One block's TMA. A store holds its shared memory until its thread waits for its group."""

    def __init__(self, registers: Registers, memory: GlobalMemory, barriers: Mbarriers) -> None:
        self._registers, self._memory, self._barriers = registers, memory, barriers
        self._open: dict[int, list[Array]] = defaultdict(list)
        self._groups: dict[int, list[list[Array]]] = defaultdict(list)

    def cp(self, statement: Statement) -> None:
        """Only `cp.async.bulk`."""
        kind, threads = statement.opcode[3], self._registers.active.tolist()
        if kind == "commit_group":
            for thread in {*self._open, *self._groups}.intersection(threads):
                self._groups[thread].append(self._open.pop(thread, []))
        elif kind == "wait_group":
            for thread in self._groups.keys() & threads:
                while len(self._groups[thread]) > int(str(statement.operands[0])):
                    for places in self._groups[thread].pop(0):
                        self._barriers.shared.release(places)
        elif kind == "prefetch":
            list(self._boxes(statement.operands[0]))
        elif "im2col" in statement.opcode:
            target, source, barrier, offsets, *others = statement.operands
            self._load(statement, target, self._patches(source, offsets), barrier, *others)
        elif kind == "tensor" and statement.opcode[4] == "3d" and "mbarrier" in statement.opcode:
            target, source, *others = statement.operands
            for map, _ in self._corners(source):  # an H200 touches this for what is out of bounds
                self._memory.span(_MAP.unpack(map)[0], 1)
            self._load(statement, target, self._boxes(source), *others)
        elif kind == "tensor" and statement.opcode[4] == "3d":
            self._store(*statement.operands)
        elif statement.opcode[3:5] == ["shared", "global"]:
            target, source, size, *others = statement.operands
            self._load(statement, target, self._spans(source, size), *others)
        else:
            raise unknown(statement)

    def _load(
        self,
        statement: Statement,
        target: Operand,
        boxes: Iterable[_Box],
        barrier: Operand,
        *others: Operand,
    ) -> None:
        """With `.cta_group::2`, bytes count at the barrier's own side of the pair they go to."""
        registers, own = self._registers, self._barriers
        starts, counters = (registers.address(x, is_short=True).tolist() for x in (target, barrier))
        masks = registers.read(others[0], np.uint16) if "multicast" in statement.opcode else None
        side = int(statement.qualifiers.get("cta_group") == "2")
        for i, box in enumerate(boxes):
            values = np.zeros(box.is_inside.shape, np.uint8)
            if box.addresses.size:
                values[box.is_inside] = self._memory.read(box.addresses, 1)[:, 0]
            if box.is_tf32:
                values = _rounded_to_tf32(values.view(np.uint32)).view(np.uint8)
            (home, start), (counting, counter) = own.owner(starts[i]), own.owner(counters[i])
            if masks is None and (home.rank ^ counting.rank) > side:
                raise SimulationError("a copy counts at another block's mbarrier")
            for block in [home] if masks is None else own.chosen(int(masks[i])):
                thread = int(registers.active[i]) if block is own else None
                signalled = own.cluster[block.rank & ~side | counting.rank & side]
                block.send(box.places(start), values.ravel(), signalled.at(counter), thread)

    def _spans(self, source: Operand, size: Operand) -> Iterator[_Box]:
        starts, sizes = self._registers.address(source), self._registers.read(size, np.uint32)
        check_alignment(starts, 16)
        for start, nbytes in zip(starts.tolist(), sizes.tolist(), strict=True):
            if not nbytes or nbytes % 16:
                raise SimulationError(f"a bulk copy of {nbytes} bytes is not of whole lines of 16")
            is_inside = np.ones((nbytes // 16, 16), np.bool_)
            yield _Box(start + np.arange(nbytes), is_inside, False, False, alignment=16)

    def _store(self, target: Operand, source: Operand) -> None:
        starts = self._registers.address(source, is_short=True).tolist()
        threads = self._registers.active.tolist()
        for thread, start, box in zip(threads, starts, self._boxes(target), strict=True):
            if box.ends_unevenly:
                raise SimulationError("a store's line ends within a group of 16 bytes")
            values = self._barriers.shared.hold(places := box.places(start), thread)
            self._open[thread].append(places)
            if box.addresses.size:
                self._memory.write(box.addresses, values[box.is_inside.ravel(), None])

    def _corners(self, operand: Operand) -> Iterator[tuple[bytes, list[int]]]:
        """For each active thread, the map and the coordinates in `[map, {x, y, ...}]`."""
        name, *coordinates = re.findall(r"[^][{},]+", str(operand))
        columns = (self._registers.read(x, np.int32).tolist() for x in coordinates)
        for map, *corner in zip(
            self._registers.read(name, np.uint64).tolist(), *columns, strict=True
        ):
            yield self._memory.span(map, _MAP.size).tobytes(), corner

    def _patches(self, operand: Operand, offsets: Operand) -> Iterator[_Box]:
        names = offsets if isinstance(offsets, list) else [offsets]
        columns = (self._registers.read(x, np.uint16).tolist() for x in names)
        for (map, corner), *own in zip(self._corners(operand), *columns, strict=True):
            addresses, is_inside = im2col.box_of(map, corner, own)
            yield _Box(addresses[is_inside], is_inside, ends_unevenly=False, is_tf32=False)

    def _boxes(self, operand: Operand) -> Iterator[_Box]:
        for map, (position, line, plane) in self._corners(operand):
            *fields, rounds = _MAP.unpack(map)
            address, length, lines, planes, line_stride, plane_stride, width, height, size = fields
            check_alignment(np.array([size * position]), 16)
            along = size * position + np.arange(size * width)
            down = line + np.arange(height)[:, None]
            is_inside = (along >= 0) & (along < size * length) & (down >= 0) & (down < lines)
            is_inside &= 0 <= plane < planes
            addresses = address + plane * plane_stride + down * line_stride + along
            yield _Box(addresses[is_inside], is_inside, size * length % 16 != 0, rounds)


def _rounded_to_tf32(bits: Array) -> Array:
    """To nearest, with ties to even. NaN stays NaN."""
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(bits.view(np.float32)), np.uint32(0x7FFFE000), rounded)
