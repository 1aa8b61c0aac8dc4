"""The warp-specialised kernel's cost model: which tilings there are, and how long each takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith.cuda.codegen.hopper.config import ITEMSIZE, STAGE_DEPTH, Tiling
from gemmsmith.cuda.targets import Target
from gemmsmith.graph.elementwise import TRANSCENDENTAL
from gemmsmith.kernel.problem import Problem

STRETCH = 64
"""The columns of a row that one partial state of a reduction covers."""

WIDEST = 256
MENU = [
    *(Tiling(128, columns, 2) for columns in (256, 192, 160, 128, 96, 64, 32, 16)),
    *(Tiling(128, columns, 2, is_pingpong=True) for columns in (192, 160, 128, 96, 64)),
    *(Tiling(64, columns, 2, is_pingpong=True) for columns in (256, 128)),
    *(Tiling(64, columns, 1) for columns in (256, 192, 128, 96, 64, 32, 16, 8)),
    Tiling(256, 128, 2),
    Tiling(192, 192, 3),
    Tiling(192, 96, 3),
]
CLUSTERS = [(1, 1), (2, 1), (1, 2)]


class Workload(NamedTuple):
    """All that the model knows of a problem. Each pass has so many Bs, and so many stages of K.

    The rest is for each element of the result. A tile's columns are a multiple of `unit`.
    """

    matrices: int
    rows: int
    columns: int
    passes: tuple[tuple[int, int], ...]
    instructions: float = 1
    epilogue_bytes: float = 2
    scattered: int = 0
    unit: int = 64
    holds_whole_rows: bool = False
    is_split: bool = False
    straddles: bool = False  # an operand's lines each lie across two lines of L2

    @classmethod
    def of(cls, problem: Problem, passes: tuple[tuple[int, int], ...]) -> Workload:
        ops = [step.op for step in problem.epilogue.instructions]
        work = sum(10 if op in TRANSCENDENTAL else op not in ("sum", "constant") for op in ops)
        matrices = [x for x in problem.views if x.row_stride and x.column_stride]
        return cls(
            *(problem.matrices, problem.rows, problem.columns, passes),
            instructions=work + 3 * len(problem.epilogue.reductions),
            epilogue_bytes=sum(view.itemsize for view in matrices),
            scattered=sum(view.column_stride != view.itemsize for view in matrices),
            holds_whole_rows=problem.stretches.columns is None,
        )

    @property
    def planes(self) -> int:
        return sum(bs for bs, _ in self.passes)


def widest(planes: int) -> int:
    """The most columns of a tile that has so many planes of accumulators."""
    return WIDEST >> (planes - 1).bit_length()


def tilings(work: Workload, target: Target) -> Iterator[Tiling]:
    for tiling in MENU:
        columns = tiling.columns * widest(work.planes) // WIDEST
        if not columns or columns % work.unit or (tiling.is_pingpong and work.is_split):
            continue
        if work.holds_whole_rows and tiling.slabs * tiling.columns > WIDEST:  # it would spill
            continue
        for cluster in [(1, -(-work.columns // columns))] if work.holds_whole_rows else CLUSTERS:
            found = tiling._replace(columns=columns, cluster=cluster)
            if target.room_for(found.cluster_size):
                yield found


def seconds(work: Workload, tiling: Tiling, target: Target) -> float:
    (down, across), rows, columns = tiling.cluster, tiling.rows, tiling.columns
    tiles = work.matrices * -(-work.rows // (rows * down)) * -(-work.columns // (columns * across))
    waves = -(-tiles // target.room_for(tiling.cluster_size))
    multiplying = 0.0
    for bs, steps in work.passes:
        width = bs * columns
        multiplying += steps * max(
            rows * width / 32 * 0.6, (min(rows, work.rows) + min(width, work.columns)) * 1.1, 100
        )
    each = work.instructions + 1 + 8 * work.scattered
    finishing = 200 + rows * columns / 128 * each * (1.5 if tiling.is_pingpong else 0.8)
    if tiling.is_pingpong:
        cycles = max(waves * multiplying + finishing, -(-waves // 2) * (multiplying + finishing))
    else:
        cycles = waves * (multiplying + finishing)
    lines = sum((work.rows + bs * work.columns) * steps for bs, steps in work.passes)
    nbytes = lines * STAGE_DEPTH * ITEMSIZE + work.rows * work.columns * work.epilogue_bytes
    memory = work.matrices * nbytes / 3e12
    return 4.5e-6 + 3e-7 * (tiling.cluster_size > 1) + ((cycles / 1e9) ** 4 + memory**4) ** 0.25
