"""Proves that a function reads only its arguments and constants, so that its trace may be reused.

A function with no proof is traced at every call. So a gap in these rules costs time, and no more.
"""

from __future__ import annotations

import collections
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import (
    CodeType,
    EllipsisType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph.bytecode import Kind, Use, uses_in
from gemmsmith.graph.traced import FUNCTIONS

_MOST_VALUES = 256
"""A proof gives up after this many values, and never walks a large container."""

MISSING = object()
IMMUTABLE: set[type] = {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range}
_TRUSTED: dict[int, Any] = {}
_CLASSES: dict[int, type] = {}

PROBES: list[Callable[[], Any]] = []
"""Functions that only report a mode. A `Witness` asks them again at each call."""


def trust(
    things: Iterable[Any] = (), immutable: Iterable[type] = (), classes: Iterable[type] = ()
) -> None:
    """Functions whose results depend only on their arguments, and types whose values are fixed.

    The `classes` may be tested for, but not called.
    """
    _CLASSES.update({id(kind): kind for kind in classes})
    _TRUSTED.update({id(thing): thing for thing in things})
    IMMUTABLE.update(immutable)


trust([abs, all, any, divmod, isinstance, issubclass, len, max, min, next, pow, round, sorted, sum])
trust([*IMMUTABLE, dict, enumerate, list, map, reversed, slice, tuple, zip, partial])
trust([collections.OrderedDict, NotImplementedError, TypeError, ValueError])
trust(value for name, value in vars(math).items() if not name.startswith("_"))
trust([np.array, np.asarray, np.dtype, np.finfo, np.iinfo, np.isscalar, np.issubdtype])
trust(classes=[np.ndarray])


def is_constant(value: Any) -> bool:
    """Whether a value needs no proof: it cannot change, and reads nothing that can."""
    kind = type(value)
    if kind in IMMUTABLE or id(value) in _TRUSTED or isinstance(value, np.dtype):
        return True
    if kind is np.ufunc:
        return str(value.__name__).isidentifier()  # those of `np.frompyfunc` call Python
    if kind is FunctionType:
        return is_ours(value.__globals__.get("__name__"))
    if kind is type(np.where):
        return value in FUNCTIONS
    if isinstance(value, type):
        return is_ours(value.__module__) or _is_number_type(value)
    return _is_number_type(kind)


def is_ours(module: Any) -> bool:
    return str(module).partition(".")[0] == "gemmsmith"


def _is_number_type(kind: type) -> bool:
    is_numpys = issubclass(kind, np.generic) and kind.__module__ in ("numpy", "ml_dtypes")
    return is_numpys and kind is not np.void


class _Record(NamedTuple):
    field: int


def is_plain_record(kind: Any) -> bool:
    """A named tuple with no methods or attributes of its own."""
    if not (type(kind) is type and kind.__base__ is tuple and hasattr(kind, "_fields")):
        return False
    model = vars(_Record) | dict.fromkeys(kind._fields, vars(_Record)["field"])
    return all(_origin(x) == _origin(model.get(name, MISSING)) for name, x in vars(kind).items())


def _origin(attribute: Any) -> object:
    """The same for the attributes of one name that `namedtuple` gives any two classes."""
    code = getattr(getattr(attribute, "__func__", attribute), "__code__", None)
    return type(attribute), code and (code.co_filename, code.co_name)


def _is_stored(owner: Any, name: str) -> bool:
    """Whether reading this attribute runs no Python code."""
    found = inspect.getattr_static(owner, name, MISSING)
    is_data = type(found) is MemberDescriptorType or not hasattr(type(found), "__get__")
    is_plain = type(type(owner).__getattribute__) is WrapperDescriptorType
    return found is not MISSING and is_data and is_plain


def _is_bare(function: Any) -> bool:
    """Whether the function has no public attributes."""
    return all(name.startswith("_") for name in vars(function))


class Proof:
    """The dictionary entries and attributes that a function reads, with the values they had."""

    asks_types = False
    """Whether the function may ask for a size's `type`, and so see through what stands for it."""

    def __init__(self) -> None:
        self.entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self.attributes: list[tuple[Any, str, Any]] = []
        self._sizes: list[tuple[Mapping[str, Any], int]] = []

    def hold(self) -> bool:
        for mapping, size in self._sizes:
            if len(mapping) != size:
                return False
        for mapping, name, value in self.entries:
            if mapping.get(name, MISSING) is not value:
                return False
        try:
            for owner, name, value in self.attributes:
                if getattr(owner, name) is not value:
                    return False
        except (AttributeError, ValueError):  # it was deleted
            return False
        return True

    def _entry(self, mapping: Mapping[str, Any], name: str) -> Any:
        self.entries.append((mapping, name, value := mapping.get(name, MISSING)))
        return value

    def _whole(self, mapping: Mapping[str, Any]) -> list[Any]:
        self._sizes.append((mapping, len(mapping)))
        return [self._entry(mapping, name) for name in mapping]

    def _attribute(self, owner: Any, name: str) -> Any:
        self.attributes.append((owner, name, value := getattr(owner, name)))
        return value

    def _reached_from(self, value: Any) -> Iterator[Any]:
        """All that using a value could read, or `MISSING` if its kind is unknown."""
        kind = type(value)
        if issubclass(kind, tuple) and len(value) <= _MOST_VALUES:
            yield from (kind, *value)
        elif kind is slice:
            yield from (value.start, value.stop, value.step)
        elif kind is partial and not vars(value):
            yield from (value.func, value.args, *self._whole(value.keywords))
        elif kind is FunctionType and _is_bare(value):
            yield from self._read_by(value)
        elif is_plain_record(value):
            self._whole(vars(value))
            yield self._attribute(value.__new__, "__defaults__")
            yield from self._whole(value._field_defaults)
        elif is_ours(kind.__module__) and hasattr(kind, "_subject") and _is_bare(value):
            yield value._subject  # a fused function stands for the user's
        else:
            yield MISSING

    def _read_by(self, function: Any) -> Iterator[Any]:
        code = self._attribute(function, "__code__")
        uses = list(_all_uses(code, frozenset(code.co_freevars)))
        if not all(x.is_read or (x.kind is Kind.ATTRIBUTE and x.name[0] != "_") for x in uses):
            yield MISSING
            return
        yield self._attribute(function, "__defaults__")
        if code.co_kwonlyargcount and (defaults := self._attribute(function, "__kwdefaults__")):
            yield from self._whole(defaults)
        yield from (self._value_of(use, function) for use in uses if use.is_read)

    def _value_of(self, use: Use, function: Any) -> Any:
        if use.kind is Kind.OUTER:
            cell = function.__closure__[function.__code__.co_freevars.index(use.name)]
            value = self._attribute(cell, "cell_contents")
        elif (value := self._entry(function.__globals__, use.name)) is MISSING:
            value = self._entry(function.__builtins__, use.name)
        if use.is_sought and isinstance(owner := self._followed(value, use.path[:-1]), ModuleType):
            is_there = self._entry(vars(owner), str(use.path[-1])) is not MISSING
            return None if is_there or "__getattr__" not in vars(owner) else MISSING
        value = self._followed(value, use.path[: len(use.path) - use.is_sought])
        return None if use.is_tested and id(value) in _CLASSES else value

    def _followed(self, value: Any, path: Iterable[str | tuple[Any]]) -> Any:
        """Follow a path while it only looks things up, which reads nothing else of the owners."""
        for step in path:
            if isinstance(step, tuple) and type(value) is dict:
                value = self._entry(value, step[0])
            elif isinstance(step, tuple) or is_constant(value):
                break
            elif isinstance(value, ModuleType):
                value = self._entry(vars(value), step)
            elif _is_stored(value, step):
                value = self._attribute(value, step)
            else:
                break
        return value


def proved(values: Iterable[Any]) -> Proof | None:
    """A proof for a function and its arguments other than arrays, or None if there is none."""
    proof, seen = Proof(), set[int]()
    pending = [value for value in values if not is_constant(value)]
    try:
        while pending and len(seen) < _MOST_VALUES:
            if (value := pending.pop()) is MISSING:
                return None
            if id(value) not in seen:
                seen.add(id(value))
                pending += [x for x in proof._reached_from(value) if not is_constant(x)]
    except (AttributeError, ValueError):  # a slot or a closure's variable has no value yet
        return None
    return None if pending else proof


def _all_uses(code: CodeType, outer: frozenset[str]) -> Iterator[Use]:
    """Those of the functions inside it too, each once."""
    yield from {use._replace(line=None) for use in uses_in(code, outer)}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _all_uses(inner, outer & frozenset(inner.co_freevars))
