"""What the trace in progress has assumed of real arrays, which must hold for later calls too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemmsmith.graph.dtypes import INTEGERS
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.ownership import Claims
from gemmsmith.graph.sorting import keys_counted_by

MOST_OPERATIONS = 20_000
"""Each argument, view and result of a NumPy function counts as one."""


@dataclass
class Findings:
    """`ends` holds the last value of each array of group ends, since shapes depend on it.

    Those that are `unread` live on a GPU or have no values yet, and their last value is taken to be
    their axis's length. For those that may be `padded` it holds that length too, which their last
    value may fall short of. `isinstance` takes computed values for arrays of this `kind`.
    """

    ends: dict[Node, int] = field(default_factory=dict)
    unread: set[Node] = field(default_factory=set)
    padded: set[Node] = field(default_factory=set)
    held: set[Node] = field(default_factory=set)  # the inputs that objects hold
    learnt: set[Node] = field(default_factory=set)  # those that require a gradient
    kind: type = np.ndarray
    operations: int = 0
    is_finished: bool = False
    is_repeatable: bool = True  # or else the function did what only running it again would do
    watch: Callable[[Node], None] | None = None
    claims: Claims = field(default_factory=Claims)

    def hold_for(self, arrays: Sequence[Any]) -> bool:
        """Whether the trace serves these arrays too. Raises if their ends are not valid."""
        read = ((x, _last_end(x, arrays)) for x in self.ends if x not in self.unread)
        return all(
            last <= self.ends[x] if x in self.padded else last == self.ends[x] for x, last in read
        )


_current: ContextVar[tuple[Findings, Sequence[Any]]] = ContextVar("tracing")
_watch: ContextVar[Callable[[Node], None] | None] = ContextVar("watch", default=None)


@contextmanager
def watching(watch: Callable[[Node], None]) -> Iterator[None]:
    """A trace inside this calls `watch` with each value that the function makes."""
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


@contextmanager
def recording(arrays: Sequence[Any], kind: type = np.ndarray) -> Iterator[Findings]:
    findings = Findings(kind=kind, watch=_watch.get())
    token = _current.set((findings, arrays))
    try:
        yield findings
        findings.claims.check()
    finally:
        _current.reset(token)
        findings.is_finished = True


def is_recording() -> bool:
    return _current.get(None) is not None


def claims() -> Claims:
    return found[0].claims if (found := _current.get(None)) else Claims()


def count_operation() -> Findings:
    """Count towards the current trace's limit, and give that trace's findings."""
    findings = found[0] if (found := _current.get(None)) else Findings()
    findings.operations += 1
    if findings.operations > MOST_OPERATIONS:
        raise refusal(
            f"a function of more than {MOST_OPERATIONS:,} operations",
            "A Python loop is unrolled. Fuse its body, and call that in the loop.",
        )
    return findings


def never_repeat() -> None:
    """The function has read or changed something that a later call would not notice."""
    if found := _current.get(None):
        found[0].is_repeatable = False


def held_values(x: Node) -> Any:
    """Its real values, if they follow from host arrays that objects hold. Otherwise None."""
    findings, arrays = _current.get((Findings(), ()))
    sources = [node for node in in_order([x]) if node.op == "input"]
    if not all(y in findings.held and type(arrays[y.detail]) is np.ndarray for y in sources):
        return None
    never_repeat()
    return evaluate([x], arrays)[0]


def note_held(inputs: Iterable[Node]) -> None:
    _current.get()[0].held.update(inputs)


def use_ends(ends: Node, groups: int | None, length: int | None, may_pad: bool = False) -> int:
    """Check the ends of this many groups along an axis of this length, and give the length.

    If it `may_pad`, the last group may end sooner. With no `length`, the axis ends with the last
    group, unless these ends have already cut one that may be padded.
    """
    if ends.ndim != 1 or (groups is not None and ends.size != groups):
        wanted = "one axis" if groups is None else f"one entry for each of the {groups} groups"
        raise ValueError(f"`ends` has shape {ends.shape}, but must have {wanted}")
    if ends.size and ends.dtype not in INTEGERS:
        raise TypeError(f"`ends` must hold integers, not {ends.dtype}")
    keys, has_all = keys_counted_by(ends) or (None, False)
    if is_valid := has_all and length in (None, keys):
        length, may_pad = keys, False
    is_valid |= keys is not None and may_pad and length is not None and keys <= length
    if not is_valid and any(node.op == "matmul" for node in in_order([ends])):
        way_out = "Write them as `np.bincount(ids, minlength=n).cumsum()`, or in an earlier call."
        if length is not None or ends not in _current.get()[0].unread:
            raise refusal("`ends` that depend on a product", way_out)
    findings, arrays = _current.get()
    may_pad = may_pad and ends.size > 0 and length is not None
    if length is None and ends in findings.padded:
        return findings.ends[ends]
    is_unread = is_valid or ends in findings.unread or _cannot_be_read(ends)
    if ends.size and is_unread and (length is not None or ends in findings.unread):
        last = findings.ends.setdefault(ends, length or 0)
        if length not in (None, last):
            hint = "; to allow for padding, use them in the product before `per_group`" * may_pad
            raise ValueError(f"the same `ends` cannot end at both {last} and {length}{hint}")
        findings.unread.add(ends)
        findings.padded.update([ends] * may_pad)
        return last
    last = _last_end(ends, arrays, length, may_pad)
    if not may_pad:
        findings.ends[ends] = last
        findings.padded.discard(ends)
    elif length is not None and (ends in findings.padded or ends not in findings.ends):
        findings.ends[ends] = min(length, findings.ends.get(ends, length))
        findings.padded.add(ends)
    return last if length is None else length


def may_be_padded(ends: Node) -> bool:
    return ends in _current.get()[0].padded


def _cannot_be_read(x: Node) -> bool:
    _, arrays = _current.get()
    sources = (arrays[node.detail] for node in in_order([x]) if node.op == "input")
    return device_of(x) != "cpu" or any(hasattr(array, "is_outline") for array in sources)


def device_of(x: Node) -> str:
    """Where the real value would be. One that is made of constants alone is on the "cpu"."""
    _, arrays = _current.get((None, ()))
    sources = (arrays[node.detail] for node in in_order([x]) if node.op == "input")
    return max((str(getattr(array, "device", "cpu")) for array in sources), default="cpu")


def device_of_call() -> str:
    """Where the kernels would run, and their results would be."""
    _, arrays = _current.get((None, ()))
    return max((str(getattr(array, "device", "cpu")) for array in arrays), default="cpu")


def _last_end(
    node: Node, arrays: Sequence[Any], length: int | None = None, may_pad: bool = False
) -> int:
    ends = np.asarray(arrays[node.detail]) if node.op == "input" else evaluate([node], arrays)[0]
    if len(ends) and ends[0] < 0:
        raise ValueError(f"ends[0] is {ends[0]}, but no group can end before 0")
    if (falls := ends[1:] < ends[:-1]).any():
        i = int(falls.argmax()) + 1
        raise ValueError(f"ends[{i}] is {ends[i]}, below ends[{i - 1}], which is {ends[i - 1]}")
    last = int(ends[-1]) if len(ends) else 0
    if length is not None and (last > length if may_pad else last != length):
        i = int((ends > length).argmax()) if last > length else len(ends) - 1
        entry = f"ends[{i}] is {ends[i]}" if len(ends) else "`ends` is empty"
        where = f"{'by' if may_pad else 'at'} {length}"
        raise ValueError(f"{entry}, but the last group must end {where}, the axis's length")
    return last
