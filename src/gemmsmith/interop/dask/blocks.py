"""What a task does to its blocks. These records go to the workers, which trace them anew."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.fused import named
from gemmsmith.dispatch.handle import Handle
from gemmsmith.graph import dtypes, purity, states
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Node, node
from gemmsmith.graph.traced import Traced
from gemmsmith.kernel.formats import FORMATS

Labels = tuple[int | None, ...]
"""For each axis, the index that runs along it; None if it has length 1."""


class Step(NamedTuple):
    """A node, whose `args` are earlier steps. An "input" has its block's place as `detail`."""

    op: str
    args: tuple[int, ...]
    labels: Labels
    dtype: DType
    detail: Any


class Task(NamedTuple):
    """`sizes` has the whole length of each label. With a `reduction`, it gives that state."""

    steps: tuple[Step, ...]
    sizes: tuple[int, ...]
    dtype: DType
    reduction: states.Reduce | None = None


@dataclass(frozen=True)
class Compute:
    """A state's fields make up one structured block. Indices count on from the last argument."""

    task: Task

    def __call__(self, *given: Any) -> Any:
        blocks = [np.asarray(block) for block in given]  # a block with no axes may be a number
        if not (reduction := self.task.reduction):
            return np.asarray(_alone(_compute, self.task, blocks)[0])
        positions = blocks.pop()
        fields = _alone(_compute, self.task, blocks)
        if reduction.kind.startswith(("arg", "largest", "smallest")):
            fields[1] += positions[0]
        return _structured(fields, self.task.dtype)


def partial_sums(compute: Compute, dtype: DType, *blocks: Any) -> Any:
    """The product over one chunk of K, as the state of a sum along a new first axis."""
    return _structured([compute(*blocks)[None]], dtype)


def unchanged(state: Any, axis: tuple[int], keepdims: bool) -> Any:
    return state


def merge(parts: Any, kind: str, size: int, axis: tuple[int], keepdims: bool) -> Any:
    """One state from those that lie end to end along an axis."""
    fields = [parts[name] for name in parts.dtype.names]
    return _structured(_alone(_merge, kind, fields, axis[0], size), parts.dtype)


def _structured(fields: Sequence[Any], dtype: DType) -> Any:
    state = np.empty(np.shape(fields[0]), dtype)
    for name, field in zip(dtype.names or (), fields, strict=True):
        state[name] = field
    return state


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.handle = Handle(threads=1)


_own = _PerThread()


def _alone(function: Any, *arguments: Any) -> Any:
    """Dask already runs a task on each core."""
    with _own.handle:
        return function(*arguments)


def _trace_compute(task: Task, blocks: Sequence[Traced]) -> list[Traced]:
    sizes: dict[int | None, int] = {None: 1, **dict(enumerate(task.sizes))}
    for step in task.steps:
        if step.op == "input":
            sizes.update(zip(step.labels, blocks[step.detail].shape, strict=True))
    nodes: list[Node] = []
    for op, positions, labels, dtype, detail in task.steps:
        args, shape = [nodes[i] for i in positions], tuple(sizes[label] for label in labels)
        nodes.append(blocks[detail].node if op == "input" else node(op, args, shape, dtype, detail))
    if task.reduction is None:
        return [Traced(convert(nodes[-1], task.dtype))]
    kind, axis, size, *_ = task.reduction
    return _wide(states.reduce(kind, nodes[-1], axis, min(size, nodes[-1].shape[axis])))


def _trace_merge(kind: str, fields: Sequence[Traced], axis: int, size: int) -> list[Traced]:
    parts = [field.node for field in fields]
    return _wide(states.merge(kind, parts, axis, min(size, parts[0].shape[axis])))


def _wide(state: Sequence[Node]) -> list[Traced]:
    return [Traced(convert(field, dtypes.carried(field.dtype))) for field in state]


purity.trust(FORMATS.values())  # a step's detail may name one
_compute, _merge = named("block", _trace_compute), named("merge", _trace_merge)
