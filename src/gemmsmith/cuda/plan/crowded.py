"""Tiles beside the cost model's menu, for kernels that decode, or that promote many products."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gemmsmith.cuda.codegen.hopper.atoms import Atom
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, Tiling
from gemmsmith.cuda.plan import costs
from gemmsmith.cuda.plan.costs import Workload
from gemmsmith.cuda.targets import Target
from gemmsmith.graph.nodes import Node

SQUARE = 2 * SLAB_ROWS
"""The side of a tile whose sums are transposed."""

MOST_PRODUCTS = 2
"""In such a tile."""

_STREAMED = 1 << 22
"""With so many values in the weight and few rows, reading it takes most of the time."""


def reduces_decoded(seeds: Sequence[Node], must_swap: bool, ignores_rows: bool) -> bool:
    """A few rows by a large weight are faster in narrow tiles, and their product is small."""
    (*batch, rows, columns), (_, b, *_) = seeds[0].shape, seeds[0].args
    lines, outputs = (rows, columns) if must_swap else (columns, rows)
    is_streamed = b.shape[-2] * outputs >= _STREAMED and math.prod(batch) * lines <= SLAB_ROWS
    return len(seeds) <= MOST_PRODUCTS and (ignores_rows or not is_streamed)


def squares(swapped: Workload, target: Target) -> Iterator[tuple[float, Tiling]]:
    """The tiles that transpose their sums, with their seconds, given the work of B'A'.

    Only one product at a time has registers, and the epilogue scatters nothing.
    """
    work = swapped._replace(scattered=0)
    for down, across in costs.CLUSTERS:
        if across == 1 or not work.ragged:
            tiling = Tiling(SQUARE, SQUARE, 2, cluster=(down, across))
            yield costs.seconds(work, tiling._replace(cluster=(across, down)), target), tiling


def staged_views(atom: Atom) -> int:
    """How many of the epilogue's matrices have room beside a square's sums and three stages."""
    return 2 if atom.codes and atom.codes.bits == 4 else 1


def for_reducing(work: Workload, target: Target, decodes: bool, transposes: bool) -> list[Tiling]:
    """Those of the menu, or else one that always serves, though it may spill a few registers."""
    found = [] if decodes else list(costs.tilings(work, target))
    if found or not work.periods:
        return found
    columns = SQUARE if transposes or (decodes and work.planes == 1) else costs.SPLIT_COLUMNS
    clusters = [(1, -(-work.columns // columns))] if work.holds_whole_rows else [(1, 1), (2, 1)]
    return [Tiling(SQUARE, columns, 2, cluster=cluster) for cluster in clusters]
