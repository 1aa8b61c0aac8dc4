"""Runs a function on symbolic arrays, and keeps the graph of what it did."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import gemmsmith.graph.numpy_arrays
import gemmsmith.graph.numpy_formulas
import gemmsmith.graph.numpy_indexing
import gemmsmith.graph.numpy_products
import gemmsmith.graph.numpy_reductions
import gemmsmith.graph.numpy_scans  # noqa: F401  (registers the stand-ins)
from gemmsmith.graph import tracing, trees
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.nodes import Node, in_order, substituted
from gemmsmith.graph.purity import is_constant
from gemmsmith.graph.traced import Traced, as_node, is_composite
from gemmsmith.graph.variables import kept_array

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
        values, collect = _taken_apart(returned, name)
        forms = [_as_results(value) for value in values]
        parts = [part for own, _ in forms for part in own]
        results = tuple(map(as_node, parts))
    if any(node.op == "input" and node not in inputs for node in in_order(results)):
        raise kept_array()
    is_planar = tuple(map(is_composite, parts))
    identity = results, is_planar, collect, tuple(findings.ends.items()), len(findings.unread)
    if has_quantized := len(parts) > len(values):
        collect = partial(_assembled, collect, [assemble for _, assemble in forms])
    layouts = tuple(getattr(x, "_form", None) for x in values) if has_quantized else ()
    return Graph(inputs, results, is_planar, has_quantized, collect, findings, (identity, layouts))


@dataclass(frozen=True)
class _Nested:
    form: trees.Form

    def __call__(self, results: list[Any], /) -> Any:
        return trees.built(self.form, results)


def _taken_apart(returned: Any, name: str) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The arrays, and what puts them back. A number counts as one, unless it is nested."""

    def is_array(value: Any) -> bool:
        return hasattr(value, "shape") or isinstance(value, int | float | complex)

    if is_array(returned):
        return [returned], _only
    if isinstance(returned, tuple | list) and returned and all(map(is_array, returned)):
        return list(returned), getattr(type(returned), "_make", type(returned))
    arrays: dict[int, tuple[int, Any]] = {}
    way_out = "Return arrays, alone or in tuples, lists, dictionaries and dataclasses."

    def leaf(value: Any) -> trees.Form:
        if is_constant(value):
            return trees.Fixed(value, repr(value))
        if not hasattr(value, "shape"):
            raise refusal(f"{name}: it returned {value!r:.60}", way_out)
        return arrays.setdefault(id(value), (len(arrays), value))[0]

    form = trees.form_of(returned, leaf)
    if not arrays:
        raise refusal(f"{name}: it returned {returned!r:.60}", way_out)
    return [value for _, value in arrays.values()], _Nested(form)


def without_unused(graph: Graph, first: int) -> tuple[Graph, list[int] | None]:
    """The graph without the inputs from `first` on that it does not read, and those that stay."""
    old = graph.findings
    read = set(in_order([*graph.results, *old.ends]))
    kept = [place for place, x in enumerate(graph.inputs) if place < first or x in read]
    if len(kept) == len(graph.inputs):
        return graph, None
    inputs = {graph.inputs[at]: replace(graph.inputs[at], detail=i) for i, at in enumerate(kept)}
    roots = substituted([*old.ends, *graph.results], inputs, lambda _: False)
    new = dict(zip(old.ends, roots, strict=False))
    findings = replace(
        old,
        ends={new[x]: last for x, last in old.ends.items()},
        unread={new[x] for x in old.unread},
        padded={new[x] for x in old.padded},
    )
    results = tuple(roots[len(new) :])
    return replace(graph, inputs=tuple(inputs.values()), results=results, findings=findings), kept


def _as_results(value: Any) -> tuple[list[Any], Assembler]:
    return value._as_results() if hasattr(type(value), "_as_results") else ([value], next)


def _assembled(collect: Callable[..., Any], assemblers: list[Assembler], results: list[Any]) -> Any:
    remaining = iter(results)
    return collect([assemble(remaining) for assemble in assemblers])


def _only(results: list[Any]) -> Any:
    return results[0]
