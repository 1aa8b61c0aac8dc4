"""Evaluates a graph with NumPy: the oracle that kernels are tested against."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any, TypeAlias

import numpy as np

from gemmsmith.graph import distances
from gemmsmith.graph.dtypes import carried, rank
from gemmsmith.graph.nodes import Node, in_order, value_of
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.graph.scan_reference import by_segments
from gemmsmith.graph.states import REDUCTIONS, Reduce

Array: TypeAlias = np.ndarray[Any, Any]


def evaluate(results: Sequence[Node], arrays: Sequence[Any]) -> list[Array]:
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in in_order(results):
            args = [values[arg] for arg in node.args]
            value = arrays[node.detail] if node.op == "input" else _compute(node, *args)
            values[node] = np.asarray(value).astype(carried(node.dtype), copy=False)
        return [values[result].astype(result.dtype, order="C") for result in results]


def _compute(node: Node, *args: Array) -> Any:
    match node.op:
        case "constant":
            return value_of(node)
        case "position":
            along = [-1 if axis == node.detail else 1 for axis in range(node.ndim)]
            return np.broadcast_to(np.arange(node.shape[node.detail]).reshape(along), node.shape)
        case "axes":
            kept = [axis for axis in node.detail if axis is not None]
            dropped = [axis for axis in range(args[0].ndim) if axis not in kept]
            shape = [1 if axis is None else args[0].shape[axis] for axis in node.detail]
            return np.broadcast_to(args[0].transpose(kept + dropped).reshape(shape), node.shape)
        case "slice":
            return _part(args[0], node.detail, node.shape)
        case "assemble":
            whole = np.zeros(node.shape, args[0].dtype)
            for piece, steps in zip(args, node.detail, strict=True):
                _part(whole, steps, piece.shape)[...] = piece
            return whole
        case "reshape":
            return args[0].reshape(node.shape)
        case "matmul":
            return _product(node, *args)
        case "conv":
            a, b = (arg.astype(carried(node.dtype), copy=False) for arg in args[:2])
            return _tap_by_tap(node, a, b)
        case "repeat":
            ends = [*args[1].tolist()[:-1], node.shape[node.detail]][: args[1].size]
            sizes = [stop - start for start, stop in pairwise([0, *ends])]
            return np.repeat(args[0], sizes, node.detail)
        case "indexed":
            return args[0].take(args[1].astype(np.int64), node.detail, mode="wrap")
        case "scattered":
            total = args[2].astype(
                np.result_type(args[2], np.float64 if rank(node.dtype) else bool)
            )
            key: Any = (*[slice(None)] * node.detail, args[1].astype(np.int64))
            np.add.at(total, key, args[0])
            return total.astype(node.dtype)
        case "sorted":
            return node.detail.reference(args[0])
        case "distance":
            return distances.reference(*args)
        case "complex":
            return np.ascontiguousarray(np.stack(args, axis=-1)).view(node.dtype)[..., 0]
        case "reduce":
            return _reduced(node.detail, *args)
        case "scan":
            return by_segments(node, *args)
        case "spread":
            _, axis, size, _, block = node.detail
            return args[0].take(np.arange(size) // block, axis)
        case "dequantize":
            return node.detail.reference(node.shape, carried(node.dtype), *args)
        case "encode":
            return node.detail.reference_codes(args[0])
        case "decode":
            return node.detail.reference(args[0])
        case "checked":
            node.detail.run(args[0])
            return args[0]
        case "cast":
            return args[0] if node.dtype.kind in "bc" else args[0].real
        case "detach" | "tied":
            return args[0]
        case "round":
            return args[0].astype(node.dtype)
        case "where" | "real" | "imag":
            return getattr(np, node.op)(*args)
    operation = OPERATIONS[node.op]
    if not operation.ufunc and rank(node.dtype):
        args = tuple(arg.astype(np.float64) for arg in args)
    return operation.reference(*args)


def _part(x: Array, steps: Sequence[tuple[int, int]], shape: Sequence[int]) -> Array:
    onwards = x[tuple(slice(start, None, step) for start, step in steps)]
    return onwards[tuple(map(slice, shape))]


def _product(node: Node, a: Array, b: Array, *ends: Array) -> Any:
    """BLAS multiplies a complex result by 1 + 0j, which turns its infinities into NaN."""

    def times(a: Array, b: Array, dtype: Any) -> Any:
        a, b = (x.astype(dtype, copy=False) for x in (a, b))
        return _in_groups(node, a, b, *ends) if ends else np.matmul(a, b)

    result = times(a, b, carried(node.dtype))
    if node.dtype.kind != "c" or np.isfinite(result).all():
        return result
    result[...] = 0
    planes = ([x.real, x.imag] if x.dtype.kind == "c" else [x] for x in (a, b))
    for (i, x), (j, y) in product(*map(enumerate, planes)):
        plane, term = result.real if i == j else result.imag, times(x, y, result.real.dtype).real
        plane += -term if i and j else term
    return result


def _in_groups(product: Node, a: Array, b: Array, ends: Array) -> Array:
    result = np.zeros(product.shape, a.dtype)
    for group, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if product.detail.cut == "rows":
            result[start:stop] = a[start:stop] @ b[group]
        else:
            result[group] = a[..., start:stop] @ b[..., start:stop, :]
    return result


def _tap_by_tap(conv: Node, a: Array, b: Array) -> Array:
    """Each tap of a filter multiplies a strided part of the image. Padding takes no part."""
    kind, slides, groups, *_ = conv.detail
    result = np.zeros(conv.shape, a.dtype)
    x, w, y = {"forward": (a, b, result), "input": (result, b, a), "weight": (a, result, b)}[kind]
    x, y = (image.reshape(len(image), groups, -1, *image.shape[2:]) for image in (x, y))
    w = w.reshape(groups, -1, *w.shape[1:])
    for tap in np.ndindex(w.shape[3:]):
        inputs: list[Any] = [...]
        outputs: list[Any] = [...]
        for t, size, (_, count, stride, dilation, before) in zip(
            tap, x.shape[3:], slides, strict=True
        ):
            shift = t * dilation - before
            first = max(-(shift // stride), 0)
            stop = max(min(-((shift - size) // stride), count), first)
            outputs.append(slice(first, stop))
            inputs.append(slice(first * stride + shift, stop * stride + shift, stride))
        seen, weights, made = x[tuple(inputs)], w[(..., *tap)], y[tuple(outputs)]
        if kind == "forward":
            made += np.einsum("ngc...,goc->ngo...", seen, weights, optimize=True)
        elif kind == "input":
            seen += np.einsum("ngo...,goc->ngc...", made, weights, optimize=True)
        else:
            weights += np.einsum("ngo...,ngc...->...goc", made, seen).sum(tuple(range(len(tap))))
    return result


def _reduced(how: Reduce, x: Array, *indices: Array) -> Any:
    if how.block and how.kind in ("max", "min"):
        extreme = np.maximum if how.kind == "max" else np.minimum
        return extreme.reduceat(x, np.arange(0, x.shape[how.axis], how.block), how.axis)
    kind = REDUCTIONS[how.kind]
    if kind.rounds and rank(x.dtype):
        x = x.astype(np.promote_types(x.dtype, np.float64), copy=False)
    return kind.reference(x, how.axis, how.size, *indices)[how.field]
