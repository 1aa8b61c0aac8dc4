"""What a back end is asked to plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout


class Limits(NamedTuple):
    threads: int
    workspace: int | None = None
    is_uniform: bool = False  # one kernel must serve all sizes, as in a list of calls


class Request(NamedTuple):
    """A graph, and where its inputs and results lie. Buffers are numbered in that order."""

    name: str
    graph: Graph
    inputs: Sequence[Layout]
    results: Sequence[Layout]
    limits: Limits
    remainders: Sequence[int] = ()  # of each buffer's address, divided by 16
    numbers: frozenset[int] = frozenset()  # the inputs that are one real number, on the host
    packed: frozenset[int] = frozenset()  # the inputs that were given as a `Packed`
    is_staged: bool = False  # the results are on their way to `out`, so they count as workspace
