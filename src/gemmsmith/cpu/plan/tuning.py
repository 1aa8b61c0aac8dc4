"""Remembers which adjustments made a kernel faster. None of them can change its bits."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.jit import store


class Tweak(NamedTuple):
    """Powers of two by which to scale the planner's own choices."""

    rows: int = 0
    columns: int = 0
    threads: int = 0

    def neighbours(self, field: str) -> list[Tweak]:
        powers = (-1,) if field == "threads" else (-2, -1, 1)
        return [self._replace(**{field: power}) for power in powers]


UNTUNED = Tweak()
_BIAS = 8  # makes a power an unsigned byte
_known: dict[str, Tweak] = {}


def recall(kernel: object) -> Tweak:
    """`repr(kernel)` must tell the problem, the target and the threads."""
    description = f"tuning {kernel!r}"
    if description in _known:
        return _known[description]
    stored = store.read(description)
    return Tweak(*(byte - _BIAS for byte in stored)) if stored else UNTUNED


def keep(kernel: object, tweak: Tweak) -> None:
    description = f"tuning {kernel!r}"
    _known[description] = tweak
    store.write(description, bytes(power + _BIAS for power in tweak))
