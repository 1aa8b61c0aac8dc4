"""Proves what `purity` cannot, such as a module's `forward`, by watching its trace.

Just before a line runs, all that it could reach is noted: each table with its contents. The proof
stands if all of that is understood, and is unchanged after the trace. The same state then takes the
same path and has no effect, so a line that did not run, such as a warning's, needs no proof.
"""

from __future__ import annotations

import gc
import itertools
import operator
import sys
import weakref
from abc import ABCMeta, get_cache_token
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, EnumType
from functools import partial
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
)
from typing import Any

from gemmsmith.graph import holders, purity
from gemmsmith.graph.bytecode import Kind, uses_in
from gemmsmith.graph.language import (
    INERT,
    LABELS,
    OF_FIELDS,
    OF_SIZES,
    PYTHONS_OWN,
    UNDERSTOOD,
    WAYS_OUT,
    WRAPPERS,
    Memoised,
    is_inherited,
    is_method,
)
from gemmsmith.graph.purity import MISSING, Proof, is_constant, is_ours, is_plain_record
from gemmsmith.graph.registries import Strangers

_LONGEST, _MOST_VALUES = 512, 8192

_LEAST_ADDRESS = 1 << 32
"""Beside `id`, so large an integer may be one from an earlier call, and tell objects apart."""

NAMED: set[int] = set()
"""The `id` of each object whose description also says which object it is."""


class Unproved(BaseException):
    """Stops a rehearsal before a line that might have an effect."""


class Witness(Proof):
    """The `obstacle` says why there is no proof, if there is none.

    Objects among the arguments are described by their state alone. If the function reaches one of
    their `kinds` in another way, it may compare the two, so that one must be `NAMED`.

    A rehearsal has no effects: it raises `Unproved` at an obstacle, and undoes its writes. Modes
    are left to its caller.
    """

    def __init__(
        self, roots: Iterable[Any], kinds: Iterable[type] = (), *, is_rehearsal: bool = False
    ) -> None:
        super().__init__()
        self.obstacle = ""
        self.tables: list[tuple[Any, Any]] = []  # each with its owner
        self._views: list[Any] = []
        self._lengths: list[int] = []
        self._contents: list[Any] = []
        self._kinds = {x for x in kinds if holders.is_written_in_python(x)}
        self._modes = {id(probe): (probe, probe()) for probe in purity.PROBES}
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        self._seen: dict[int, Any] = {}
        self._users: dict[CodeType, list[tuple[Any, frozenset[str]]]] = defaultdict(list)
        self._lines: dict[CodeType, set[int | None]] = defaultdict(set)
        self._earlier: list[dict[Any, Any]] | None = [] if is_rehearsal else None
        self._roots, self._has_address = list(roots), False
        self._mentioned: set[str] = set()
        self._methods: dict[str, list[Any]] = defaultdict(list)  # by names not yet mentioned

    def hold(self) -> bool:
        try:
            return (
                list(map(len, self._views)) == self._lengths
                and all(map(operator.is_, itertools.chain(*self._views), self._contents))
                and all(probe() is value for probe, value in self._probes)
                and super().hold()
            )
        except RuntimeError:  # another thread is changing a table
            return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if sys.gettrace() is not None:
            self.obstacle = "a debugger is watching"
        registered = get_cache_token()
        self._reach(self._roots)
        self._stop_rehearsal()
        if is_watching := not self.obstacle:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            if is_watching and sys.gettrace() != self._on_call:
                self.obstacle = self.obstacle or "a debugger is watching"
            elif is_watching:
                sys.settrace(None)
            if self._has_address and id(id) in self._seen:
                self.obstacle = self.obstacle or "it may keep the `id` of an object"
            if abstract := [x for x in self._seen.values() if issubclass(type(x), ABCMeta)]:
                self._probes.append((Strangers(abstract).remain, True))
                if registered != get_cache_token():
                    self.obstacle = self.obstacle or "it registers a class"
            if not (self.obstacle or self.hold()):
                self.obstacle = "it changes what it reads"
            for (table, _), before in zip(self.tables, self._earlier or (), strict=False):
                if type(table) is not MappingProxyType and not holders.is_unchanged(table, before):
                    holders.refill(table, before, lambda value: value)
            self._seen, self._users, self._methods, self._roots = {}, {}, {}, []

    def _stop_rehearsal(self) -> None:
        if self.obstacle and self._earlier is not None:
            raise Unproved(self.obstacle)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self.obstacle or frame.f_code not in self._users:
            return None
        self._before(frame.f_code, None)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and not self.obstacle:
            self._before(frame.f_code, frame.f_lineno)
        return self._on_line

    def _before(self, code: CodeType, line: int | None) -> None:
        """With no line, before the code starts."""
        if line not in self._lines[code]:
            self._lines[code].add(line)
            self._reach(x for user in self._users[code] for x in self._read_in(code, line, *user))
            self._stop_rehearsal()

    def _reach(self, values: Iterable[Any]) -> None:
        try:
            pending = list(values)
            while pending and not self.obstacle:
                if id(value := pending.pop()) not in self._seen:
                    pending += self._reached_from(value)
        except (AttributeError, ValueError) as error:  # a variable has no value yet
            self.obstacle = str(error)

    def _reached_from(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        self._has_address |= kind is int and value >= _LEAST_ADDRESS
        if is_constant(value) and not (issubclass(kind, type) and is_ours(value.__module__)):
            return
        self._seen[id(value)] = value
        if id(value) in UNDERSTOOD or kind in INERT:
            return
        self._note_labels([value], LABELS & self._mentioned)
        if id(value) in self._modes:
            self._probes += [self._modes[id(value)]] if self._earlier is None else []
        elif value is MISSING:
            self.obstacle = "it reaches a value that is unknown"
        elif len(self._seen) + len(self._contents) > _MOST_VALUES:
            self.obstacle = "it reaches too much"
        elif kind is ContextVar:
            self._probes.append((partial(_current, value), now := _current(value)))
            yield now
        elif kind is Memoised:
            yield from self._remembered_by(value)
        elif issubclass(kind, Enum):
            yield from (kind, *self._attributes(value, vars(value)).values())
        elif issubclass(kind, EnumType):
            yield from self._in_enum(value)
        elif kind is FunctionType:
            yield from self._attributes(value, self._attribute(value, "__dict__")).values()
            yield from self._may_run(value)
        elif is_plain_record(value):
            yield from super()._reached_from(value)
        elif wrapper := next((x for x in kind.__mro__ if x in WRAPPERS), None):
            yield from (getattr(value, name) for name in WRAPPERS[wrapper])
            yield from () if kind is wrapper else (kind,)
            if wrapper is not MethodType:
                yield from self._attributes(value, getattr(value, "__dict__", {})).values()
        elif issubclass(kind, type) and holders.is_written_in_python(value):
            yield from self._in_class(value)
        elif issubclass(kind, tuple | frozenset | set) and len(value) <= _LONGEST:
            self._note([value] * issubclass(kind, set))
            yield from (kind, *value)
            yield from self._table(value, vars(value)) if kind.__dictoffset__ else ()
        elif is_ours(kind.__module__) or kind is slice:
            yield from super()._reached_from(value)
            self._table(value, getattr(value, "__dict__", {}))
        elif kind in self._kinds and id(value) not in NAMED:
            self.obstacle = f"it may tell one {kind.__name__} from another"
            if kind.__weakrefoffset__:
                weakref.finalize(value, NAMED.discard, id(value)).atexit = False
                NAMED.add(id(value))
        elif (tables := holders.tables_of(value)) is not None:
            if kind not in holders.CONTAINERS:
                yield self._attribute(value, "__class__")
                if kind.__dictoffset__:
                    self._probes.append((partial(_dictionary_of, value), _dictionary_of(value)))
            for table in tables:
                yield from self._table(value, table)
        else:
            name = getattr(value, "__name__", None) if callable(value) else None
            self.obstacle = f"it reaches {name or 'a ' + kind.__name__}"

    def _mention(self, name: str) -> list[Any]:
        """Code uses this name, so it may read that label, or the attributes of such a method."""
        if name in LABELS and name not in self._mentioned:
            self._note_labels(self._seen.values(), [name])
        self._mentioned.add(name)
        return self._methods.pop(name, [])

    def _note_labels(self, values: Iterable[Any], names: Iterable[str]) -> None:
        for name, value in itertools.product(names, values):
            is_class = issubclass(type(value), type) and holders.is_written_in_python(value)
            if is_class or type(value) is FunctionType:
                self._attribute(value, name)

    def _remembered_by(self, function: Any) -> Iterator[Any]:
        """While an `lru_cache` holds the same objects, its function has not run again."""
        held = gc.get_referents(function)
        self._probes.append((partial(_still_holds, function, held), True))
        for value in held:
            if type(value) is dict:  # a bounded one holds its results itself, and links in this
                is_results = value is not vars(function) and function.cache_info().maxsize is None
                yield value if is_results else None
            elif value is not function.__wrapped__ and not isinstance(value, type):
                yield value

    def _in_class(self, kind: type) -> Iterator[Any]:
        yield self._attribute(kind, "__class__")
        yield from (x for x in self._attribute(kind, "__bases__") if x is not tuple)
        if not is_ours(kind.__module__):
            for name, value in self._attributes(kind, vars(kind)).items():
                if type(value) is not FunctionType or is_constant(value) or name in self._mentioned:
                    yield value
                else:  # most never run
                    self._methods[name].append(value)
                    yield from self._may_run(value)

    def _in_enum(self, kind: Any) -> Iterator[Any]:
        """Its own bookkeeping has names such as `_member_map_`."""
        for base in (x for x in kind.__mro__ if x.__module__ not in ("enum", "builtins")):
            self._table(base, vars(base))
            for name, value in vars(base).items():
                is_own = name[0] == name[-1] == "_" or name in kind.__members__
                yield value if is_method(value) or not is_own else None
        yield from kind.__members__.values()

    def _attributes(self, owner: Any, table: Any) -> dict[str, Any]:
        """Note those of a class or a callable, and give those that it could use."""
        self._table(owner, table)
        self._note([table[x].keys() for x in OF_FIELDS if type(table.get(x)) is dict])
        own = (x for x in table.items() if x[0] not in PYTHONS_OWN)
        return {name: x for name, x in own if not (name[:2] == "__" and is_inherited(x))}

    def _table(self, owner: Any, table: Any) -> list[Any]:
        """Note it, and give what it holds."""
        if len(table) > _LONGEST:
            self.obstacle = "it reaches too much"
            return []
        self.tables.append((table, owner))
        if self._earlier is not None:
            self._earlier.append(holders.entries(table))
        return self._note([table] if isinstance(table, list) else [table.keys(), table.values()])

    def _note(self, views: list[Any]) -> list[Any]:
        self._views += views
        self._lengths += map(len, views)
        self._contents += (contents := list(itertools.chain(*views)))
        return contents

    def _may_run(self, function: Any) -> Iterator[Any]:
        return self._use(function.__code__, function, frozenset(function.__code__.co_freevars))

    def _use(self, code: CodeType, function: Any, outer: frozenset[str]) -> Iterator[Any]:
        """The code may run as part of this function. Another closure may have run it already."""
        if (function, outer) not in self._users[code]:
            self._users[code].append((function, outer))
            for line in self._lines[code]:
                yield from self._read_in(code, line, function, outer)

    def _read_in(
        self, code: CodeType, line: int | None, function: Any, outer: frozenset[str]
    ) -> Iterator[Any]:
        if line is None and code is function.__code__:
            self._attribute(function, "__code__")
            yield from (function, self._attribute(function, "__defaults__"))
            yield self._attribute(function, "__kwdefaults__") if code.co_kwonlyargcount else None
        for inner in code.co_consts if line is None else ():
            if isinstance(inner, CodeType):
                yield from self._use(inner, function, outer & frozenset(inner.co_freevars))
            elif type(inner) is str and inner in WAYS_OUT:
                self.obstacle = f"{code.co_qualname} may use {inner}"
            elif type(inner) is str:
                yield from self._mention(inner)
        for use in uses_in(code, outer):
            if use.line != line:
                continue
            yield from self._mention(use.name)
            if use.kind is Kind.UNKNOWN or use.name in WAYS_OUT:
                self.obstacle = f"{code.co_qualname} imports, assigns to or uses {use.name}"
            elif use.kind is Kind.MODULE:
                yield self._followed(self._entry(sys.modules, use.name), use.path)
            elif use.is_read:
                yield (value := self._value_of(use, function))
                self.asks_types |= value is type and not OF_SIZES.isdisjoint(code.co_names)


def _still_holds(function: Any, held: list[Any]) -> bool:
    return {*map(id, gc.get_referents(function))} == {*map(id, held)}


def _dictionary_of(value: Any) -> Any:
    return object.__getattribute__(value, "__dict__")


def _current(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return LookupError
