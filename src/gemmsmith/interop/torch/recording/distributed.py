"""The operator on DTensors. Each process runs its share, after gathering what cannot stay cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from gemmsmith.graph.sharding import NeedsGathering, Sharder, Spread
from gemmsmith.interop.torch.recording import library, text
from gemmsmith.interop.torch.recording.programs import Program

Axes = tuple[int | None, ...]
"""For each operand, the axis that is cut along one dimension of the mesh."""


def _run(_: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> list[Tensor]:
    written, operands, sizes = args
    mesh, *others = {x.device_mesh for x in operands if isinstance(x, DTensor)}
    if others:
        raise ValueError("the DTensors of one call must have one mesh")
    if (place := mesh.get_coordinate()) is None:
        raise ValueError("this process is not in the mesh of the call's DTensors")
    given = tuple(tuple(_axis(x, dim) for x in operands) for dim in range(mesh.ndim))
    shares = tuple(zip(place, mesh.shape, strict=True))
    whole, own, kept, spreads = _shared_out(written, tuple(map(int, sizes)), given, shares)
    shards = [_shard(x, axes) for x, *axes in zip(operands, *kept, strict=True)]
    results = library.FUSED(own, shards, [])
    return [
        DTensor.from_local(y, mesh, list(map(_placement, spread)), shape=x.shape, stride=x.stride())
        for y, x, *spread in zip(results, whole, *spreads, strict=True)
    ]


def _axis(x: Tensor, dimension: int) -> int | None:
    if not isinstance(x, DTensor) or not all(type(p) in _KNOWN for p in x.placements):
        return None
    return getattr(x.placements[dimension], "dim", None)


_KNOWN = (Shard, Replicate, Partial)


def _placement(spread: Spread) -> Placement:
    return Replicate() if spread is None else Partial() if spread == "partial" else Shard(spread)


def _shard(x: Tensor, axes: Sequence[int | None]) -> Tensor:
    if not isinstance(x, DTensor):
        return x
    local: Any = x.redistribute(placements=list(map(_placement, axes))).to_local()
    return local.wait() if hasattr(local, "wait") else local  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _shared_out(
    written: str, sizes: tuple[int, ...], given: tuple[Axes, ...], shares: tuple[Any, ...]
) -> tuple[list[Tensor], str, list[Axes], list[list[Spread]]]:
    """The whole results' outlines, and this process's program.

    Then for each dimension of the mesh, the axes that stay cut, and how the results are spread.
    """
    program = text.read(written, sizes)
    whole, kept, spreads = library.new_results(program, torch.device("meta")), [], []
    for axes, share in zip(given, shares, strict=True):
        for tried in _fewer(program, axes):
            try:
                inputs, results = Sharder(*share).localised(program.inputs, tried, program.results)
            except NeedsGathering:
                continue
            break
        kept.append(tried)
        spreads.append([x.spread for x in results])
        nodes = (tuple(x.node for x in own) for own in (inputs, results))
        program = replace(program, inputs=next(nodes), results=next(nodes))
    return whole, text.write(program)[0], kept, spreads


def _fewer(program: Program, axes: Axes) -> Iterator[Axes]:
    """All of them, and then without those of the smallest operands, one by one."""
    yield axes
    cut = [i for i, axis in enumerate(axes) if axis is not None]
    for gathered in sorted(cut, key=lambda i: program.inputs[i].size):
        yield (axes := (*axes[:gathered], None, *axes[gathered + 1 :]))


torch.library.register_torch_dispatch(library.FUSED, DTensor, _run, lib=library.LIBRARY)
