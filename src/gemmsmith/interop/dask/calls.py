"""Takes over the calls that have Dask arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import dask.array as da
import numpy as np

from gemmsmith.api.fused import Fused
from gemmsmith.interop.dask.lazy import Lazy
from gemmsmith.operands import arguments
from gemmsmith.operands.foreign import map_tree


def call(fused: Fused, args: Any, kwargs: Any, out: Any) -> Any:
    if out is not None:
        raise TypeError("`out=` cannot be used with Dask arrays, since their results are lazy")
    originals: dict[int, da.Array] = {}

    def hollow(value: Any) -> Any:
        """An array of the same shape and dtype that takes no memory."""
        if not hasattr(type(value), "__dask_graph__"):
            return value
        if not isinstance(value, da.Array):
            raise TypeError(f"a Dask {type(value).__name__} is not an array; convert it first")
        if any(map(math.isnan, value.shape)):
            raise ValueError("a Dask array's chunk sizes are unknown; call .compute_chunk_sizes()")
        stand_in = np.broadcast_to(np.zeros((), value.dtype.newbyteorder("=")), value.shape)
        originals[id(stand_in)] = value
        return stand_in

    arrays: list[Any] = []
    given = map_tree((args, kwargs), hollow)
    arguments.describe(given, arrays)
    arrays = [originals.get(id(array), array) for array in arrays]
    graph = fused._trace(given, arrays)
    if graph.has_quantized or any(graph.is_planar):
        raise TypeError("a Quantized or Planar result cannot be a Dask array")
    lazy = Lazy(dict(zip(graph.inputs, arrays, strict=True)), graph.results)
    return graph.collect([lazy.result(node) for node in graph.results])


def grouped(fused: Fused, lists: Sequence[Sequence[Any]], out: Any) -> list[Any]:
    return [call(fused, args, {}, out) for args in zip(*lists, strict=True)]


def on_plain(fused: Fused, method: str, args: Any, kwargs: Any) -> NoReturn:
    raise TypeError(f"`{method}` takes arrays in memory; give it one block of each Dask array")


def held(value: Any) -> None:
    """A Dask array is an operand only as an argument."""


def as_array(value: Any, what: str) -> NoReturn:
    raise TypeError(f"{what} is a Dask array, but must be in memory here; call `.compute()`")
