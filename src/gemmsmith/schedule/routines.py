"""Parts of a graph that bring their own kernels. To later passes each is a few opaque nodes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from gemmsmith.graph.nodes import VIEWS, Node, node
from gemmsmith.kernel.layout import Layout
from gemmsmith.schedule.steps import Temporary, Work


class Routine(ABC):
    """Reads its arguments from memory, and writes all its results at once.

    A result is stored in its own dtype, so a narrow float is rounded.
    """

    results: Sequence[Node]
    """Only their shapes and dtypes matter to a caller."""

    def on(self, args: Sequence[Node]) -> list[Node]:
        """The nodes for its results."""
        results = enumerate(self.results)
        return [node("routine", args, x.shape, x.dtype, (self, i)) for i, x in results]

    @abstractmethod
    def kernels(
        self, sources: Sequence[Layout], targets: Sequence[Layout], first_temporary: int
    ) -> tuple[list[Work], list[Temporary]]:
        """Its kernels in order, and the arrays that pass between them."""


def beneath_views(value: Node, target: Layout) -> tuple[Node, Layout]:
    """What a value is a view of, and where that must go for the value to be at `target`."""
    while value.op in VIEWS and (earlier := target.before(value)):
        value, target = value.args[0], earlier
    return value, target


def direct_targets(
    results: Sequence[Node], targets: Mapping[Node, Layout]
) -> dict[Node, tuple[Node, Layout]]:
    """For the results that are goals of the call too: the goal, and the result's place in it."""
    found = ((goal, *beneath_views(goal.args[0], target)) for goal, target in targets.items())
    return {x: (goal, at) for goal, x, at in found if x in results and at.dtype == x.dtype}
