"""Where a call's results go: into new arrays, or into those of `out`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.trace import Graph
from gemmsmith.operands.arrays import Array, as_output, check_output, footprint
from gemmsmith.operands.panels import Panels
from gemmsmith.operands.planar import Planar

_FEW = 16
"""Up to about this many arrays, comparing every pair is quicker than sorting them."""


class Outputs(NamedTuple):
    """The arrays of `out`. An entry that `is_planar` has two of them."""

    arrays: list[Any]
    is_planar: tuple[bool, ...]

    @classmethod
    def of(cls, out: Any) -> Outputs:
        entries = out if isinstance(out, tuple) else (out,)
        if not entries:
            raise ValueError("`out` is an empty tuple")
        arrays = []
        for entry in entries:
            if isinstance(entry, Planar) and entry._is_conjugated:
                raise ValueError("`out` is a conjugated view, which cannot be written")
            arrays += [entry._real, entry._imag] if isinstance(entry, Planar) else [entry]
        return cls(list(map(as_output, arrays)), tuple(isinstance(e, Planar) for e in entries))

    def describe(self) -> object:
        return self.is_planar, *[
            (out.shape, out.strides, out.dtype) if type(out) is np.ndarray else out.description
            for out in self.arrays
        ]


def check_writable(given: Sequence[Any]) -> None:
    outs = list(map(footprint, given))
    for out in outs:
        if not out.flags.writeable:
            raise ValueError("`out` is read-only")
    for pair in combinations(outs, 2) if len(outs) <= _FEW else _neighbours(outs, outs):
        if np.shares_memory(*pair):
            raise ValueError("the arrays of `out` overlap each other")


def may_overlap(outs: Sequence[Array], arrays: Sequence[Any]) -> bool:
    read = [footprint(array) for array in arrays if type(array) is not Panels]
    return any(True for _ in _neighbours(list(map(footprint, outs)), read))


def _neighbours(left: Sequence[Array], right: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
    """The pairs whose ranges of addresses meet, found by sorting, as lists can be long."""
    sides = (left,) if left is right else (left, right)
    spans = [(byte_bounds(x), side, x) for side, xs in enumerate(sides) for x in xs if x.size]
    begun: list[list[tuple[int, Array]]] = [[] for _ in sides]
    for (start, stop), side, array in sorted(spans, key=itemgetter(0)):
        others = begun[side - 1]
        others[:] = [(end, other) for end, other in others if end > start]
        yield from ((other, array) for _, other in others)
        begun[side].append((stop, array))


def one_result_for_each_array(graph: Graph, outs: Outputs | None) -> Graph:
    """The graph with planar results in two, and each result in the dtype of its `out`."""
    if outs and graph.has_quantized:
        raise TypeError("a quantised result cannot be written to `out`")
    is_planar = graph.is_planar if outs is None else outs.is_planar
    if len(is_planar) != len(graph.results):
        raise ValueError(
            f"`out` has {len(is_planar)} arrays, but there are {len(graph.results)} results"
        )
    results = []
    for result, in_two in zip(graph.results, is_planar, strict=True):
        results += [elementwise.real(result), elementwise.imag(result)] if in_two else [result]
    for position, out in enumerate(outs.arrays if outs else ()):
        result = results[position]
        dtype: dtypes.DType = check_output(out, result.shape, result.dtype)
        results[position] = result if dtype == result.dtype else elementwise.astype(result, dtype)
    return replace(graph, results=tuple(results))


def collected(graph: Graph, arrays: Sequence[Array]) -> Any:
    """New arrays in the form that the function returned. One with no axes becomes a scalar."""
    found = iter(arrays)
    results = [Planar(next(found), next(found)) if two else next(found) for two in graph.is_planar]
    return graph.collect([r[()] if type(r) is np.ndarray and not r.ndim else r for r in results])
