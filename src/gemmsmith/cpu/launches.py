"""What the plan of any kernel says about launching it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gemmsmith.graph.tapes import roughly

_CYCLES_FOR_A_THREAD = 10_000
"""Less work than this is over before a second core has fetched its operands."""


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """`scratch_bytes` is for each thread. `zeroed_bytes` is one more buffer, which they share."""

    config: Any
    cycles: float
    cells: int
    largest_claim: int
    threads: int
    scratch_bytes: int
    zeroed_bytes: int = 0
    is_in_order: bool = False  # a cell may wait for those before it
    record: list[Any] = field(default_factory=list, init=False, compare=False)  # once compiled

    @property
    def workspace_bytes(self) -> int:
        return self.threads * self.scratch_bytes


def threads_for(cycles: float, most: int) -> int:
    return max(min(most, int(roughly(cycles) // _CYCLES_FOR_A_THREAD)), 1)
