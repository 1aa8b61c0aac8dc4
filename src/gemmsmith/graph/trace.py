"""Runs a function on symbolic arrays, and keeps the graph of what it did."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import gemmsmith.graph.numpy_products
import gemmsmith.graph.numpy_reductions
import gemmsmith.graph.numpy_scans  # noqa: F401  (registers the stand-ins)
from gemmsmith.graph import tracing
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.traced import Traced, as_node, is_composite, kept_array

Assembler = Callable[[Iterator[Any]], Any]


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced function. `collect` puts a list of results in the form that it returned.

    A `Quantized` is several results, and a `Planar` one complex result. Two traces from the same
    inputs with equal `identity` do the same.
    """

    inputs: tuple[Node, ...]
    results: tuple[Node, ...]
    is_planar: tuple[bool, ...]
    has_quantized: bool
    collect: Callable[[list[Any]], Any]
    findings: tracing.Findings
    identity: object


def trace(
    function: Callable[..., Any], arrays: Sequence[Any], name: str, like: Graph | None = None
) -> Graph:
    """Call `function` with a traced array in place of each of these, on the inputs of `like`."""
    fresh = (Node("input", (), x.shape, x.dtype, place) for place, x in enumerate(arrays))
    inputs = like.inputs if like else tuple(fresh)
    kinds = [getattr(array, "stands_for", type(array)) for array in arrays]
    computed = next((x for x in kinds if x is not np.ndarray and not hasattr(x, "unpack")), None)
    with tracing.recording(arrays, computed or np.ndarray) as findings:
        returned = function(*map(Traced.argument, inputs, kinds))
        several = isinstance(returned, tuple | list)
        values = list(returned) if several else [returned]
        for value in values or [returned]:
            if not hasattr(value, "shape") and not isinstance(value, int | float | complex):
                returns = f"{name}: it returned {value!r:.60}"
                raise refusal(returns, "Return an array, or a flat tuple of arrays.")
        forms = [_as_results(value) for value in values]
        parts = [part for own, _ in forms for part in own]
        results = tuple(map(as_node, parts))
    if any(node.op == "input" and node not in inputs for node in in_order(results)):
        raise kept_array()
    kind, is_planar = type(returned), tuple(map(is_composite, parts))
    collect = getattr(kind, "_make", kind) if several else _only
    identity = results, is_planar, collect, tuple(findings.ends.items()), len(findings.unread)
    if has_quantized := len(parts) > len(values):
        collect = partial(_assembled, collect, [assemble for _, assemble in forms])
    layouts = tuple(getattr(x, "_form", None) for x in values) if has_quantized else ()
    return Graph(inputs, results, is_planar, has_quantized, collect, findings, (identity, layouts))


def _as_results(value: Any) -> tuple[list[Any], Assembler]:
    return value._as_results() if hasattr(type(value), "_as_results") else ([value], next)


def _assembled(collect: Callable[..., Any], assemblers: list[Assembler], results: list[Any]) -> Any:
    remaining = iter(results)
    return collect([assemble(remaining) for assemble in assemblers])


def _only(results: list[Any]) -> Any:
    return results[0]
