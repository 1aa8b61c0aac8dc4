"""Gives every array that passes between a call's kernels a place in one workspace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Allocation(NamedTuple):
    """Memory that is needed from one step to another, both included."""

    nbytes: int
    first: int = 0
    last: int = 0
    contents: bytes | None = None
    is_zeroed: bool = False


class Workspace(NamedTuple):
    """Its `allocations` start at these `offsets`."""

    allocations: tuple[Allocation, ...] = ()
    offsets: tuple[int, ...] = ()
    nbytes: int = 0
    alignment: int = 1

    @classmethod
    def of(cls, allocations: Sequence[Allocation], alignment: int) -> Workspace:
        """Those that a launch fills before its first kernel come first, and share no memory.

        The others, largest first, each take the lowest place that is free throughout their life.
        """
        offsets, floor = [0] * len(allocations), 0
        for i, (nbytes, _, _, contents, is_zeroed) in enumerate(allocations):
            if contents is not None or is_zeroed:
                offsets[i], floor = floor, _round_up(floor + nbytes, alignment)
        taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by step
        for i in sorted(range(len(allocations)), key=lambda i: -allocations[i].nbytes):
            nbytes, first, last, contents, is_zeroed = allocations[i]
            if contents is None and not is_zeroed and nbytes:
                steps, offset = range(first, last + 1), floor
                for start, stop in sorted({span for step in steps for span in taken[step]}):
                    if offset + nbytes <= start:
                        break
                    offset = max(offset, _round_up(stop, alignment))
                offsets[i] = offset
                for step in steps:
                    taken[step].append((offset, offset + nbytes))
        stops = (offset + x.nbytes for offset, x in zip(offsets, allocations, strict=True))
        return cls(tuple(allocations), tuple(offsets), max(stops, default=0), alignment)

    @classmethod
    def joined(cls, parts: Sequence[Workspace]) -> Workspace:
        """These workspaces, end to end."""
        allocations: list[Allocation] = []
        offsets, nbytes = [], 0
        for part in parts:
            if part.allocations:
                start = _round_up(nbytes, part.alignment)
                allocations += part.allocations
                offsets += [start + offset for offset in part.offsets]
                nbytes = start + part.nbytes
        return cls(tuple(allocations), tuple(offsets), nbytes, parts[0].alignment)


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
