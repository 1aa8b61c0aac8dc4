"""What a back end tells the scheduler about its kernels."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Literal

from gemmsmith.graph.nodes import Node
from gemmsmith.kernel.chains import ChainSizes, ChainTiling
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.schedule.fusion.group import FusionGroup, FusionRules

Splitter = Literal["loads", "main loop", "copies"]
"""What makes a float32's pieces. With "loads", each pair of pieces is a product of its own."""


@dataclass(frozen=True, kw_only=True)
class FusionPolicy:
    """A back end's limits and choices. The scheduler knows nothing else of the hardware.

    Slices of K and splits of a reduction fix the order of summation, and so the result's bits.
    They must follow from shapes alone, never from the number of threads or from timings.
    """

    rewrite: Callable[[Sequence[Node]], Sequence[Node]]
    """The back end's own pass over the graph's results. It runs before all others."""

    k_slices: Callable[[Node, bool], Sequence[int]]
    """Given a product and whether its B is packed: where each slice of its K ends."""

    max_products: int
    """How many products one kernel can compute side by side."""

    max_accumulator_bytes: int
    """How large all their accumulators can be, for one element of the result."""

    rules: Callable[[Sequence[Node], int], FusionRules]
    """Given a kernel's seeds and its number of columns: what may be fused into it."""

    split_reductions: Callable[[FusionGroup, bool], tuple[FusionGroup, ReductionSplits]]
    """Given the chosen group and whether a B in it is packed: how its reductions are split.

    Also returns the group to compute, which it may have `regrown` under stricter rules.
    """

    takes_heads: Callable[[Sequence[Node], bool], bool] = lambda *_: False
    """Given the parts of a product's heads and whether B is packed: whether that form is fast."""

    joins_sections: Callable[[Problem], bool] = lambda _: True
    """Whether one kernel for all of a problem's sections is faster than one for each."""

    takes_pairs: Callable[[Node], bool] = lambda _: False
    """Given a real product: whether its kernel could apply a `Turn`, and gains by that."""

    splitter: Callable[[Node], Splitter] = lambda _: "loads"
    """Given a product whose `algorithm` multiplies several pieces: what makes those."""

    is_prologue: Callable[[Problem, Problem], bool] = lambda *_: False
    """Given a kernel and the one that it prepares for: whether that should compute both."""

    channel_unit: Callable[[Node], int] = lambda _: 0
    """Given a convolution: 0, or the multiple to pad its channels to, with those laid out last."""

    direct_groups: Container[int] = ()
    """The sizes of groups that a direct kernel takes with channels last, even with gaps."""

    lower_selections: Callable[[Sequence[Node], Container[Node]], Sequence[Node]] = lambda x, _: x
    """Given some nodes and what is in memory: the same, without reductions that kernels lack."""

    has_guards: bool = False
    """Whether a kernel whose `Problem.guard` is false returns at once."""

    chunk_rows: Callable[[int, int], int] | None = None
    """Given a product's columns and how many of its rows have room: how many a chunk takes."""

    chain_tiling: Callable[[ChainSizes], ChainTiling | None] = lambda _: None
    """Given two products in a row: how one kernel would tile them, or None if none can."""
