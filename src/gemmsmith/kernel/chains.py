"""What a chain's kernel has to compute: `f(a @ b) @ c`, with no middle matrix in memory.

The middle matrix has `rows` and `keys`. A tile of rows goes along its keys, a tile at a time:

    products = [a @ b for a, b in firsts]
    tiles = middle(products)                       # `whole`, where no key is masked
    if is_online:
        peak, before = maximum(peak, tiles[0].max()), peak
        tiles[0] = exp(scale * (tiles[0] - peak))
        total, *sums = (x * exp(scale * (before - peak)) for x in (total, *sums))
    total += tiles[0].sum()
    for i, second in enumerate(seconds):
        sums[i] += tiles[second.tile] @ second.b

Then each second product's epilogue runs on its sums, and `row_epilogue` once for each row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gemmsmith.graph.dtypes import DType
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Term
from gemmsmith.kernel.program import Instruction
from gemmsmith.kernel.views import View

UNCHANGED = -1
"""As the stop of a tile's `ranges`, if the chain `is_repeated`: its results stay as they are."""


class Coordinate(NamedTuple):
    """Loads give each element's index along an axis of the chain's `shape`, counted from its end.

    The keys are -1, and count from the first of all, whatever the split. The rows are -2.
    """

    axis: int


class Tile(NamedTuple):
    """A result of the middle. Stores round to their instruction's dtype."""

    number: int


class Statistic(NamedTuple):
    """Loads give a row's final peak or total. A NaN among the scores makes both NaN."""

    name: Literal["peak", "total"]


class Stage(NamedTuple):
    """Element-wise instructions for `Epilogue`. Loads and stores number the `operands`."""

    instructions: tuple[Instruction, ...] = ()
    operands: tuple[View | Coordinate | Tile | Statistic, ...] = ()

    @property
    def views(self) -> list[View]:
        return [operand for operand in self.operands if isinstance(operand, View)]

    def with_views(self, change: Callable[[View], View]) -> Stage:
        operands = (change(x) if isinstance(x, View) else x for x in self.operands)
        return self._replace(operands=tuple(operands))


class Second(NamedTuple):
    """A tile times `b`, which is keys by `width`.

    The epilogue's views are rows by `width`, and its accumulator 0 is this product.
    """

    tile: int
    b: View
    width: int
    epilogue: Stage


class ChainSizes(NamedTuple):
    """What a back end is told when it is offered a chain."""

    shape: tuple[int, ...]  # the batch, the rows and the keys
    dtype: DType  # of all the accumulators
    operands: frozenset[DType]  # the dtypes that are multiplied, tiles included
    depths: tuple[int, ...]  # of each first product; there may be none
    widths: tuple[int, ...]  # of each second product
    is_online: bool
    is_masked: bool = False  # so that tiles may be skipped
    has_distances: bool = False
    reads_matrix: bool = False  # the middle does, such as a bias


class ChainTiling(NamedTuple):
    """A back end's answer, if it takes the chain. It must follow from the sizes alone.

    An operand that it cannot read is first copied, with its depth or its width contiguous and
    padded to 16 bytes. `can_read` gets the operand with that axis last.
    """

    rows: int  # each entry of `ranges` is for this many rows
    keys: int  # and its numbers are multiples of this, or the number of keys
    split_keys: int = 0  # a multiple of `keys`, or 0 not to split them
    can_read: Callable[[View], bool] = lambda _: True
    splits: int = 0  # how many there are, if some may be empty
    worth_repeating: int = 1 << 20  # elements of a middle beside which a second launch is cheap
    most_crossed: float = math.inf  # elements of a middle that one kernel may reduce both ways


@dataclass(frozen=True)
class ChainProblem:
    """For each matrix of a batch, the loop above. `shape` is the batch, the rows and the keys.

    `ranges` has a row of four int32 for each `tile_rows` rows: the first key to visit, the first
    and the stop of those that no row masks, and the stop of those to visit. They never decrease
    from one to the next. Without `ranges`, all keys are visited, and `whole` is `middle`.

    With `split_keys`, the first batch axis counts the splits. Split `s` visits only the keys from
    `s * split_keys` up to the next split's. A later kernel merges what the epilogues store.

    Keys past the last add nothing, whatever the middle makes of them. While a row's peak is minus
    infinity, its weights are zero, and so are its total and its sums.
    """

    shape: tuple[int, ...]
    dtype: DType
    firsts: tuple[Term, ...]
    middle: Stage  # its views are rows by keys, and its accumulators are the first products
    whole: Stage  # likewise, with no mask
    seconds: tuple[Second, ...]
    row_epilogue: Stage  # its views have one column; it has no accumulator
    is_online: bool  # if so there is one tile, which is stored in `dtype`
    scale: int  # the bits of a positive number of `dtype`
    tile_rows: int
    tile_keys: int
    ranges: View | None = None
    split_keys: int = 0
    distances: tuple[int, ...] = ()  # the first products that add up squared differences
    is_repeated: bool = False  # two launches share its code, and the second mends some tiles

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def keys(self) -> int:
        return self.shape[-1]

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def tiles(self) -> int:
        return 1 + max(second.tile for second in self.seconds)

    @property
    def epilogues(self) -> list[Stage]:
        return [*(second.epilogue for second in self.seconds), self.row_epilogue]

    @property
    def needs_total(self) -> bool:
        return any(Statistic("total") in stage.operands for stage in self.epilogues)

    @property
    def all_views(self) -> list[View]:
        return [
            *(view for term in self.firsts for view in (term.a, term.b)),
            *(second.b for second in self.seconds),
            *(view for stage in (self.middle, self.whole, *self.epilogues) for view in stage.views),
            *([self.ranges] if self.ranges else []),
        ]

    def with_views(self, change: Callable[[View], View]) -> ChainProblem:
        seconds = (
            second._replace(b=change(second.b), epilogue=second.epilogue.with_views(change))
            for second in self.seconds
        )
        return replace(
            self,
            firsts=tuple(term._replace(a=change(term.a), b=change(term.b)) for term in self.firsts),
            middle=self.middle.with_views(change),
            whole=self.whole.with_views(change),
            seconds=tuple(seconds),
            row_epilogue=self.row_epilogue.with_views(change),
            ranges=self.ranges and change(self.ranges),
        )

    def for_any_size(self) -> ChainProblem:
        """With its shape left to the launch. Depths and widths stay part of the code."""
        return replace(
            self,
            shape=tuple(map(Runtime, self.shape)),
            scale=Runtime(self.scale),
            split_keys=self.split_keys and Runtime(self.split_keys),
        ).with_views(View.generalised)
