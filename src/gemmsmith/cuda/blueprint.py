"""The records from which a GPU's kernels are generated, and what launching one takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.cuda.atoms import Atom
from gemmsmith.cuda.loaders import Loading
from gemmsmith.cuda.targets import Target
from gemmsmith.cuda.warps import WARP
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.work import Grid

WARP_COLUMNS = 32
"""Of a warp's tile. It is also the stretch of every reduction, so no warp waits for another."""


class Tiles(NamedTuple):
    """A block's tile, and the rows of each warp's. With none, each thread has one pair of sums."""

    rows: int
    columns: int
    warp_rows: int = 0

    @property
    def threads(self) -> int:
        if not self.warp_rows:
            return self.rows * self.columns // 2
        return WARP * self.rows // self.warp_rows * self.columns // WARP_COLUMNS


class Multiplying(NamedTuple):
    atom: Atom
    a: Loading
    b: Loading


@dataclass(frozen=True)
class Blueprint:
    """`is_paired` tells for each of the epilogue's views whether its pairs are aligned vectors."""

    target: Target
    problem: Problem
    grid: Grid
    tiles: Tiles
    terms: tuple[Multiplying, ...]
    stages: int
    is_paired: tuple[bool, ...]
    has_even_columns: bool


@dataclass(frozen=True)
class ScanBlueprint:
    """A block is one warp, which takes a `chunk` of a line. `relay` is as on the CPU."""

    target: Target
    problem: ScanProblem
    atom: Atom | None
    chunk: int
    chunks: int
    relay: int | None


class KernelPlan(NamedTuple):
    """Its buffers are the problem's, and one more of `zeroed_bytes` if that is not 0."""

    blueprint: Blueprint | ScanBlueprint
    family: str
    blocks: int
    threads: int
    buffers: int
    zeroed_bytes: int = 0
