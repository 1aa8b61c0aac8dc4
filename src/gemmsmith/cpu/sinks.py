"""Hands finished sums to the epilogue, from registers or from scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.cpu.tiles import Sums
from gemmsmith.ir import Int, Span, blocks, loop
from gemmsmith.kernel.epilogue import Epilogue, Fragment
from gemmsmith.kernel.problem import Instruction
from gemmsmith.kernel.views import Matrix, is_fixed


@dataclass(frozen=True)
class Sink:
    """An epilogue and the matrices that it reads and writes.

    With `from_registers`, whole tiles are finished as they come. Everything else waits in
    scratch for `drain`.
    """

    instructions: tuple[Instruction, ...]
    matrices: tuple[Matrix, ...]
    lanes: int
    from_registers: bool

    def at(self, row: Int, column: Int) -> Sink:
        return replace(self, matrices=tuple(matrix.at(row, column) for matrix in self.matrices))

    def prefetch(self, rows: int, column: Int, width: int) -> None:
        """Ask for what a tile's epilogue will touch, to arrive while the tile is multiplied."""
        for matrix in self.matrices:
            if matrix.has_contiguous_rows and not is_fixed(matrix.row_stride, 0):
                tile = matrix.at(0, column)
                for i in range(rows):
                    for j in range(width - 1, -1, -ir.CACHE_LINE // matrix.dtype.itemsize):
                        tile.address(i, j).prefetch()

    def take(self, sums: Sums, column: Int) -> None:
        """Finish a whole tile from its registers."""
        matrices = self.at(0, column).matrices
        for i, vectors in enumerate(sums):
            row = ir.join(vectors)
            fragment = Fragment(i, 0, row.type.lanes, None, [row].__getitem__)
            Epilogue(self.instructions, matrices, i).finish(fragment)


@ir.subroutine
def drain(sink: Sink, planes: Sequence[Matrix], rows: Int, first: Int, stop: Int) -> None:
    """Finish columns `first` to `stop` of some rows, in a rolled loop.

    Two vectors go at once, since a long epilogue is a chain that one vector cannot keep busy.
    """
    pair = 2 * sink.lanes
    whole = stop - (stop - first) % pair
    with loop(rows) as i:
        epilogue = Epilogue(sink.instructions, sink.at(i, 0).matrices, 0)
        sums = [plane.at(i, 0) for plane in planes]

        def finish(column: Int, lanes: int, count: Int | None) -> None:
            epilogue.finish(
                Fragment(0, column, lanes, count, lambda plane: sums[plane].load(0, column, lanes))
            )

        with loop(first, whole, step=pair) as column:
            finish(column, pair, None)
        with blocks(Span(whole, stop - whole), sink.lanes) as edge:
            finish(edge.start, sink.lanes, edge.size)
