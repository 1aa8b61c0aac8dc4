"""The `tcgen05` instructions, for dense products with both operands in shared memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from gemmsmith.cuda.simulator import descriptors
from gemmsmith.cuda.simulator.descriptors import STEP_BYTES, Factor, Instruction
from gemmsmith.cuda.simulator.mbarriers import Mbarriers
from gemmsmith.cuda.simulator.memory import Array, check_alignment
from gemmsmith.cuda.simulator.ordering import Clock, Queue, warps_of
from gemmsmith.cuda.simulator.parser import Operand, SimulationError, Statement, unknown
from gemmsmith.cuda.simulator.registers import Registers, several
from gemmsmith.cuda.simulator.tensor_memory import LANES, Access, Region, TensorMemory
from gemmsmith.graph import dtypes

_COPIES = {("32x128b", "warpx4"): (32, 16), ("128x128b",): (128, 16), ("128x256b",): (128, 32)}
"""The lines, and the bytes of each."""

_LANE_BITS = 0x3FFF0000
"""CuTe leaves the number of a scale's byte above these, in an address."""


class Tcgen05:
    """One block's. `cluster` has each block's. Methods that take a statement are instructions."""

    def __init__(
        self, registers: Registers, barriers: Mbarriers, cluster: Sequence[Tcgen05]
    ) -> None:
        self._registers, self._barriers, self._cluster = registers, barriers, cluster
        self._shared, self._ordering = barriers.shared, barriers.ordering
        self.memory = TensorMemory()
        self._queues: dict[tuple[str, int], Queue] = {}
        self._is_at_meeting = False
        self._agreed: deque[tuple[tuple[int, ...], int]] = deque()

    def has_met_peer(self) -> bool:
        """Whether each block of the group has come to its allocation, or its deallocation."""
        self._is_at_meeting = not self._agreed
        return bool(self._agreed) or all(block._is_at_meeting for block in self._group)

    def alloc(self, statement: Statement) -> None:
        place, columns = statement.operands
        for threads in self._warps():
            start = self._agree(self._uniform(columns))
            check_alignment(addresses := self._registers.address(place, is_short=True)[:1], 4)
            self._shared.write(threads[:1], addresses, np.array([[start]], "u4").view(np.uint8))
            self._shared.warp_barrier(threads)

    def dealloc(self, statement: Statement) -> None:
        for threads in self._warps():
            address, columns = map(self._uniform, statement.operands)
            known = self._ordering.heard[threads[0] >> 5] | self._ordering.fenced[threads[0] >> 5]
            for block in self._group:
                block.memory.check_unused(address, columns, known)
            self._agree(address, columns)

    def relinquish_alloc_permit(self, statement: Statement) -> None:
        self.memory.may_allocate = False

    def fence(self, statement: Statement) -> None:
        source, target = self._ordering.heard, self._ordering.fenced
        if statement.qualifiers["fence"] == "before_thread_sync":
            source, target = target, source
        for warp in warps_of(self._registers.active):
            target[warp] |= source[warp]

    def wait(self, statement: Statement) -> None:
        kind = {"ld": "load", "st": "store"}[statement.qualifiers["wait"]]
        for threads in self._warps():
            queue = self._queue(kind, threads)
            self._ordering.fenced[threads[0] >> 5][queue] = queue.issued

    def commit(self, statement: Statement) -> None:
        (place, *mask), own = statement.operands, self._barriers
        for thread in self._threads():
            queue = self._queue("product", thread)
            clock = self._ordering.told_by(thread) | self._ordering.fenced[thread[0] >> 5]
            block, offset = own.owner(int(self._registers.address(place, is_short=True)[0]))
            for target in own.chosen(self._uniform(mask[0]) & 0xFFFF) if mask else [block]:
                target.at(offset).arrive(clock | Clock({queue: queue.issued}))

    def ld(self, statement: Statement) -> None:
        results, place, *split = statement.operands
        names = several(results)
        parts = [cells[x] for cells, x in self._fragments(statement, len(names), place, split)]
        for name, values in zip(names, np.concatenate(parts).T, strict=True):
            self._registers.write(name, values)

    def st(self, statement: Statement) -> None:
        place, *split, sources = statement.operands
        for cells, x in self._fragments(statement, len(several(sources)), place, split):
            cells[x] = self._registers.rows(sources, "b32").view(np.uint32)

    def cp(self, statement: Statement) -> None:
        """Each block of the group copies from its own shared memory."""
        place, descriptor = statement.operands
        if not (shape := _COPIES.get(tuple(x for x in statement.opcode[2:] if x != "cta_group"))):
            raise unknown(statement)
        lines, length = shape
        for thread in self._threads():
            access = self._start("product", thread)
            region = Region.at(self._address(place), LANES, length // 4)
            places = descriptors.places(self._uniform(descriptor), lines, length)
            for block in self._group:
                words = self._read(block, places, access).view(np.uint32).reshape(lines, -1)
                cells = block.memory.cells(region, access, writes=True)
                cells[:] = np.tile(words, (LANES // lines, 1))

    def mma(self, statement: Statement) -> None:
        """Each block has its share of A's rows and of the sums, and gives its share of B to all."""
        place, a, b, description, *others, adds = statement.operands
        kind, group = statement.qualifiers["kind"], self._group
        scales = _scales_of_a_line(statement)
        scale_places, masks = (others, []) if scales else ([], others)
        if (
            "[" in a
            or {"sp", "ws", "ashift"}.intersection(statement.opcode)
            or not all(isinstance(x, list) for x in masks)
        ):
            raise unknown(statement)
        for thread in self._threads():
            if any(self._uniform(word) for mask in masks for word in mask):
                raise SimulationError("the simulator does not know how to disable lanes")
            form = descriptors.instruction(self._uniform(description), kind, len(group), scales)
            access, rows = self._start("product", thread), form.m // len(group)
            shares = [self._matrix(x, b, form.b, form.n // len(group), access) for x in group]
            for block in group:
                factors = [self._matrix(block, a, form.a, rows, access), np.concatenate(shares)]
                for side, operand in enumerate(scale_places):
                    address = self._address(operand) & (_LANE_BITS | 0xFFFF)
                    factors[side] = _scaled(
                        factors[side], block.memory, address, form, side, access
                    )
                product = np.einsum("mk,kn->mn", factors[0], factors[1].T.copy())
                keeps = bool(self._registers.read(adds, np.bool_)[0])
                for region, part in _parts(product, self._address(place), len(group)):
                    _accumulate(block.memory.cells(region, access, writes=True), part, keeps, form)

    @property
    def _group(self) -> list[Tcgen05]:
        return [self._cluster[block.rank] for block in self._barriers.group]

    def _agree(self, *request: int) -> int:
        """Allocate so many columns, or free those at an address. The first block acts for all."""
        if not self._agreed:
            for block in self._group:
                start = block.memory.allocate(*request) if len(request) == 1 else 0
                if len(request) == 2:
                    block.memory.deallocate(*request)
                block._agreed.append((request, start))
                block._is_at_meeting = False
        first, start = self._agreed.popleft()
        if first != request:
            raise SimulationError("the blocks of a pair allocate or deallocate different columns")
        return start

    def _warps(self) -> Iterator[Array]:
        """Makes each warp the active one in turn."""
        everyone = self._registers.active
        if len(everyone) != 32 * len(warps_of(everyone)):
            raise SimulationError("only some threads of a warp run an aligned instruction")
        for self._registers.active in everyone.reshape(-1, 32):
            yield self._registers.active
        self._registers.active = everyone

    def _threads(self) -> Iterator[Array]:
        """Makes each thread the active one in turn."""
        everyone = self._registers.active
        if len(everyone) != len(warps_of(everyone)):
            raise SimulationError("several threads of a warp issue what one should")
        for self._registers.active in everyone[:, None]:
            yield self._registers.active
        self._registers.active = everyone

    def _uniform(self, operand: Operand) -> int:
        return _only(self._registers.read(operand, np.uint64))

    def _address(self, place: Operand) -> int:
        return _only(self._registers.address(place)) & 0xFFFFFFFF

    def _queue(self, kind: str, threads: Array) -> Queue:
        if (key := (kind, int(threads[0]))) not in self._queues:
            self._queues[key] = Queue(kind)
        return self._queues[key]

    def _start(self, kind: str, threads: Array) -> Access:
        queue, warp = self._queue(kind, threads), threads[0] >> 5
        queue.issued += 1
        return Access(queue, self._ordering.heard[warp], self._ordering.fenced[warp])

    def _read(self, block: Tcgen05, places: Array, access: Access) -> Array:
        thread = int(self._registers.active[0]) if block is self else None
        return access.queue.hold(block._shared, places, thread)

    def _matrix(
        self, block: Tcgen05, operand: Operand, factor: Factor, lines: int, access: Access
    ) -> Array:
        layout = lines, STEP_BYTES, factor.size, factor.is_transposed
        data = self._read(block, descriptors.places(self._uniform(operand), *layout), access)
        values = _decoded(data, factor.type).reshape(lines, -1)
        return -values if factor.is_negated else values

    def _fragments(
        self, statement: Statement, count: int, place: Operand, split: Sequence[Operand]
    ) -> Iterator[tuple[Array, tuple[Array, Array]]]:
        """For each warp, the cells that it loads or stores, and which each register goes with."""
        *_, shape, repeats, _ = (x for x in statement.opcode if x not in ("sync", "aligned"))
        if not (found := _fragment(shape, repeats, count, *(int(str(x), 0) for x in split))):
            raise unknown(statement)
        (lanes, columns), writes = found, statement.opcode[1] == "st"
        for threads in self._warps():
            region = Region.at(self._address(place), int(lanes.max()) + 1, int(columns.max()) + 1)
            warp, first, last = threads[0] >> 5, region.lanes.start, region.lanes.stop - 1
            if first % 16 or not first // 32 == last // 32 == warp % 4:
                raise SimulationError(f"warp {warp} cannot reach lanes {first} to {last}")
            access = self._start("store" if writes else "load", threads)
            yield self.memory.cells(region, access, writes), found


def _only(values: Array) -> int:
    if len(values) > 1 and (values != values[0]).any():
        raise SimulationError("the threads of a warp give different values to one instruction")
    return int(values[0])


@cache
def _fragment(shape: str, repeats: str, count: int, split: int = 0) -> tuple[Array, Array] | None:
    """The lane and the column of each register of each thread, if the form is known."""
    thread, i = np.arange(32)[:, None], np.arange(count)
    each, lanes, columns = {
        "32x32b": (1, thread, i),
        "16x32bx2": (1, thread % 16, thread // 16 * split + i),
        "16x64b": (1, thread // 4 + thread % 2 * 8, thread // 2 % 2 + i * 2),
        "16x128b": (2, thread // 4 + i % 2 * 8, thread % 4 + i // 2 * 4),
        "16x256b": (4, thread // 4 + i // 2 % 2 * 8, thread % 4 * 2 + i % 2 + i // 4 * 8),
    }.get(shape, (0, thread, i))
    return (lanes, columns) if each and repeats == f"x{count / each:g}" else None


def _scales_of_a_line(statement: Statement) -> int:
    kind = statement.qualifiers["kind"]
    if "block_scale" not in statement.opcode:
        return 0
    if "scale_vec" in statement.qualifiers:
        return int(statement.qualifiers["scale_vec"][0])
    if kind == "mxf4nvf4" and not {"block16", "block32"}.intersection(statement.opcode):
        raise unknown(statement)
    return (32 if kind == "mxf8f6f4" else 64) // (16 if "block16" in statement.opcode else 32)


@cache
def _values_of_bytes(type: str) -> Array:
    """A byte of 4-bit values has the earlier in its low half."""
    codes = np.arange(256, dtype=np.uint8)
    if type.startswith("float4"):
        codes = np.stack([codes & 15, codes >> 4], axis=1)
    return codes.view(dtypes.named(type)).astype(np.float64)


def _decoded(data: Array, type: str) -> Array:
    if type == "float32":  # the tensor cores ignore the bits that TF32 lacks
        data = data.view(np.uint32) & np.uint32(0xFFFFE000)
    if (dtype := dtypes.named(type)).itemsize > 1:
        return data.view(dtype).astype(np.float64)
    return _values_of_bytes(type).take(data, axis=0)


def _scaled(
    matrix: Array, memory: TensorMemory, address: int, form: Instruction, side: int, access: Access
) -> Array:
    """Line `i` has its scales in column `i // 32`, and in lane `i % 32` of each warp's lanes."""
    assert form.scale_type
    lines, first = len(matrix), (form.a, form.b)[side].first_scale
    cells = memory.cells(Region.at(address, LANES, -(-lines // 32)), access, writes=False)
    copies = cells.reshape(4, 32, -1).mT.copy().view(np.uint8).reshape(4, -1, 4)
    codes = copies[:, :lines, first : first + form.scales]
    if (codes != codes[0]).any():
        raise SimulationError("the four warps' lanes of tensor memory have different scales")
    scales = _decoded(codes[0], form.scale_type)
    scales[np.signbit(scales)] = np.nan  # both types are unsigned
    blocks: Array = matrix.reshape(lines, form.scales, -1) * scales[..., None]
    return blocks.reshape(lines, -1)


def _parts(product: Array, address: int, blocks: int) -> list[tuple[Region, Array]]:
    """Where a block's rows lie. With 64 of them, a pair folds N, and one block skips lanes."""
    if len(product) == 64 and blocks == 1:
        if address >> 16 not in (0, 16):
            raise SimulationError("an accumulator of 64 rows must start at lane 0 or 16")
        bands = enumerate(np.split(product, 4))
        return [(Region.at(address + (32 * i << 16), *x.shape), x) for i, x in bands]
    if len(product) == 64:
        product = np.concatenate(np.split(product, 2, axis=1))
    return [(Region.at(address, *product.shape), product)]


def _accumulate(cells: Array, product: Array, keeps: bool, form: Instruction) -> None:
    """The sum is rounded once."""
    sums = cells.view(np.int32 if form.is_integer else np.float32)
    total = product + sums if keeps else product
    if form.saturates:
        total = total.clip(-(2**31), 2**31 - 1)
    sums[:] = total.astype(np.int64) if form.is_integer else total
