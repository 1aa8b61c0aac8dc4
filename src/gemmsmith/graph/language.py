"""What a `Witness` takes for granted about Python's own functions, classes and attributes."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, ABCMeta
from functools import cached_property, lru_cache, partial
from types import (
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, TypeVar

UNDERSTOOD = {
    id(thing): thing
    for thing in (
        *(callable, filter, frozenset, getattr, hasattr, id),
        *(iter, object, set, setattr, super, type),
        *(ABCMeta, AssertionError, AttributeError, IndexError, KeyError, LookupError, RuntimeError),
        *(ArithmeticError, Exception, OverflowError, StopIteration, ZeroDivisionError),
        *(GenericAlias, NotImplemented, SimpleNamespace, property),
        *(x for module in (itertools, operator) for x in vars(module).values() if callable(x)),
    )
}
"""These read and write only what they are given."""

INERT = {GetSetDescriptorType, MemberDescriptorType, TypeVar, type(vars(ABC)["_abc_impl"])}
"""Kinds of class attribute that have no state to speak of."""

Memoised = type(lru_cache(len))
WRAPPERS = {
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
}
WAYS_OUT = {"__globals__", "__closure__", "__code__", "__defaults__", "__kwdefaults__"}
WAYS_OUT |= {"__builtins__", "__subclasses__", "__traceback__", "__wrapped__", "gi_frame"}
"""Through these attributes, code can reach state that was not noted."""

OF_FIELDS = {"__annotations__", "__dataclass_fields__"}
LABELS = {"__name__", "__qualname__", "__doc__", "__module__"}
PYTHONS_OWN = OF_FIELDS | {"__wrapped__", "__signature__", "__orig_bases__", "__parameters__"}
PYTHONS_OWN |= {"__dataclass_params__", "__type_params__"}
"""Attributes that describe code, and are not entered."""

OF_SIZES = {"int", "float", "Size"}


def is_inherited(method: Any) -> bool:
    """As with `__hash__ = object.__hash__`."""
    return type(method) in (WrapperDescriptorType, MethodDescriptorType)


def is_method(value: Any) -> bool:
    return type(value) is FunctionType or type(value) in WRAPPERS
