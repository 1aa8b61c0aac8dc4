"""Makes the call for a new shape from a recording of one for a similar shape.

Calls that differ only in sizes, strides and integers are a family. Once one keeps missing the cache
in the same places, as a growing cache of keys and values does, it is planned once more with a
`Varying` in each of those places.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backend.interface import Executable
from gemmsmith.backend.plans import Launch
from gemmsmith.backend.requests import Request
from gemmsmith.backend.workspace import Workspace
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.outputs import Outputs
from gemmsmith.dispatch.programs import Program
from gemmsmith.dispatch.replays import Replay
from gemmsmith.graph import holders
from gemmsmith.graph.nodes import Node, Shape, in_order
from gemmsmith.graph.tapes import Tape, Varying
from gemmsmith.graph.tracing import Findings
from gemmsmith.operands.arguments import OPERANDS, describe
from gemmsmith.operands.arrays import is_array_like, is_on_gpu
from gemmsmith.operands.objects import Objects
from gemmsmith.schedule.steps import Schedule

MOST_RECORDINGS = 64

_LEAST_RUN = 4
"""So many near misses in a row suggest that more will come. One with an equal step counts twice."""

_MOST_CREDIT, _HIT, _MISS = 16.0, 0.5, 1 / 32
"""A recording costs several plans, and takes 1 from the family's credit. Calls add to that."""

_USELESS = 4
"""What one takes besides, if it holds for only one size."""

_OPENED = (Call, Program, Executable)
_LATE = (Node, Findings, Request, Schedule, Launch, Workspace)


@dataclass(frozen=True)
class _Outline:
    """An array on the host, whose sizes vary."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: Any
    stands_for = np.ndarray

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Sizes:
    """A call's `numbers`, and the `family` that it shares with calls that have others."""

    def __init__(self, given: Any, arrays: list[Any], outs: Outputs | None) -> None:
        self._given, self._arrays, self._outs = given, arrays, outs
        self.numbers: list[int] = []
        self._free: list[int] = []  # the arrays that are arguments themselves, and not parts of one
        self._count = 0
        self._key: list[object] = [outs and outs.is_planar]
        self._visit(given)
        for array in (*(arrays[i] for i in self._free), *(outs.arrays if outs else ())):
            self.numbers += array.shape
            self.numbers += array.strides
            home = type(array) is np.ndarray or (*array.description[:3], array.address % 16)
            self._key += array.ndim, array.dtype, home
        self.family = tuple(self._key)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is int:
            self._key.append(int)
            self.numbers.append(value)
        elif kind is list or (
            issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_make"))
        ):
            self._key += kind, len(value)
            for item in value:
                self._visit(item)
        elif kind is dict:
            self._key.append((kind, *value))
            for item in value.values():
                self._visit(item)
        elif kind is np.ndarray or _is_array(value):
            self._key.append(np.ndarray)
            self._free.append(self._count)
            self._count += 1
        else:
            self._key.append(describe(value, parts := list[Any]()))
            self._count += len(parts)

    def tables(self) -> list[tuple[holders.Table, None]]:
        """Those of the call's objects, none of which is a class's."""
        objects = (x for x in self._given[0] if isinstance(x, Objects))
        return [(table, None) for x in objects for table in x.tables()]

    def with_numbers(self, numbers: Sequence[int]) -> tuple[Any, list[Any], Outputs | None]:
        remaining = iter(numbers)
        given = _with_integers(self._given, remaining)
        arrays = list(self._arrays)
        for i in self._free:
            arrays[i] = _with_sizes(arrays[i], remaining)
        outs = self._outs
        if outs:
            outs = outs._replace(arrays=[_with_sizes(x, remaining) for x in outs.arrays])
        return given, arrays, outs


def _is_array(value: Any) -> bool:
    return type(value) not in OPERANDS and (is_array_like(value) or is_on_gpu(value))


def _with_integers(value: Any, numbers: Iterator[int]) -> Any:
    if type(value) is int:
        return next(numbers)
    if type(value) is dict:
        return {name: _with_integers(item, numbers) for name, item in value.items()}
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_with_integers(item, numbers) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _with_sizes(array: Any, numbers: Iterator[int]) -> Any:
    shape, strides = (tuple[Any, ...](next(numbers) for _ in array.shape) for _ in range(2))
    if not any(type(x) is Varying for x in (*shape, *strides)):
        return array
    if type(array) is np.ndarray:
        return _Outline(shape, strides, array.dtype)
    return replace(array, shape=shape, strides=strides)


class _Recording(NamedTuple):
    """`source` is the call that was planned for the same sizes in the usual way."""

    replay: Replay
    source: Call


class Family:
    """The recordings of calls that differ only in their numbers, the latest first."""

    def __init__(self) -> None:
        self._recordings: list[_Recording] = []
        self._suited: dict[object, _Recording] = {}
        self.latest: list[int] = []
        self._step: list[int] = []
        self._varying: set[int] = set()
        self._run, self._credit = 0, _MOST_CREDIT

    def replayed(self, numbers: list[int], arrays: list[Any] | None) -> Call | None:
        """A recording tends to suit the sizes that are alike in their lowest bits.

        Without the `arrays`, only a call that never reads them on the host is given.
        """
        likeness = tuple([numbers[i] & 15 for i in self._varying])
        likely = self._suited.get(likeness)
        for recording in (likely, *self._recordings) if likely else self._recordings:
            try:
                call: Call | None = recording.replay.make(*numbers)
            except (ArithmeticError, TypeError, ValueError):  # a trace will say where
                continue
            if call and (arrays is not None or not call.reads_ends) and call.is_fresh(arrays or []):
                call.family = self
                call.program.is_verified = recording.source.program.is_verified
                if len(self._suited) >= 16 * MOST_RECORDINGS:
                    self._suited = {}
                self._suited[likeness] = recording
                self.latest, self._credit = numbers, min(self._credit + _HIT, _MOST_CREDIT)
                return call
        return None

    def learn(self, sizes: Sizes, source: Call, plan: Callable[..., Call]) -> None:
        """After a miss. `plan` makes a call from arguments, their arrays and `out`."""
        numbers, latest = sizes.numbers, self.latest or sizes.numbers
        pairs = list(enumerate(zip(numbers, latest, strict=True)))
        changed = {i for i, (new, old) in pairs if new != old}
        is_near = all(abs(old) <= 2 * abs(new) <= 4 * abs(old) for _, (new, old) in pairs)
        step, earlier = [new - old for _, (new, old) in pairs], self._step
        self._run = self._run + 1 + (step == earlier) if changed <= self._varying and is_near else 0
        self._step = step
        self._varying = (self._varying if self._recordings else set()) | changed
        self.latest, self._credit = numbers, min(self._credit + _MISS, _MOST_CREDIT)
        if self._credit < 1 or not changed or (self._run < _LEAST_RUN and not self._recordings):
            return
        self._credit -= 1
        try:
            replay = _recorded(sizes, self._varying, source, plan)
        except Exception:  # it has just been planned without error, so this only costs time
            self._credit = min(self._credit, 0) - 1
        else:
            self._credit -= _USELESS * any(replay.fixes(i, numbers[i]) for i in changed)
            self._recordings = [_Recording(replay, source), *self._recordings][:MOST_RECORDINGS]


def _recorded(sizes: Sizes, varying: set[int], source: Call, plan: Callable[..., Call]) -> Replay:
    with Tape() as tape:
        inputs = list(map(tape.input, sizes.numbers))
        first: dict[int, Any] = {}  # numbers that are equal now are taken to be one variable
        numbers = [
            first.setdefault(x.value, x) if i in varying else x.fixed()
            for i, x in enumerate(inputs)
        ]
        for given, taken in zip(inputs, numbers, strict=True):
            assert given == taken
        try:
            call = plan(*sizes.with_numbers(numbers))
        finally:
            _refuse_stored([*sizes.tables(), *getattr(source.proof, "tables", ())])
        call.proof, call.program.executable = (
            source.proof,
            call.program.backend.compile(call.program.plan),
        )
        _keep_apart(tape, call)
    replay = Replay(tape, call, _OPENED, _LATE)
    _check(replay.make(*sizes.numbers).program, source.program)
    return replay


def _refuse_stored(tables: list[tuple[holders.Table, Any]]) -> None:
    """Storing a size changed nothing if it was there already. Another size must be stored too."""
    stored = [
        (table, owner, name, x.value)
        for table, owner in tables
        for name, x in holders.entries(table).items()
        if type(x) is Varying
    ]
    for table, owner, name, value in stored:
        if type(table) is MappingProxyType:
            setattr(owner, name, value)
        else:
            table[name] = value
    if stored:
        raise NotImplementedError("the function stores a size")


def _keep_apart(tape: Tape, call: Call) -> None:
    """Nodes are found by hash, so a size that came to equal a fixed one could merge two of them."""
    lengths: list[Any] = [
        size for x in in_order([*call.graph.inputs, *call.graph.results]) for size in x.shape
    ]
    fixed = frozenset({0, 1, *(size for size in lengths if type(size) is not Varying)})
    for size in lengths:
        if type(size) is Varying and size.value in fixed:
            size.fixed()
        elif type(size) is Varying:
            tape.require("{} not in {}", size, fixed)


def _check(made: Program, planned: Program) -> None:
    """Code that asks for `type(size)` could have taken another path."""
    facts = ((x.memory, x.layouts, x.plan.rounds, x.plan.workspace) for x in (made, planned))
    if next(facts) != next(facts):
        raise NotImplementedError("the plan for varying sizes is not the usual one")
