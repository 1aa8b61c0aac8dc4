"""Turns a graph into Dask arrays.

Element-wise work and the products beneath it become one task for each block, as does the start of a
reduction over them. So a block of scores exists only inside a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import unify_chunks

from gemmsmith.graph import states
from gemmsmith.graph.dtypes import DType, carried
from gemmsmith.graph.nodes import Node, in_order, value_of
from gemmsmith.interop.dask import blocks
from gemmsmith.interop.dask.blocks import Compute, Labels, Step, Task
from gemmsmith.interop.dask.chunks import as_dask, reshaped
from gemmsmith.interop.dask.layers import Layers

_JOINED_BYTES = 64 << 20
"""An operand's blocks are joined along K up to this size. Beyond it, partial products are added."""

_MOST_STEPS = 64
_MOST_SOURCES = 8
"""Element-wise work ends a task at so many steps, or so many products and reductions beneath it.

Otherwise each link of a long chain would repeat all those before it.
"""


class Lazy:
    """The arrays that tasks read. They are made in the graph's order, so that nothing recurses."""

    def __init__(self, inputs: Mapping[Node, Any], results: Sequence[Node]) -> None:
        self._arrays: dict[object, Any] = {}
        self._layers = Layers()
        self.deep: set[Node] = set()  # products that are added up in parts
        self.cuts: set[Node] = set()  # element-wise nodes that end a task
        steps: dict[Node, set[Node]] = {}
        for node in in_order(results):
            if node.op == "input":
                self._arrays[node] = self._layers.detached(as_dask(inputs[node]))
                continue
            if _is_inlined(node):
                steps[node] = {node}.union(*(steps.get(arg, [arg]) for arg in node.args))
                sources = sum(step.op in ("matmul", "distance", "reduce") for step in steps[node])
                if len(steps[node]) < _MOST_STEPS and sources < _MOST_SOURCES:
                    continue
                del steps[node]
                self.cuts.add(node)
            elif _is_product(node) and self._is_deep(node):
                self.deep.add(node)
            self.array(node)

    def result(self, node: Node) -> Any:
        return self._layers.attached(self._by_blocks(node, node.dtype))

    def array(self, node: Node) -> Any:
        """Its values, which stay wide if they are a narrow float's."""
        if node not in self._arrays:
            self._arrays[node] = self._layers.detached(self._made(node))
        return self._arrays[node]

    def _is_deep(self, product: Node) -> bool:
        """Whether K is in several chunks, and too long for them to be joined."""
        for position, operand in enumerate(product.args):
            expression = _Expression(self, operand, takes_products=False)
            depth = expression.labels[-1 - position]
            for array, labels in expression.inputs:
                if (
                    depth is not None
                    and depth in labels
                    and array.numblocks[labels.index(depth)] > 1
                ):
                    sizes = zip(labels, array.shape, array.chunksize, strict=True)
                    joined = math.prod(whole if x == depth else part for x, whole, part in sizes)
                    if joined * array.itemsize > _JOINED_BYTES:
                        return True
        return False

    def _made(self, node: Node) -> Any:
        match node.op:
            case "constant":
                return as_dask(value_of(node))
            case "position":
                return as_dask(np.arange(node.size))
            case "tied":
                return self.array(node.args[0])
            case "slice":
                onwards = self.array(node.args[0])[tuple(slice(i, None, s) for i, s in node.detail)]
                return onwards[tuple(map(slice, node.shape))]
            case "reshape":
                return reshaped(self.array(node.args[0]), node.shape)
            case "reduce" if node.detail.kind != "take" and not node.detail.block:
                return self._state(node)[f"f{node.detail.field}"]
            case "matmul" | "distance" if node in self.deep:
                return self._deep_product(node)
        return self._by_blocks(node, carried(node.dtype))

    def _by_blocks(self, node: Node, dtype: DType) -> Any:
        expression = _Expression(self, node)
        return expression.blockwise(Compute(expression.task(dtype)), expression.labels, dtype)

    def _state(self, field: Node) -> Any:
        (kind, axis, size, *_), (source,) = field.detail, field.args
        if (key := (kind, axis, size, source)) not in self._arrays:
            dtype = np.dtype([("", carried(x)) for x in states.field_dtypes(kind, source.dtype)])
            expression = _Expression(self, source)
            compute = Compute(expression.task(dtype, field.detail))
            parts = expression.blockwise(
                compute, expression.labels, dtype, expression.labels[axis], size
            )
            self._arrays[key] = self._layers.detached(_merged(parts, kind, axis, size))
        return self._arrays[key]

    def _deep_product(self, product: Node) -> Any:
        expression, dtype = _Expression(self, product, splits=True), carried(product.dtype)
        compute = partial(blocks.partial_sums, Compute(expression.task(dtype)))
        labels, depth = (expression.depth, *expression.labels), expression.depth
        state = np.dtype([("", x) for x in states.field_dtypes("sum", dtype)])
        parts = expression.blockwise(partial(compute, state), labels, state, depth, 1, counts=False)
        return _merged(parts, "sum", 0, 1)["f0"][0].astype(dtype)


def _merged(parts: Any, kind: str, axis: int, size: int) -> Any:
    merge = partial(blocks.merge, kind=kind, size=size)
    meta = np.empty((0,) * parts.ndim, parts.dtype)
    options = {"dtype": parts.dtype, "output_size": size, "meta": meta, "name": kind}
    return da.reduction(parts, blocks.unchanged, merge, axis, True, combine=merge, **options)  # type: ignore[no-untyped-call]


def _is_product(node: Node) -> bool:
    """Whether each block of it needs only its own rows of A, and columns of B."""
    return node.op == "distance" or (node.op == "matmul" and not node.detail.cut)


def _is_inlined(node: Node) -> bool:
    """Whether a task that needs this node can compute it on the spot."""
    return node.is_elementwise or node.op == "axes" or (node.op == "constant" and not node.shape)


class _Expression:
    """As much of the work towards a node as one task can do, and the Dask arrays that it reads."""

    def __init__(
        self, lazy: Lazy, root: Node, takes_products: bool = True, splits: bool = False
    ) -> None:
        self._lazy, self._root, self._splits = lazy, root, splits
        self._steps: list[Step] = []
        self._positions: dict[tuple[Node, Labels], int] = {}
        self._sizes: list[int] = []
        self._whole: set[int | None] = set()
        self.inputs: list[tuple[Any, Labels]] = []
        self.depth: int | None = None
        self.labels = tuple(map(self._label, root.shape))
        self._add(root, self.labels, takes_products)

    def task(self, dtype: DType, reduction: states.Reduce | None = None) -> Task:
        return Task(tuple(self._steps), tuple(self._sizes), dtype, reduction)

    def blockwise(
        self,
        compute: Any,
        labels: Labels,
        dtype: DType,
        reduced: int | None = None,
        size: int = 0,
        counts: bool = True,
    ) -> Any:
        """Each block along a `reduced` label gives `size` values. If it `counts`, the task is also
        told where along that label its block starts.
        """
        spare = iter(range(len(self._sizes), 1 << 30))

        def indices(own: Labels) -> tuple[int, ...]:
            return tuple(next(spare) if label is None else label for label in own)

        pairs: list[Any] = []
        for array, own in self.inputs:
            joined = {axis: -1 for axis, label in enumerate(own) if label in self._whole}
            pairs += [array.rechunk(joined) if joined else array, indices(own)]
        chunks: Any
        chunks, unified = unify_chunks(*pairs) if pairs else ({}, [])  # type: ignore[no-untyped-call]
        pairs[::2], out = unified, indices(labels)
        lengths = {i: self._sizes[i] if i < len(self._sizes) else 1 for i in out if i not in chunks}
        if reduced is not None and counts:
            own_chunks = chunks.get(reduced, (self._sizes[reduced],))
            starts = np.cumsum((0, *own_chunks[:-1]))
            pairs += [da.from_array(starts, 1), (reduced,)]  # type: ignore[no-untyped-call]
            lengths.pop(reduced, None)
        kept = (
            {}
            if reduced is None
            else {reduced: tuple(min(n, size) for n in chunks.get(reduced, (size,)))}
        )
        meta = np.empty((0,) * len(out), dtype)
        return da.blockwise(  # type: ignore[no-untyped-call]
            compute,
            out,
            *pairs,
            new_axes=lengths,
            adjust_chunks=kept,
            concatenate=True,
            align_arrays=False,
            meta=meta,
            token="gemmsmith",
        )

    def _label(self, size: int, is_whole: bool = False) -> int | None:
        if size == 1:
            return None
        self._sizes.append(size)
        self._whole.update([len(self._sizes) - 1] * is_whole)
        return len(self._sizes) - 1

    def _add(self, node: Node, labels: Labels, takes_products: bool) -> int:
        labels = tuple(None if size == 1 else x for size, x in zip(node.shape, labels, strict=True))
        if (node, labels) not in self._positions:
            arguments = self._arguments(node, labels, takes_products)
            if arguments is None:
                self.inputs.append((self._lazy.array(node), labels))
                step = Step("input", (), labels, node.dtype, len(self.inputs) - 1)
            else:
                inner = takes_products and _is_inlined(node)
                args = tuple(
                    self._add(arg, own, inner)
                    for arg, own in zip(node.args, arguments, strict=True)
                )
                step = Step(node.op, args, labels, node.dtype, node.detail)
            self._positions[node, labels] = len(self._steps)
            self._steps.append(step)
        return self._positions[node, labels]

    def _arguments(
        self, node: Node, labels: Labels, takes_products: bool
    ) -> Sequence[Labels] | None:
        """The labels of its arguments, or None if the task is to read it as an array."""
        if node in self._lazy.cuts and node is not self._root:
            return None
        if node.op == "axes":
            along = dict(zip(node.detail, labels, strict=True))
            return [tuple(map(along.get, range(node.args[0].ndim)))]
        if _is_inlined(node):
            return [labels[node.ndim - arg.ndim :] for arg in node.args]
        if _is_product(node):
            if not takes_products or (not self._splits and node in self._lazy.deep):
                return None
            (a, b), (*batch, row, column) = node.args, labels
            self.depth = self._label(a.shape[-1], is_whole=not self._splits)
            return [(*batch, row, self.depth)[-a.ndim :], (*batch, self.depth, column)[-b.ndim :]]
        is_read = node.op in ("input", "constant", "position", "slice", "reshape", "tied")
        is_state = node.op == "reduce" and node.detail.kind != "take" and not node.detail.block
        if is_read or is_state or node is not self._root or not takes_products:
            return None
        return self._in_one_piece(node, labels)

    def _in_one_piece(self, node: Node, labels: Labels) -> list[Labels]:
        """For all else, a task has its axes whole, but for those along which nothing mixes."""
        free: range | list[int] = []
        if node.op == "scan" or (node.op == "reduce" and node.detail.kind == "take"):
            free = [axis for axis in range(node.ndim) if axis != node.detail.axis]
        elif node.op == "conv" and node.detail.kind != "weight":
            free = [0]
        self._whole.update(label for axis, label in enumerate(labels) if axis not in free)
        sharing = node.args if node.op == "reduce" else node.args[:1]
        if node.op == "scan":
            sharing = node.args[: node.detail.operands]
        return [
            tuple(
                labels[axis]
                if axis in free and arg in sharing
                else self._label(size, is_whole=True)
                for axis, size in enumerate(arg.shape)
            )
            for arg in node.args
        ]
