"""Turns a call that has objects into a call of `on_arrays`, which has only arrays and values.

The function is traced on the objects themselves if they hold only tensors, which PyTorch lets one
thread substitute. An object that holds other arrays is copied, and its changes are copied back.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.dispatch import writes
from gemmsmith.dispatch.functions import run_checked
from gemmsmith.graph import holders, purity, tracing, trees
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.holders import Table
from gemmsmith.graph.traced import as_node
from gemmsmith.operands.foreign import adapter_of, map_tree
from gemmsmith.operands.objects import Objects, is_object, is_traced, parts_of, with_parts

_Place = tuple[int, Any]
"""The number of a table, and a name in it."""


class _Effects(NamedTuple):
    """A function's result, the arrays that it stored in its objects, and those that it wrote to."""

    result: Any
    stored: dict[_Place, Any]
    written: dict[int, Any]
    has_objects: bool


class _Holder(int):
    """In a result, stands for this one of the call's objects."""


purity.trust(immutable=[_Holder])


class ObjectCall(Objects):
    """`arguments` are those for `on_arrays`: the call's own, this, and the arrays that it holds."""

    has_out = False
    _earlier: Sequence[tuple[Table, dict[Any, Any]]] = ()  # once a trace has changed an array

    def __init__(self, name: str, function: Any, args: Any, kwargs: Any) -> None:
        direct: list[Any] = []

        def taken_out(value: Any) -> Any:
            if is_object(value):
                return value
            direct.append(value)
            return ...

        super().__init__([function, *map_tree((args, kwargs), taken_out)])
        self.name, self._direct = name, direct
        self._written: list[Table] = []  # after a trace, its tables and any new ones

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self._direct, self, *self.operands

    @property
    def is_inside_trace(self) -> bool:
        return self.has_traced or any(map(is_traced, self._direct))

    def finish(self, outcome: Any, copy: Callable[..., Any]) -> Any:
        """Store and write what the function did. `copy` takes an array and `out=`."""
        if type(outcome) is not _Effects:
            return outcome
        result, stored, written, has_objects = outcome
        if written:
            writes.check(list(written), [*self.operands, *self._direct])
        for position, value in written.items():
            with writes.reaching(value, target := self.operands[position]):
                copy(value, out=target)
        tables = self._written or (self.tables() if stored else [])
        for (number, name), value in stored.items():
            tables[number][name] = value
        return trees.mapped(result, self._object_for) if has_objects else result

    def _object_for(self, value: Any) -> Any:
        return self.holders[value][0] if type(value) is _Holder else value

    def abandon(self) -> None:
        """No arrays will be stored, so undo the changes that went with them."""
        for table, contents in self._earlier:
            if not holders.is_unchanged(table, contents):
                holders.refill(table, contents, lambda value: value)

    def trace(self, function: Any, direct: Sequence[Any], traced: Sequence[Any]) -> Any:
        """`function` is called, unless that is one of the objects."""
        pairs = list(zip(self.held, traced, strict=True))
        tensors = [pair for pair in pairs if adapter_of(pair[0])]
        adapter = adapter_of(tensors[0][0]) if tensors else None
        self._written = self.tables()
        before = [(table, holders.entries(table)) for table in self._written]
        variants = adapter.variants([x for x, _ in self.holders]) if adapter else []
        copies = _Copies(self, [*variants, *(pair for pair in pairs if not adapter_of(pair[0]))])
        variables = writes.opened(self.held, traced)
        tracing.note_held(as_node(new) for old, new in pairs if type(old) is np.ndarray)
        subject, *given = map(copies.of, self.roots)
        remaining = iter(direct)
        args, kwargs = map_tree(given, lambda x: next(remaining) if x is ... else x)
        function = function if subject is None else subject
        try:
            with adapter.standing_in(tensors) if adapter else nullcontext(None) as substituted:
                result = run_checked(function, self.name, args, kwargs)
        finally:
            copies.copy_back()
            stored = self._take_stored(before, pairs)
            written = {at: traced[at] for at, x in variables.items() if x.is_written}
            if stored or written:
                self._earlier = self._earlier or before
        for variable in variables.values():
            variable.check_loans()
        after = Objects(self.roots)
        if after.key != self.key or not all(holders.is_unchanged(*x) for x in before):
            tracing.never_repeat()
        if (stored or written) and self.has_out:
            raise refusal(
                "a function that stores an array in an object, with `out=`", "Leave it out."
            )
        marked = self._with_holders(result, copies)
        if stored or written or marked is not result:
            result = _Effects(marked, stored, written, marked is not result)
        return substituted(result) if substituted else result

    def _with_holders(self, result: Any, copies: _Copies) -> Any:
        """A function may return an object that it was given, as a model does its cache."""
        places = {id(copies.of(x)): place for place, (x, _) in enumerate(self.holders)}
        found: list[int] = []

        def mark(value: Any) -> Any:
            if id(value) not in places:
                return value
            found.append(places[id(value)])
            return _Holder(found[-1])

        marked = trees.mapped(result, mark)
        return marked if found else result

    def _take_stored(
        self, before: list[tuple[Table, dict[Any, Any]]], pairs: list[tuple[Any, Any]]
    ) -> dict[_Place, Any]:
        """Take the traced arrays out of the objects, and put back what was there."""
        originals = {id(new): array for array, new in pairs}
        known = {holders.identity(table): i for i, (table, _) in enumerate(before)}
        stored = {}
        for table in Objects(self.roots).tables():
            own = holders.entries(table).items()
            if not (found := {name: value for name, value in own if is_traced(value)}):
                continue
            if (number := known.get(holders.identity(table))) is None:
                number = len(self._written)
                self._written.append(table)
                tracing.never_repeat()
            earlier = before[number][1] if number < len(before) else {}
            for name, value in found.items():
                if id(value) in originals:  # as after `self.total += x`
                    table[name] = originals[id(value)]
                    continue
                stored[number, name] = value
                if name in earlier or isinstance(table, list):
                    table[name] = earlier.get(name)
                else:
                    del table[name]
        return stored


class _Copies:
    """Of the objects that lead to some arrays, with others in their place."""

    def __init__(self, objects: Objects, pairs: list[tuple[Any, Any]]) -> None:
        self._made = {id(array): new for array, new in pairs}
        self._originals = {id(new): array for array, new in pairs}
        self._needed = _leading_to(self._made, objects)
        self._tables: list[tuple[Table, Table, dict[Any, Any]]] = []
        mutable = [
            (holder, tables)
            for holder, tables in objects.holders
            if id(holder) in self._needed and holders.has_tables(type(holder))
        ]
        blanks = [self._keep(holder, holders.blank(type(holder))) for holder, _ in mutable]
        for (_, tables), blank in zip(mutable, blanks, strict=True):
            for table, own in zip(tables, holders.tables_of(blank) or (), strict=True):
                holders.refill(own, holders.entries(table), self.of)
                self._tables.append((table, own, holders.entries(own)))

    def of(self, value: Any) -> Any:
        if id(value) in self._needed and id(value) not in self._made:
            self._keep(value, with_parts(value, list(map(self.of, parts_of(value)))))
        return self._made.get(id(value), value)

    def copy_back(self) -> None:
        for table, own, before in self._tables:
            if not holders.is_unchanged(own, before):
                holders.refill(table, holders.entries(own), lambda x: self._originals.get(id(x), x))

    def _keep(self, value: Any, copy: Any) -> Any:
        self._made[id(value)], self._originals[id(copy)] = copy, value
        return copy


def _leading_to(targets: dict[int, Any], objects: Objects) -> set[int]:
    """The `id` of each holder that leads to one of these, unless a copy would run its `__del__`."""
    parents = defaultdict(list)
    for holder, tables in objects.holders if targets else ():
        for table in tables if not hasattr(type(holder), "__del__") else ():
            for child in holders.values(table):
                parents[id(child)].append(id(holder))
    found, pending = set[int](), list(targets)
    while pending:
        new = set(parents[pending.pop()]) - found - targets.keys()
        found |= new
        pending += new
    return found


def share_objects(calls: Sequence[ObjectCall], outcomes: Sequence[Any]) -> bool:
    """Whether one of these calls changes an array that another may have been given."""
    users = Counter(id(x) for call in calls for x in (*call.held, *call.tables()))
    pairs = zip(calls, outcomes, strict=True)
    changing = (call for call, x in pairs if type(x) is _Effects and (x.stored or x.written))
    return any(users[id(x)] > 1 for call in changing for x in (*call.held, *call.tables()))


def on_arrays(function: Callable[..., Any] | None, /, *arguments: Any) -> Any:
    at = next(i for i, x in enumerate(arguments) if type(x) is ObjectCall)
    return arguments[at].trace(function, arguments[:at], arguments[at + 1 :])
