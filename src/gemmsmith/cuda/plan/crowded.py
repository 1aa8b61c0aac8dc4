"""Plans reductions where few tiles leave them registers: after decoding, or after many products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, Tiling
from gemmsmith.cuda.plan import costs
from gemmsmith.cuda.plan.costs import Workload
from gemmsmith.cuda.targets import Target
from gemmsmith.graph.nodes import Node

SQUARE = 2 * SLAB_ROWS
"""The side of a tile whose sums are transposed."""

_MOST_PRODUCTS = 2
_STREAMED = 1 << 22
"""With so many values in the weight and few rows, reading it takes most of the time."""


def reduces_decoded(seeds: Sequence[Node], must_swap: bool, ignores_rows: bool) -> bool:
    """A few rows by a large weight are faster in narrow tiles, and their product is small."""
    (*batch, rows, columns), (_, b, *_) = seeds[0].shape, seeds[0].args
    lines, outputs = (rows, columns) if must_swap else (columns, rows)
    is_streamed = b.shape[-2] * outputs >= _STREAMED and math.prod(batch) * lines <= SLAB_ROWS
    return len(seeds) <= _MOST_PRODUCTS and (ignores_rows or not is_streamed)


def tilings(work: Workload, target: Target, decodes: bool, transposes: bool) -> list[Tiling]:
    """Those of the menu, or else one that always serves, though it may spill a few registers."""
    found = [] if decodes else list(costs.tilings(work, target))
    if found or not work.periods:
        return found
    columns = SQUARE if transposes or (decodes and work.planes == 1) else costs.SPLIT_COLUMNS
    clusters = [(1, -(-work.columns // columns))] if work.holds_whole_rows else [(1, 1), (2, 1)]
    return [Tiling(SQUARE, columns, 2, cluster=cluster) for cluster in clusters]
