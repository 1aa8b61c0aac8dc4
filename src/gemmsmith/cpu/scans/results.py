"""Results that are computed in pieces, and stored as whole vectors in the order of memory."""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.codegen.prefixes import LANES, by_vectors
from gemmsmith.cpu.scans.planner import STAGED
from gemmsmith.ir import F32, Int, Pointer, Span, Type, Value, Variable, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scans import store_sums

SIDE = 4
"""Of the squares that are transposed: so many steps of so many segments."""


class Results:
    """A block's results wait on the stack, and leave while the next block's are computed.

    Whole cache lines can then go past the caches, and writing them overlaps the arithmetic.
    """

    def __init__(self, target: Matrix, computed: Type) -> None:
        self._type = F32 if target.format.stored == F32 else computed  # rounded only once
        self._target, self._bytes = target, (LANES + STAGED) * self._type.itemsize
        self._origin = ir.stack(2 * self._bytes) + LANES * self._type.itemsize
        self._half, self._start, self._size, self._sent = (Variable(0) for _ in range(4))

    def put_steps(self, offset: Value, length: Int, steps: list[Value]) -> None:
        """`SIDE` steps of segments that start `length` apart. Earlier ones overwrite later ones.

        The `offset` in the block may be a little below zero.
        """
        rows, corner = ir.transpose_squares([x.to(self._type) for x in steps]), self._place(offset)
        for lane in reversed(range(LANES)):
            piece = ir.part(rows[lane % SIDE], lane & -SIDE, SIDE)
            (corner + lane * self._type.itemsize * length).store(piece)
        self.send_some(SIDE)

    def put(self, offset: Value, neighbours: Value) -> None:
        self._place(offset).store(neighbours.to(self._type))

    def _place(self, offset: Value) -> Pointer:
        return self._origin + self._half.value + offset * self._type.itemsize

    def send_some(self, vectors: int) -> None:
        with when(self._sent.value + vectors * LANES <= self._size.value):
            for i in range(vectors):
                self._send(i * LANES, None)
            self._sent.value += vectors * LANES

    def finish(self, block: Span) -> None:
        """Store the rest of the block before, whose place this one then takes."""
        self.flush()
        self._start.value, self._size.value, self._sent.value = *block, 0
        self._half.value ^= self._bytes

    def flush(self) -> None:
        by_vectors(self._size.value - self._sent.value, self._send)

    def _send(self, further: Int, count: Int | None) -> None:
        offset = self._sent.value + further
        kept = self._origin + (self._half.value ^ self._bytes) + offset * self._type.itemsize
        values = kept.load(self._type.vector(LANES))
        store_sums(self._target, self._start.value + offset, values, count)
