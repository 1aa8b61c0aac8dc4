"""The record from which a kernel is generated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.cpu.codegen.tiles import Tiling
from gemmsmith.cpu.targets import Target
from gemmsmith.ir import Pointer
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.matrices import Folded, Matrix
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.work import Grid

Side = Literal["a", "b"]


class Blocks(NamedTuple):
    """The cache blocks: BLIS's MC, NC and KC. `depth` affects the bits of the result.

    So does `columns` if the epilogue reduces rows, since it is then the length of their pieces.
    """

    rows: int
    columns: int  # these share a packed block of A
    depth: int  # a segment of K, summed from zero and then added to the segments before it
    b_columns: int  # a block of B, sized to stay in L2


class Region(NamedTuple):
    """A matrix in each thread's scratch memory."""

    offset: int
    row_stride: int
    column_stride: int
    panel_width: int = 0
    panel_stride: int = 0

    def matrix(self, scratch: Pointer, format: Format, is_folded: bool = False) -> Matrix:
        return (Folded if is_folded else Matrix)(scratch + self.offset, format, *self[1:])


@dataclass(frozen=True)
class Scratch:
    """Where each term's A and B are packed (None: read in place), and each plane's accumulators.

    A number in place of a region names an earlier term that has the same operand.
    `strip_stride` is the accumulators' row stride, or 0 if every strip can use the same few rows.
    `buffers` are the epilogue's. With `packs_strips`, A is packed a strip at a time.
    """

    a: tuple[Region | int | None, ...]
    b: tuple[Region | int | None, ...]
    accumulators: tuple[Region, ...]
    strip_stride: int
    buffers: tuple[Region, ...]
    packs_strips: bool


@dataclass(frozen=True)
class KernelConfig:
    target: Target
    problem: Problem
    grid: Grid
    tiling: Tiling
    blocks: Blocks
    scratch: Scratch
    from_registers: bool
    is_triangular: bool  # only tiles on and below the diagonal are computed
    looks_ahead: bool  # tiles prefetch the next block of B
    streamed: Side | None  # tiles prefetch the next rows of A, or columns of B
    prologues: tuple[KernelConfig, ...] = ()  # each thread runs all their cells first
