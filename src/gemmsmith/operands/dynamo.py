"""Keeps Dynamo, the front end of `torch.compile`, from tracing our own Python.

It would turn the compiler's NumPy into PyTorch. The adapter is imported once Dynamo is at work.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_adapter: Any = None


def is_tracing() -> bool:
    return False


is_tracing._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def _load() -> None:
    """Dynamo runs this itself, as it traces."""
    global _adapter
    _adapter = importlib.import_module("gemmsmith.interop.torch.recording.dynamo")


_load._dynamo_marked_constant = True  # type: ignore[attr-defined]


def in_graph(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _load()
    return _adapter.in_graph(function, args, kwargs)


def operation(function: Function) -> Function:
    """A call of it is one node of Dynamo's graph."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return in_graph(function, args, kwargs) if is_tracing() else function(*args, **kwargs)

    return _in_place_of(function, entry)


def eager(function: Function) -> Function:
    """A call of it breaks Dynamo's graph."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            _load()
            return _adapter.outside_graph(function, args, kwargs)
        return function(*args, **kwargs)

    return _in_place_of(function, entry)


def _in_place_of(function: Function, entry: Any) -> Function:
    """It gets code of its own, since Dynamo limits how often each piece of code is compiled."""
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(entry)  # type: ignore[return-value]
