"""The records from which a chain's kernel is generated."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from gemmsmith.cuda.codegen.accessors import Access
from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES
from gemmsmith.cuda.codegen.hopper.config import (
    BARRIER_BYTES,
    ITEMSIZE,
    WARP_ROWS,
    WARPGROUP,
    FastDivmod,
    Mapped,
    Pass,
    StagedOperand,
)
from gemmsmith.cuda.targets import Architecture
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.kernel.formats import Format

LONGEST = 1 << 30
"""No chain has so many rows, keys or cells."""

CELL_BYTES = 32
"""Of the message that tells the consumers their next cell."""

CELL_STAGES = 2

Reach = Access | Mapped | None
"""How a stage reaches one of its operands: directly, by TMA, or None if it is not in memory."""


def subtile_columns(width: int) -> int:
    """A second product of this width is stored in subtiles of so many columns."""
    return math.gcd(width, LINE_BYTES // ITEMSIZE)


class KeyTiling(NamedTuple):
    """Each consumer has one slab of rows, and takes so many `keys` at a step.

    If it `overlaps`, it works on one step's middle while the step before is in its second products.
    """

    consumers: int
    keys: int
    overlaps: bool

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP


class Stream(NamedTuple):
    """An array that goes by along the keys, through a ring of its own.

    One that `is_early` is a first product's B, and may be a second's too. `operand` is as the
    earlier of those sees it.
    """

    operand: StagedOperand
    is_early: bool


class Link(NamedTuple):
    """One of the chain's products, and the number of the stream that is its B."""

    product: Pass
    stream: int


class StagedMatrix(NamedTuple):
    """The middle's operand of this `number`. Each consumer warp loads so many `keys` by TMA."""

    number: int
    array: Mapped
    format: Format
    keys: int

    @property
    def line_length(self) -> int:
        return min(self.keys, LINE_BYTES // self.format.itemsize)

    @property
    def nbytes(self) -> int:
        return WARP_ROWS * self.keys * self.format.itemsize


class CellOrder(NamedTuple):
    """A cell is a tile of rows with all its keys. A matrix has `down` of them.

    They come in sections of `height` matrices, whose keys L2 can hold, and in each the longest come
    first. A `section` has so many cells. Those from number `whole_sections` on have `last_height`.
    `batch` has all but its first size. If cells differ in length, blocks draw them from a counter,
    which is in the buffer `tickets`.
    """

    cells: int
    down: int
    batch: tuple[FastDivmod, ...]
    section: FastDivmod
    height: FastDivmod
    last_height: FastDivmod
    whole_sections: int
    tickets: int | None


class ChainStorage(NamedTuple):
    """What shared memory holds: `rings`, as the bytes of a stage and their number, and the rest.

    The rings are the streams' and then the rows'. Each consumer warp has `subtiles` for its stores,
    and `matrix_bytes` for any staged matrix.
    """

    rings: tuple[tuple[int, int], ...]
    warps: int
    subtiles: int
    subtile_bytes: int
    matrix_bytes: int

    @property
    def ring_addresses(self) -> list[int]:
        return [0, *accumulate(nbytes * stages for nbytes, stages in self.rings)]

    @property
    def matrices_at(self) -> int:
        return self.ring_addresses[-1]

    @property
    def subtiles_at(self) -> int:
        return self.matrices_at + self.warps * self.matrix_bytes

    @property
    def cells_at(self) -> int:
        return self.subtiles_at + self.warps * self.subtiles * self.subtile_bytes

    @property
    def barriers_at(self) -> int:
        return self.cells_at + CELL_STAGES * CELL_BYTES

    @property
    def nbytes(self) -> int:
        """Each stage has two barriers, and so have the turns. Each consumer warp has one."""
        pairs = sum(stages for _, stages in self.rings) + CELL_STAGES + 1
        return self.barriers_at + (2 * pairs + self.warps) * BARRIER_BYTES


@dataclass(frozen=True)
class ChainConfig:
    """The problem's `middle` and `whole` have the same operands, which `middle_reaches` is for."""

    architecture: Architecture
    problem: ChainProblem
    tiling: KeyTiling
    streams: tuple[Stream, ...]
    firsts: tuple[Link, ...]
    seconds: tuple[Link, ...]
    order: CellOrder
    shared: ChainStorage
    matrix: StagedMatrix | None
    middle_reaches: tuple[Reach, ...]
    epilogue_reaches: tuple[tuple[Reach, ...], ...]
    has_whole_tiles: bool  # along the keys
    overlaps_next: int  # whether the next kernel may start while this one ends

    @property
    def registers(self) -> tuple[int, int]:
        """How many a producer's thread has, and a consumer's, if there are several."""
        return (32, 112) if self.tiling.consumers == 4 else (24, 240)
