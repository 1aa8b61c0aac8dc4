"""Describes modules, dataclasses and other objects. Their arrays are operands, the rest a key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, holders
from gemmsmith.graph.holders import CONTAINERS, Table
from gemmsmith.graph.purity import IMMUTABLE, MISSING, is_ours
from gemmsmith.graph.traced import Traced
from gemmsmith.graph.witness import NAMED
from gemmsmith.operands.arguments import OPERANDS, VALUES, Described, describe, may_be_kept
from gemmsmith.operands.arrays import is_array_kind, is_on_gpu
from gemmsmith.operands.foreign import adapter_for

_LONGEST, _MOST_VALUES = 4096, 20_000
"""A longer container is not entered, and nor is anything once so many values are described."""

_PLAIN = frozenset({type(None), bool, int, str, bytes})
_SIZED = CONTAINERS | {set, tuple}


class Objects(Described):
    """All that can be reached from some `roots`, nearest first.

    `held` has the arrays among it, and `operands` what a call is to be given for each. `holders`
    has each object that leads further, with its tables. Unless it `is_known`, the key leaves
    something out, and the function is traced at each call.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots, self.is_known, self.has_traced = roots, True, False
        self.held: list[Any] = []
        self.operands: list[Any] = []
        self.holders: list[tuple[Any, Sequence[Table]]] = []
        self._code: list[Any] = []
        self._pending: list[Iterable[Any]] = [roots]
        self._places: dict[int, int] = {}
        self._key = key = list[Any]()
        for values in self._pending:
            for value in values:
                kind: Any = type(value)
                if kind in _PLAIN:
                    key += kind, value
                elif kind in _SIZED and not value:
                    key.append(kind)
                elif (place := self._places.get(id(value))) is not None:
                    key.append(place)
                else:
                    key.append(kind)
                    _describer(kind)(self, value)
        self.key = tuple(key)

    def code(self) -> list[Any]:
        largest = max((x for x in self.key if type(x) is int), default=0)  # it may be an `id`
        return [*self._code, *self.kinds(), largest] if self.is_known else [MISSING]

    def kinds(self) -> set[type]:
        found = {type(holder) for holder, _ in self.holders}
        return {x for x in found if not (issubclass(x, MethodType | partial) or _is_fused(x))}

    def tables(self) -> list[Table]:
        """All that can be written, in an order that follows from the key."""
        own = [table for _, tables in self.holders for table in tables]
        inside = (x for table in own for x in holders.values(table))
        empty = [x for x in inside if type(x) in CONTAINERS and not x]
        return [table for table in own if type(table) is not tuple] + empty

    def _float(self, value: float) -> None:
        self._key.append(value.hex())

    def _constant(self, value: Any) -> None:
        if isinstance(value, (*VALUES, Enum)) or may_be_kept(value):
            self._key.append(value if isinstance(value, Enum) else describe(value, []))
            self._code.append(value)
        else:
            self.is_known = False

    def _function(self, value: Any) -> None:
        """One that is made inside another may hold the caller's objects, which no key must."""
        if "<locals>" in value.__qualname__ and not may_be_kept(value):
            self.is_known = False
        else:
            self._key.append(value)
            self._code.append(value)

    def _traced(self, value: Any) -> None:
        self.has_traced = True

    def _unknown(self, value: Any) -> None:
        self.is_known = False

    def _array(self, value: Any) -> None:
        try:
            dtypes.supported(value.dtype, "")
        except (TypeError, AttributeError):
            self.is_known = False
        else:
            self._hold(value, value)

    def _operand(self, value: Any) -> None:
        self.has_traced |= is_traced(value)
        self._hold(value, value)

    def _foreign(self, value: Any) -> None:
        if (found := adapter_for(type(value)).held(value)) is None:  # type: ignore[arg-type, union-attr]
            self.is_known = False
            return
        operand, attributes = found
        self.has_traced |= operand is not value and is_traced(operand)
        self._hold(value, operand)
        if attributes:
            self._key.append(tuple(attributes))
            self._pending.append(attributes.values())

    def _hold(self, value: Any, operand: Any) -> None:
        self._places[id(value)] = len(self._places)
        self.held.append(value)
        self.operands.append(operand)

    def _object(self, value: Any) -> None:
        if id(value) in NAMED:
            self._key.append(("named", id(value)))
        self._enter(value, (value,) if type(value) is dict else holders.tables_of(value) or ())

    def _frozen(self, value: Any) -> None:
        if type(value) is MethodType:
            self._key.append(value.__func__)
            self._code.append(value.__func__)
        elif isinstance(value, tuple | set | frozenset) and getattr(value, "__dict__", None):
            self._key.append(None)
            self.is_known = False
        self._enter(value, [parts_of(value)])

    def _enter(self, holder: Any, tables: Sequence[Table]) -> None:
        key = self._key
        self._places[id(holder)] = len(self._places)
        self.holders.append((holder, tables))
        for table in tables:
            if len(table) > _LONGEST or len(key) > 2 * _MOST_VALUES:
                self.is_known = False
            elif type(table) is not dict and isinstance(table, list | tuple):
                key.append(len(table))
                self._pending.append(table)
            elif table is not holder or _PLAIN.issuperset(map(type, table)):
                key.append(tuple(table))
                self._pending.append(table.values())
            else:
                key.append(len(table))
                self._pending += table, table.values()


@lru_cache(maxsize=1024)
def _describer(kind: type) -> Callable[[Objects, Any], None]:
    if kind is Traced or vars(kind).get("_is_traced") is True:
        return Objects._traced
    if kind in OPERANDS:
        return Objects._operand
    if adapter_for(kind):
        return Objects._foreign
    if is_array_kind(kind):
        is_on_gpu = hasattr(kind, "__cuda_array_interface__")
        is_plain = kind in (np.ndarray, np.memmap) or not issubclass(kind, np.ndarray)
        is_array = is_plain and (is_on_gpu or hasattr(kind, "__dlpack__"))
        return Objects._array if is_array else Objects._unknown
    if kind in (float, FunctionType):
        return Objects._float if kind is float else Objects._function
    if issubclass(kind, tuple | set | frozenset | MethodType | partial) or _is_fused(kind):
        return Objects._frozen
    if issubclass(kind, Described):
        return Objects._unknown
    is_open = holders.has_tables(kind) and not issubclass(kind, Enum) and kind not in IMMUTABLE
    return Objects._object if is_open else Objects._constant


def _is_fused(kind: type) -> bool:
    return hasattr(kind, "_subject") and is_ours(kind.__module__)


def is_object(value: Any) -> bool:
    """Whether `describe` would leave this argument, which is no container, to `Objects`."""
    how = _describer(type(value))  # type: ignore[arg-type]
    if how is Objects._object:
        return not is_on_gpu(value)
    may_be = how in (Objects._frozen, Objects._function, Objects._constant)
    return may_be and not (isinstance(value, VALUES) or may_be_kept(value))


def is_traced(value: Any) -> bool:
    kind: Any = type(value)
    if kind in OPERANDS:
        return is_traced(getattr(value, "_real", None)) or getattr(value, "_is_traced", False)
    if issubclass(kind, tuple):
        return any(map(is_traced, value))
    return _describer(kind) is Objects._traced


def parts_of(value: Any) -> tuple[Any, ...]:
    """Of a holder that has no tables."""
    if isinstance(value, MethodType):
        return (value.__self__,)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return (value._function,) if _is_fused(type(value)) else tuple(value)


def with_parts(value: Any, parts: list[Any]) -> Any:
    """Inside a trace, a fused function does just what its own function does."""
    kind = type(value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, *parts)
    if isinstance(value, partial):
        return partial(parts[0], *parts[1], **parts[2])
    return parts[0] if _is_fused(kind) else getattr(kind, "_make", kind)(parts)
