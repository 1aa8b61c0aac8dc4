"""Lays out each thread's scratch memory."""

from __future__ import annotations

from collections.abc import Callable

from gemmsmith.cpu.codegen.config import Blocks, Region, Scratch, Side
from gemmsmith.cpu.codegen.tiles import DotTiling
from gemmsmith.cpu.plan.blocking import round_up
from gemmsmith.cpu.plan.candidates import Candidate
from gemmsmith.ir import CACHE_LINE
from gemmsmith.kernel.parameters import Runtime

_OVERRUN = 8 * CACHE_LINE
"""How far past a row's end a reduction may read."""


def lay_out(choice: Candidate, blocks: Blocks, panel: int, start: int = 0) -> tuple[Scratch, int]:
    """The regions that a kernel needs, from byte `start` on, and where they end."""
    problem, (tiling, packs_a, packs_b, *_) = choice.problem, choice.method
    arena, atom, size = _Arena(start), tiling.atom, problem.dtype.itemsize
    a_size, b_size = (format.itemsize for format in atom.formats)

    def b_block() -> Region:
        if isinstance(tiling, DotTiling):
            columns = arena.rows(blocks.b_columns, blocks.depth, b_size)
            return Region(columns.offset, columns.column_stride, columns.row_stride)
        width = panel // atom.depth if atom.splits_lanes else panel
        depth = round_up(blocks.depth, atom.depth)
        return arena.panels(depth, blocks.b_columns, width, atom.depth // atom.rows, b_size)

    def regions(
        side: Side, packs: tuple[bool, ...], new: Callable[[], Region]
    ) -> tuple[Region | int | None, ...]:
        firsts = enumerate(problem.first_term_with(side))
        return tuple(first if first < i else new() if packs[i] else None for i, first in firsts)

    b = regions("b", packs_b, b_block)
    a_rows = tiling.height if choice.packs_strips else blocks.rows
    a = regions("a", packs_a, lambda: arena.rows(a_rows, blocks.depth, a_size))
    one_pass = problem.depth <= blocks.depth and blocks.columns == blocks.b_columns
    one_pass |= problem.is_depthwise
    height = tiling.height if one_pass else blocks.rows
    columns = round_up(blocks.columns, tiling.widths[-1]) + problem.is_depthwise * tiling.width
    accumulators = tuple(arena.rows(height, columns, size) for _ in range(problem.accumulators))
    strip_stride = Runtime(0) if one_pass else _stride(columns * size)
    buffers = tuple(
        arena.buffer(
            buffer.dtype.itemsize,
            buffer.width or blocks.columns,
            blocks.rows if buffer.kept and blocks.columns < problem.columns else 0,
        )
        for buffer in problem.epilogue.buffers
    )
    for section in problem.sections:
        sizes = ((x.dtype.itemsize, x.width or section.columns) for x in section.epilogue.buffers)
        buffers += tuple(arena.buffer(*size, rows=0) for size in sizes)
    overrun = _OVERRUN * bool(problem.epilogue.reductions)
    overrun += sum(_OVERRUN * x.heads.step for x in problem.sections if x.heads)
    return Scratch(
        a, b, accumulators, strip_stride, buffers, choice.packs_strips
    ), arena.used + overrun


def _stride(size: int) -> Runtime:
    """An odd number of cache lines, so that neighbours fall in different cache sets."""
    return Runtime(round_up(size, CACHE_LINE) | CACHE_LINE)


class _Arena:
    def __init__(self, used: int) -> None:
        self.used = used

    def rows(self, rows: int, columns: int, itemsize: int) -> Region:
        stride = _stride(columns * itemsize)
        return Region(self._take(rows * stride), stride, itemsize)

    def panels(self, rows: int, columns: int, width: int, steps: int, itemsize: int) -> Region:
        stride = _stride(rows * width * itemsize)
        offset = self._take(-(-columns // width) * stride)
        return Region(offset, width * itemsize, steps * itemsize, width, stride)

    def buffer(self, itemsize: int, width: int, rows: int) -> Region:
        """With no rows, every row of the product uses the same memory. A vector may overrun it."""
        size = width * itemsize
        offset = self._take(round_up(size * max(rows, 1), CACHE_LINE) + CACHE_LINE)
        return Region(offset, Runtime(size if rows else 0), itemsize)

    def _take(self, size: int) -> Runtime:
        self.used += size
        return Runtime(self.used - size)
