"""Where a call's results go: into new arrays, or into those of `out`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.arrays import Array, as_output, check_output
from gemmsmith.api.planar import Planar
from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.trace import Graph


class Outputs(NamedTuple):
    """The arrays of `out`. An entry that `is_planar` has two of them."""

    arrays: list[Array]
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
            arrays += [entry.real, entry.imag] if isinstance(entry, Planar) else [entry]
        return cls(list(map(as_output, arrays)), tuple(isinstance(e, Planar) for e in entries))

    def describe(self) -> object:
        return self.is_planar, *[(out.shape, out.strides, out.dtype) for out in self.arrays]

    def check_writable(self) -> None:
        for position, out in enumerate(self.arrays):
            if not out.flags.writeable:
                raise ValueError("`out` is read-only")
            if any(np.shares_memory(out, other) for other in self.arrays[:position]):
                raise ValueError("the arrays of `out` overlap each other")


def one_result_for_each_array(graph: Graph, outs: Outputs | None) -> Graph:
    """The graph with planar results in two, and each result in the dtype of its `out`."""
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
