"""One task graph for many arrays. Dask would copy all that came before into each new array's."""

from __future__ import annotations

from typing import Any

import dask.array as da
from dask.highlevelgraph import HighLevelGraph, Layer


class Layers:
    def __init__(self) -> None:
        self._layers: dict[str, Layer] = {}
        self._dependencies: dict[str, set[str]] = {}

    def detached(self, array: Any) -> Any:
        """The array with only its last layer, to build on. The others are kept here."""
        graph = array.dask
        for name, layer in graph.layers.items():
            self._layers.setdefault(name, layer)
            self._dependencies.setdefault(name, graph.dependencies[name])
        own = {name: graph.layers[name] for name in array.__dask_layers__()}
        return _on(HighLevelGraph(own, {name: set() for name in own}), array)

    def attached(self, array: Any) -> Any:
        """An array that was built on detached ones, with all the layers that it needs."""
        names = self.detached(array).__dask_layers__()
        return _on(HighLevelGraph(self._layers, self._dependencies).cull_layers(names), array)


def _on(graph: HighLevelGraph, array: Any) -> Any:
    return da.Array(graph, array.name, array.chunks, meta=array._meta)  # type: ignore[no-untyped-call]
