"""The adjustments that `Fused.tune` tries. None of them can change a kernel's bits."""

from __future__ import annotations

from typing import NamedTuple


class Tweak(NamedTuple):
    """Powers of two by which to scale the planner's own choices."""

    rows: int = 0
    columns: int = 0
    threads: int = 0

    def neighbours(self, field: str) -> list[Tweak]:
        powers = (-1,) if field == "threads" else (-2, -1, 1)
        return [self._replace(**{field: power}) for power in powers]


UNTUNED = Tweak()
