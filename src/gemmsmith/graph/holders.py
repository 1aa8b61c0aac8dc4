"""Where Python objects keep their state, for those whose state can all be seen."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

Table = Any
"""A list or a mapping, through which an object's state is read and written."""

CONTAINERS = frozenset({dict, OrderedDict, list})

_OPEN = {*CONTAINERS, defaultdict, object, SimpleNamespace}
_IS_IMMUTABLE, _IS_ON_HEAP = 1 << 8, 1 << 9  # of a type's flags


class _Anatomy(NamedTuple):
    has_items: bool
    has_dictionary: bool
    slots: dict[str, Any]


class _Slots(MutableMapping[str, Any]):
    def __init__(self, owner: Any, slots: dict[str, Any]) -> None:
        self.owner, self._slots = owner, slots

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self.owner)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self.owner, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self.owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def is_written_in_python(kind: type) -> bool:
    is_native = type(vars(kind).get("__new__")) is BuiltinFunctionType
    return kind.__flags__ & (_IS_IMMUTABLE | _IS_ON_HEAP) == _IS_ON_HEAP and not is_native


@lru_cache(maxsize=1024)
def _anatomy(kind: type) -> _Anatomy | None:
    if not all(base in _OPEN or is_written_in_python(base) for base in kind.__mro__):
        return None
    members = (x for base in kind.__mro__ for x in vars(base).items() if x[0] != "__dict__")
    slots = {name: x for name, x in members if type(x) is MemberDescriptorType}
    has_dictionary = bool(kind.__dictoffset__) and kind not in CONTAINERS
    return _Anatomy(issubclass(kind, dict | list), has_dictionary, slots)


def has_tables(kind: type) -> bool:
    """A bare `object` has none, and is told from its like only by its identity."""
    return kind is not object and _anatomy(kind) is not None


def tables_of(value: Any) -> list[Table] | None:
    """Its items, its attributes and its slots. None if native code may keep more."""
    if (anatomy := _anatomy(type(value))) is None:  # type: ignore[arg-type]
        return None
    has_items, has_dictionary, slots = anatomy
    tables = [value] if has_items else []
    if has_dictionary:
        tables.append(object.__getattribute__(value, "__dict__"))
    if slots:
        tables.append(_Slots(value, slots))
    return tables


def blank(kind: type) -> Any:
    """An instance with empty tables. None of the class's own code runs."""
    native: Any = next(base for base in kind.__mro__ if base in _OPEN)
    return native.__new__(kind)


def identity(table: Table) -> object:
    return ("slots", id(table.owner)) if type(table) is _Slots else id(table)


def entries(table: Table) -> dict[Any, Any]:
    return dict(enumerate(table) if isinstance(table, list) else table.items())


def values(table: Table) -> Iterable[Any]:
    return table if isinstance(table, list | tuple) else table.values()


def refill(table: Table, contents: dict[Any, Any], change: Callable[[Any], Any]) -> None:
    """Make it hold these `entries`, with `change` applied to each value."""
    if isinstance(table, list):
        table[:] = map(change, contents.values())
        return
    for name in [name for name in table if name not in contents]:
        del table[name]
    for name, value in contents.items():
        table[name] = change(value)


def is_unchanged(table: Table, before: dict[Any, Any]) -> bool:
    now = entries(table)
    return list(now) == list(before) and all(now[name] is before[name] for name in now)
