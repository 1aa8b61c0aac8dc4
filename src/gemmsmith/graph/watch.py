"""Notices when a value that a traced function names has changed.

Starting from the function, this follows every global and closure variable that its code names,
and on each object found, every attribute that any of that code names. Python functions found on
the way are followed in turn. It may watch more than the function reads, which costs a little
time and never a wrong result.
"""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from gemmsmith.graph.traced import unpassed_array

_LIBRARIES = sys.stdlib_module_names | {"gemmsmith", "ml_dtypes", "numpy", "scipy", "torch"}
_PLAIN = (int, float, complex, str, bytes, np.generic)
_MISSING = object()


class Watch:
    """The values that `roots` name, as they are now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._readings: list[tuple[Callable[[], Any], Any]] = []
        self._seen: dict[int, Any] = {}
        self._pending = list(roots)
        self._owners: list[tuple[Any, set[str]]] = []
        self._attributes = {"__call__"}
        self._optional: set[str] = set()  # attributes whose absence the code may test for
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for owner, done in self._owners:
                for name in self._attributes - done:
                    self._watch_attribute(owner, name)
                done |= self._attributes
        for owner, _ in self._owners if self._optional else ():
            own = getattr(owner, "__dict__", {})
            for name in () if isinstance(owner, FunctionType) else self._optional - own.keys():
                self._watch_entry(own, name)

    def unchanged(self) -> bool:
        for read, expected in self._readings:
            now = read()
            if now is not expected and not _same_number(now, expected):
                return False
        return True

    def refuse_arrays_among(self, used: Iterable[Any]) -> None:
        """An array with no axes passes for a constant, unless it can be changed between calls."""
        if any(id(array) in self._seen for array in used):
            raise unpassed_array(())

    def _watch(self, read: Callable[[], Any]) -> None:
        self._readings.append((read, read()))
        self._pending.append(self._readings[-1][1])

    def _watch_entry(self, namespace: Any, name: str) -> None:
        self._watch(partial(namespace.get, name, _MISSING))

    def _visit(self, thing: Any) -> None:
        if id(thing) in self._seen or isinstance(thing, (*_PLAIN, np.ufunc)):
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, FunctionType) and not _is_library(thing.__globals__.get("__name__")):
            self._visit_function(thing)
        elif isinstance(thing, MethodType):
            self._pending += [thing.__func__, thing.__self__]
        elif isinstance(thing, partial):
            self._pending += [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, property):
            self._pending.append(thing.fget)
        elif isinstance(thing, staticmethod | classmethod):
            self._pending.append(thing.__func__)
        elif isinstance(thing, list | tuple | dict):
            items = thing.values() if isinstance(thing, dict) else thing
            self._pending += [item for item in items if not isinstance(item, _PLAIN)]
        if isinstance(thing, ModuleType):
            if not _is_library(thing.__name__):
                self._owners.append((thing, set()))
        elif hasattr(thing, "__dict__") or hasattr(type(thing), "__slots__"):
            self._owners.append((thing, set()))
            self._pending.append(getattr(thing, "__dict__", {}).get("__wrapped__"))

    def _visit_function(self, function: FunctionType) -> None:
        global_names, attributes = _names(function.__code__)
        self._attributes |= attributes
        if global_names & {"getattr", "hasattr", "AttributeError"}:
            self._optional |= attributes - global_names
        for name in global_names:
            if name in function.__globals__ or not hasattr(builtins, name):
                self._watch_entry(function.__globals__, name)
        for cell in function.__closure__ or ():
            self._watch(partial(_contents, cell))
        self._pending += [*(function.__defaults__ or ()), function.__kwdefaults__]

    def _watch_attribute(self, owner: Any, name: str) -> None:
        """Watch each place where the attribute is looked up, without running the owner's code."""
        own = [] if isinstance(owner, type) else [getattr(owner, "__dict__", {})]
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        namespaces = own + [vars(kind) for kind in kinds if not _is_library(kind.__module__)]
        for depth, namespace in enumerate(namespaces):
            if isinstance(namespace.get(name), MemberDescriptorType):
                self._watch(partial(getattr, owner, name, _MISSING))
            elif name in namespace:
                for searched in namespaces[: depth + 1]:
                    self._watch_entry(searched, name)


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _same_number(x: Any, y: Any) -> bool:
    """Equal to the last bit: 0.0 is not -0.0, and 1 is not 1.0."""
    return type(x) is type(y) and isinstance(x, _PLAIN) and repr(x) == repr(y)


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that `code` reads. Any string may be meant for `getattr`."""
    reads = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    global_names = {name for op, name in reads if op in ("LOAD_GLOBAL", "LOAD_NAME")}
    attributes = {name for op, name in reads if op.startswith("LOAD") and isinstance(name, str)}
    attributes &= {*code.co_names, *code.co_consts}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            global_names |= _names(inner)[0]
            attributes |= _names(inner)[1]
    return frozenset(global_names), frozenset(attributes)
