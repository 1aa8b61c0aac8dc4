"""A product whose kernel first computes its own left operand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

PRIVATE = -1
"""In place of a buffer's number: memory of which each thread has its own."""


@dataclass(frozen=True)
class PreparedProduct:
    """Each thread computes all the `prologues`, into private memory, before any of the product."""

    prologues: tuple[Problem, ...]
    product: Problem
    private_bytes: int

    @property
    def all_views(self) -> list[View]:
        views = (view for x in (*self.prologues, self.product) for view in x.all_views)
        return [view for view in views if view.buffer != PRIVATE]

    def with_views(self, of_part: Callable[[View], View]) -> PreparedProduct:
        def change(view: View) -> View:
            return view if view.buffer == PRIVATE else of_part(view)

        prologues = tuple(x.with_views(change) for x in self.prologues)
        return replace(self, prologues=prologues, product=self.product.with_views(change))
