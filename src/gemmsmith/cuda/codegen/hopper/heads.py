"""Where the heads of a tile lie, in a section's arrays and in a thread's accumulators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.codegen.hopper.scheduler import Tile
from gemmsmith.cuda.codegen.sinks import Source
from gemmsmith.ir import I32, Value

_FRAGMENT_COLUMNS = 8
"""The columns that a warp's fragment j covers in the accumulator."""


class Head(NamedTuple):
    """A warp's rows of one matrix of a problem, from `top` on."""

    tile: Tile
    top: Value


class Section(NamedTuple):
    """The `config` of one epilogue, whether the tile `is_its` own, and the tile's heads.

    A problem without sections is its own only one, and its tile one head.
    """

    config: HopperConfig
    is_its: Value | None
    heads: list[Head]

    def parts(self, planes: Sequence[Source], head: int) -> Sequence[Source]:
        """The accumulators of a head, from those of the tile. A thread has all that meet."""
        if (heads := self.config.problem.heads) is None:
            return planes

        def fragment(term: int, start: int, i: int, j: int) -> Value:
            first, lane = divmod(head * heads.width + start, _FRAGMENT_COLUMNS)
            pair = planes[term](i, first + j)
            return pair if heads.step == 1 else pair[lane]

        return [partial(fragment, *part) for part in heads.parts]


def sections_of(config: HopperConfig, tile: Tile, top: Value) -> list[Section]:
    """No tile straddles two. A head beyond the last is given rows beyond the last."""
    if not config.sections:
        return [Section(config, None, [Head(tile, top)])]
    found, width = [], config.problem.head_width
    for problem, (accesses, mapped, warp_tile) in zip(
        config.problem.sections, config.sections, strict=True
    ):
        assert problem.heads is not None
        count, rows = (ir.as_value(size).to(I32) for size in (problem.shape[0], problem.rows))
        first = tile.column // width - ir.as_value(problem.heads.first).to(I32)
        heads = [
            Head(
                tile._replace(batch=[ir.lesser(number, count - 1), *tile.batch], column=first * 0),
                ir.select(number < count, top, rows),
            )
            for number in (first + i for i in range(config.tiling.columns // width))
        ]
        own = replace(
            config,
            problem=problem,
            accesses=accesses,
            mapped=mapped,
            warp_tile=warp_tile,
            has_whole_tiles=True,
        )
        found.append(Section(own, (first >= 0) & (first < count), heads))
    return found
