"""Keeps Dynamo, the front end of `torch.compile`, from tracing our own Python.

It would turn the compiler's NumPy into PyTorch. Nothing here imports either of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tracing() -> bool:
    return False


is_tracing._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def in_graph(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    from gemmsmith.interop.torch.recording import dynamo

    return dynamo.in_graph(function, args, kwargs)


def operation(function: Function) -> Function:
    """A call of it is one node of Dynamo's graph."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return in_graph(function, args, kwargs) if is_tracing() else function(*args, **kwargs)

    return _in_place_of(function, entry)


def eager(function: Function) -> Function:
    """A call of it breaks Dynamo's graph."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            from gemmsmith.interop.torch.recording import dynamo

            return dynamo.outside_graph(function, args, kwargs)
        return function(*args, **kwargs)

    return _in_place_of(function, entry)


def _in_place_of(function: Function, entry: Any) -> Function:
    """It gets code of its own, since Dynamo limits how often each piece of code is compiled."""
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(entry)  # type: ignore[return-value]
