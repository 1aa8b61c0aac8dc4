"""Runs a function on symbolic arrays, and keeps the graph of what it did."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gemmsmith.graph.numpy_reductions  # noqa: F401  (registers the stand-ins)
from gemmsmith.graph import tracing
from gemmsmith.graph.errors import FusionError
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.traced import Traced, as_node, is_composite

Assembler = Callable[[Iterator[Any]], Any]


@dataclass(frozen=True)
class Graph:
    """A traced function. `collect` puts a list of results in the form that it returned.

    A `Quantized` is several results, and a `Planar` one complex result.
    """

    inputs: tuple[Node, ...]
    results: tuple[Node, ...]
    is_planar: tuple[bool, ...]
    has_quantized: bool
    collect: Callable[[list[Any]], Any]
    findings: tracing.Findings


def trace(function: Callable[..., Any], arrays: Sequence[Any], name: str) -> Graph:
    """Call `function` with a traced array in place of each of these."""
    inputs = tuple(Node("input", (), x.shape, x.dtype, place) for place, x in enumerate(arrays))
    with tracing.recording(arrays) as findings:
        returned = function(*map(Traced.argument, inputs))
    several = isinstance(returned, tuple | list)
    values = list(returned) if several else [returned]
    for value in values or [returned]:
        if not hasattr(value, "shape") and not isinstance(value, int | float | complex):
            raise FusionError(
                f"cannot fuse {name}: it returned {value!r:.60}\n"
                "Return an array, or a flat tuple of arrays."
            )
    forms = [x._as_results() if hasattr(type(x), "_as_results") else ([x], next) for x in values]
    parts, assemblers = [part for own, _ in forms for part in own], [form[1] for form in forms]
    results = tuple(map(as_node, parts))
    if any(node.op == "input" and node not in inputs for node in in_order(results)):
        raise FusionError(
            f"cannot fuse {name}: it uses a traced array that was kept from another call\n"
            "Pass every array as an argument."
        )
    kind = type(returned)
    collect = getattr(kind, "_make", kind) if several else _only
    if has_quantized := len(parts) > len(values):
        collect = partial(_assembled, collect, assemblers)
    return Graph(inputs, results, tuple(map(is_composite, parts)), has_quantized, collect, findings)


def _assembled(collect: Callable[..., Any], assemblers: list[Assembler], results: list[Any]) -> Any:
    remaining = iter(results)
    return collect([assemble(remaining) for assemble in assemblers])


def _only(results: list[Any]) -> Any:
    return results[0]
