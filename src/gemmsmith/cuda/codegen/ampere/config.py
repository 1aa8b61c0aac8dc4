"""The record from which a kernel with one block for each tile is generated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.cuda.codegen.accessors import Access
from gemmsmith.cuda.codegen.ampere.atoms import Atom
from gemmsmith.cuda.codegen.ampere.loaders import LoadConfig
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.targets import Architecture
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.work import Grid

MESSAGE_BYTES = 8
"""What a warp tells the others that share its row."""


class BlockTile(NamedTuple):
    """Its warps stand `down` by `across`. Each takes `repeats` tiles, one below the other.

    With `runs`, a block takes all the tiles of one split of its rows.
    """

    warp: WarpTile
    down: int
    across: int
    repeats: int = 1
    runs: bool = False

    @property
    def rows(self) -> int:
        return self.warp.rows * self.repeats * self.down

    @property
    def columns(self) -> int:
        return self.warp.columns * self.across

    @property
    def threads(self) -> int:
        return WARP * self.down * self.across


class TermConfig(NamedTuple):
    """If it `scales_last`, the stages hold bare codes, whose scales do not change along K."""

    atom: Atom
    a: LoadConfig
    b: LoadConfig
    scales_last: bool = False

    @property
    def stage_bytes(self) -> int:
        return self.a.layout.nbytes + self.b.layout.nbytes


@dataclass(frozen=True)
class AmpereConfig:
    """With no `terms`, the kernel only streams arrays to its epilogue, without shared memory.

    If it `interleaves`, copies start between the multiplications and not ahead of them. Terms take
    turns with the stages, unless they `share_stages`. Blocks run down `band` rows of tiles first.
    """

    architecture: Architecture
    problem: Problem
    grid: Grid
    tile: BlockTile
    terms: tuple[TermConfig, ...]
    stages: int
    accesses: tuple[Access, ...]
    interleaves: bool = False
    share_stages: bool = False
    band: int = 1
    starts_next: bool = False  # the next kernel may start at once, and wait for this one's end

    @property
    def shares_rows(self) -> bool:
        """Whether its warps each hold a part of one whole row."""
        is_whole = bool(self.problem.epilogue.reductions) and self.problem.splits.columns is None
        return is_whole and self.tile.rows == 1 and self.tile.across > 1

    @property
    def shared_bytes(self) -> int:
        if self.shares_rows:
            return self.tile.across * MESSAGE_BYTES
        sizes = [term.stage_bytes for term in self.terms]
        return self.stages * (sum(sizes) if self.share_stages else max(sizes, default=0))
