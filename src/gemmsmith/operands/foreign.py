"""Recognises the arrays of PyTorch and Dask, whose adapters are imported when one is first met."""

from __future__ import annotations

import importlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

from gemmsmith.backend.plans import Plan
from gemmsmith.graph.tapes import Varying


class Adapter(Protocol):
    """A module of `interop`. It takes over any call that has one of its library's arrays."""

    def call(self, fused: Any, args: Any, kwargs: Any, out: Any) -> Any: ...

    def grouped(self, fused: Any, lists: Sequence[Sequence[Any]], out: Any) -> list[Any]: ...

    def on_plain(self, fused: Any, method: str, args: Any, kwargs: Any) -> Plan:
        """Run `plan` or `tune`."""

    def as_array(self, value: Any, what: str) -> Any:
        """For what keeps the values, as `pack` does."""

    def held(self, value: Any) -> tuple[Any, dict[str, Any]] | None:
        """The operand for an array that an object holds, and all else that code can read of it."""

    def standing_in(self, pairs: list[tuple[Any, Any]]) -> AbstractContextManager[Any]:
        """Makes this thread take each `held` array for its traced operand.

        It gives a function that does the same for the arrays in a result.
        """

    def variants(self, holders: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Those of a call's objects that cannot be traced, each with an equivalent that can."""

    def needs_gradient(self, array: Any) -> bool: ...

    def span(self, array: Any) -> tuple[int, int]:
        """The addresses that it lies between. They are equal if it has no memory."""


class Foreign(Exception):
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter


@cache
def adapter_for(kind: type) -> Adapter | None:
    for mark, name in (("__torch_function__", "torch.calls"), ("__dask_graph__", "dask.calls")):
        if hasattr(kind, mark) and kind is not Varying:
            return importlib.import_module(f"gemmsmith.interop.{name}")
    return None


def adapter_of(value: Any) -> Adapter | None:
    return adapter_for(type(value))  # type: ignore[arg-type]


def is_foreign(value: Any) -> bool:
    return adapter_of(value) is not None


def refuse_foreign(value: Any) -> None:
    if adapter := adapter_of(value):
        raise Foreign(adapter)


def adapter_among(tree: Any) -> Adapter | None:
    try:
        map_tree(tree, refuse_foreign)
    except Foreign as found:
        return found.adapter
    return None


def map_tree(tree: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to all that is not a tuple, a list or a dictionary."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_tree(item, change) for item in tree])
    if isinstance(tree, tuple) and hasattr(kind, "_make"):
        return kind._make([map_tree(item, change) for item in tree])
    if kind is dict or kind is OrderedDict:
        items = {key: map_tree(item, change) for key, item in tree.items()}
        return items if kind is dict else OrderedDict(items)
    return change(tree)
