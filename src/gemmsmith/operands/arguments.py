"""Sorts a call's arguments into arrays, which are traced, and values, which stay concrete."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph.purity import is_constant
from gemmsmith.graph.traced import Traced
from gemmsmith.operands.arrays import as_array, as_resident, is_array_like, is_on_gpu
from gemmsmith.operands.filters import Filter, TracedFilter
from gemmsmith.operands.foreign import refuse_foreign
from gemmsmith.operands.packed import Packed
from gemmsmith.operands.panels import Panels
from gemmsmith.operands.planar import Planar
from gemmsmith.operands.quantized import Quantized

_BY_EQUALITY = (type(None), bool, int, str, bytes, range, type, np.dtype)
_BY_SPELLING = (float, complex, np.generic, slice)  # 0.0 equals -0.0, and NaN equals nothing
VALUES = (*_BY_EQUALITY, *_BY_SPELLING)
_DICTIONARIES = (dict, OrderedDict)
OPERANDS = (Packed, Panels, Filter, Quantized, Planar)


class InsideTrace(Exception):
    """An argument is traced, so the call is part of a larger fused function."""


class HasObjects(Exception):
    """An argument has state of its own, so the call must be described by `objects.Objects`."""


class Described:
    """An argument that stands for objects, whose arrays follow it. It brings its own `key`."""

    key: tuple[Any, ...]

    def code(self) -> list[Any]:
        """The classes, the functions and any other values of theirs that need a proof."""
        raise NotImplementedError

    def kinds(self) -> set[type]:
        raise NotImplementedError


class Travelling(NamedTuple):
    """An array on the host that is copied to wherever the call runs, as a `Packed` is."""

    array: Any


def describe(value: Any, arrays: list[Any]) -> object:
    """A key for all that a trace and its plan depend on. The arrays found are added to `arrays`."""
    kind = type(value)
    if kind is np.ndarray and value.dtype.isnative:
        arrays.append(value)
        return value.shape, value.strides, value.dtype
    if kind is Traced:
        raise InsideTrace
    if kind is Packed:
        if value._description is None:
            own: list[Any] = []
            value._description = describe(value._content, own), own
        key, own = value._description
        arrays += own
        return key
    if isinstance(value, Described):
        return Described, value.key
    if kind is Panels:
        arrays.append(value)
        return kind, value.shape, value.dtype
    if kind is Filter:
        return kind, value.groups, describe((value.values, value.laid_out), arrays)
    if kind is Quantized:
        return value._form, *[describe(part, arrays) for part in value._parts]
    if kind is Planar:
        return kind, value._is_conjugated, describe((value._real, value._imag), arrays)
    if _is_sequence(value):
        return kind, *[describe(item, arrays) for item in value]
    if kind in _DICTIONARIES:
        return kind, *[(key, describe(item, arrays)) for key, item in value.items()]
    if isinstance(value, _BY_EQUALITY):
        return kind, value
    if isinstance(value, _BY_SPELLING):
        return kind, value.tobytes() if isinstance(value, np.generic) else repr(value)
    refuse_foreign(value)
    if isinstance(value, np.matrix):
        raise TypeError("np.matrix gives `*` another meaning; convert it with np.asarray")
    if is_on_gpu(value):
        arrays.append(array := as_resident(value, f"array argument {len(arrays) + 1}"))
        return array.description
    if is_array_like(value):
        return describe(as_array(value, f"array argument {len(arrays) + 1}"), arrays)
    if not may_be_kept(value):
        raise HasObjects
    return kind, value


def may_be_kept(value: Any) -> bool:
    """Whether a key can hold it without keeping the caller's objects alive."""
    function = value._subject if hasattr(type(value), "_subject") else value
    if is_constant(function):
        return True
    return type(function) is FunctionType and not (
        function.__closure__ or function.__defaults__ or function.__kwdefaults__
    )


def substitute(value: Any, arrays: Iterator[Any]) -> Any:
    """`value` with each array that `describe` finds replaced by the next of `arrays`."""
    kind = type(value)
    if kind is Packed:
        return substitute(value._content, arrays)
    if kind is Filter:
        values, laid_out = substitute((value.values, value.laid_out), arrays)
        return TracedFilter(values, laid_out, value.groups)
    if kind is Quantized:
        return value._with(substitute(value._parts, arrays))
    if kind is Planar:
        return value._with(next(arrays), next(arrays))
    if _is_sequence(value):
        return getattr(kind, "_make", kind)([substitute(item, arrays) for item in value])
    if kind in _DICTIONARIES:
        return kind({key: substitute(item, arrays) for key, item in value.items()})
    return next(arrays) if is_array_like(value) or is_on_gpu(value) else value


def count_passed(given: tuple[Any, Any], arrays: list[Any]) -> int:
    """How many of a call's arrays are arguments themselves. The rest are held by its objects."""
    for position, value in enumerate(given[0]):
        if isinstance(value, Described):
            describe(given[0][:position], passed := list[Any]())
            return len(passed)
    return len(arrays)


def travellers(value: Any) -> list[Any]:
    """The arrays of the operands that live on the host, but go with those of any device."""
    found: list[Any] = []
    if type(value) in (*OPERANDS, Travelling):
        describe(value, found)
    elif _is_sequence(value) or type(value) in _DICTIONARIES:
        items = value.values() if isinstance(value, dict) else value
        found += [array for item in items for array in travellers(item)]
    return found


def _is_sequence(value: Any) -> bool:
    return type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make"))


def values_in(value: Any) -> Iterator[Any]:
    """All that is not an array, with the types of the containers and the keys of dictionaries."""
    kind = type(value)
    if _is_sequence(value) or kind in _DICTIONARIES:
        yield kind
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from values_in(item)
    elif isinstance(value, Described):
        yield from value.code()
    elif not (kind in OPERANDS or is_array_like(value) or is_on_gpu(value)):
        yield value


def contents(value: Any) -> list[Any]:
    """Every object inside its lists and dictionaries, in order."""
    if type(value) in _DICTIONARIES:
        value = [*value, *value.values()]
    return [x for item in value for x in (item, *contents(item))] if _is_sequence(value) else []
