"""Runs a function on symbolic arrays, and keeps the graph of what it did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gemmsmith.graph.numpy_reductions  # noqa: F401  (registers the stand-ins)
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.errors import FusionError
from gemmsmith.graph.nodes import Node, Shape, in_order
from gemmsmith.graph.traced import Traced, as_node, scalar_arrays


@dataclass(frozen=True)
class Graph:
    """A traced function. `collect` puts a list of results in the form that it returned."""

    inputs: tuple[Node, ...]
    results: tuple[Node, ...]
    collect: Callable[[list[Any]], Any]
    scalar_arrays: list[Any]


def trace(function: Callable[..., Any], arrays: Sequence[tuple[Shape, DType]], name: str) -> Graph:
    """Call `function` with a traced array of each shape and dtype."""
    inputs = tuple(Node("input", (), *array, position) for position, array in enumerate(arrays))
    captured: list[Any] = []
    token = scalar_arrays.set(captured)
    try:
        returned = function(*map(Traced.argument, inputs))
    finally:
        scalar_arrays.reset(token)
    several = isinstance(returned, tuple | list)
    values = list(returned) if several else [returned]
    for value in values or [returned]:
        if not hasattr(value, "shape") and not isinstance(value, int | float):
            raise FusionError(
                f"cannot fuse {name}: it returned {value!r:.60}\n"
                "Return an array, or a flat tuple of arrays."
            )
    results = tuple(map(as_node, values))
    if any(node.op == "input" and node not in inputs for node in in_order(results)):
        raise FusionError(
            f"cannot fuse {name}: it uses a traced array that was kept from another call\n"
            "Pass every array as an argument."
        )
    kind = type(returned)
    return Graph(inputs, results, getattr(kind, "_make", kind) if several else _only, captured)


def _only(results: list[Any]) -> Any:
    return results[0]
