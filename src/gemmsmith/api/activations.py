"""The element-wise functions that NumPy lacks. On plain arrays each runs as a kernel of its own.

Their signatures and docstrings are beside their declarations, which take only traced arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from gemmsmith.api.fused import named
from gemmsmith.graph.operations.activations import *  # noqa: F403  (each is wrapped below)
from gemmsmith.graph.operations.activations import __all__ as __all__
from gemmsmith.graph.traced import Traced, as_node
from gemmsmith.operands import dynamo
from gemmsmith.operands.arrays import as_resident
from gemmsmith.operands.planar import Planar
from gemmsmith.operands.quantized import Quantized


def as_argument(x: Any) -> Any:
    return x if isinstance(x, Traced | Planar | Quantized) else as_resident(x, "`x`")


def _for_any_array(function: Callable[..., Any]) -> Callable[..., Any]:
    def trace(x: Any, *args: Any, **kwargs: Any) -> Any:
        return function(Traced(as_node(x)), *args, **kwargs)

    fused = named(function.__name__, trace)

    @wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:  # a fused function would accept it
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument 'out'")
        return fused(as_argument(x), *args, **kwargs)

    return dynamo.operation(call)


globals().update({name: _for_any_array(globals()[name]) for name in __all__})
