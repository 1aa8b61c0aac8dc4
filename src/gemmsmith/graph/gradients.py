"""Reverse-mode differentiation of a graph, as more graph. Complex values follow PyTorch's rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.graph import (
    coordinates,
    distances,
    dtypes,
    indexing,
    products,
    scans,
    states,
    tracing,
    views,
)
from gemmsmith.graph.dtypes import BOOL, INT64
from gemmsmith.graph.elementwise import convert, real
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.nodes import Node, constant, in_order, is_symbolic, node
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.graph.products import Product
from gemmsmith.graph.rounding import rounded
from gemmsmith.graph.scan_gradients import of_scan
from gemmsmith.graph.softmaxes import WeightedMean, as_weighted_mean
from gemmsmith.graph.traced import Traced

_MOST_COMPARED = 32
"""Up to this many indices in a row are compared with every column. Unlike a scatter, that fuses."""


def detached(x: Node) -> Node:
    """The same values, through which no gradient passes."""
    return node("detach", [x], x.shape, x.dtype) if dtypes.rank(x.dtype) else x


@lru_cache(maxsize=256)
def sources(results: tuple[Node, ...]) -> list[frozenset[Node]]:
    """For each result, the inputs that its gradient reaches."""
    found = _sources(in_order(results))
    return [found[result] for result in results]


def _sources(order: Sequence[Node]) -> dict[Node, frozenset[Node]]:
    found: dict[Node, frozenset[Node]] = {}
    for current in order:
        is_cut = not dtypes.rank(current.dtype) or current.op == "detach"
        own = frozenset([current] if current.op == "input" else [])
        found[current] = frozenset() if is_cut else own.union(*map(found.__getitem__, current.args))
    return found


def pulled_back(
    results: Sequence[Node], gradients: Sequence[Node | None], wanted: Sequence[Node]
) -> list[Node]:
    """The gradients of the `wanted` inputs, from those of the results. Call it while tracing."""
    order = in_order(results)
    active = {node for node, own in _sources(order).items() if not own.isdisjoint(wanted)}
    active.update(wanted)
    totals: dict[Node, Any] = {}

    def add(x: Node, gradient: Any) -> None:
        fitted = _fitted(gradient, x)
        totals[x] = totals[x] + fitted if x in totals else fitted

    for result, gradient in zip(results, gradients, strict=True):
        if gradient is not None and result in active:
            add(result, Traced(gradient))
    for current in reversed(order):
        if current in totals and (mean := as_weighted_mean(current)):
            for source, gradient in _of_weighted_mean(current, mean, totals[current]):
                if source in active:
                    add(source, gradient)
            continue
        is_flat = current.op in OPERATIONS and not OPERATIONS[current.op].derivatives
        is_flat |= current.op == "reduce" and current.detail[::3] == ("logsumexp", 0)  # its peak
        for position, arg in enumerate(current.args):
            if current in totals and arg in active and not is_flat:
                add(arg, _rule(current, position, totals[current]))
    zero = np.zeros_like
    return [convert(totals.get(x, zero(Traced(x))).node, x.dtype) for x in wanted]


def _fitted(gradient: Any, x: Node) -> Any:
    """The gradient in the dtype of `x`, summed over the axes along which `x` was broadcast."""
    extra = max(gradient.ndim - x.ndim, 0)
    sizes = zip(range(gradient.ndim - 1, -1, -1), reversed(x.shape), strict=False)
    axes = (*range(extra), *(i for i, size in sizes if size == 1 != gradient.shape[i]))
    if axes:
        gradient = gradient.sum(axes, keepdims=True)[(0,) * extra]
    value = gradient.node if x.dtype.kind == "c" else real(gradient.node)
    return Traced(views.broadcast_to(convert(value, x.dtype), x.shape))


def _conjugated(x: Any) -> Any:
    return x.conjugate() if np.iscomplexobj(x) else x


def _rule(y: Node, position: int, g: Any) -> Any:
    args: list[Any] = [Traced(arg) for arg in y.args]
    match y.op:
        case "where":
            return np.where(args[0], g, 0) if position == 1 else np.where(args[0], 0, g)
        case "conjugate":
            return _conjugated(g)
        case "cast" | "round" | "real":
            return g
        case "imag":
            return g * _conjugated(-1j)
        case "complex":
            return g.imag if position else g.real
        case "axes":
            kept = tuple(i for i, source in enumerate(y.detail) if source is not None)
            summed = (
                g.sum(tuple(set(range(y.ndim)) - {*kept}), keepdims=True)
                if len(kept) < y.ndim
                else g
            )
            places = (y.detail.index(i) if i in y.detail else None for i in range(args[0].ndim))
            return Traced(views.rearrange(summed.node, places))
        case "slice":
            return Traced(node("assemble", [g.node], args[0].shape, g.dtype, (y.detail,)))
        case "tied":
            return Traced(views.filled(0, args[position].shape, g.dtype, g.node)) if position else g
        case "assemble":
            return Traced(
                node("slice", [g.node], args[position].shape, g.dtype, y.detail[position])
            )
        case "reshape":
            return g.reshape(args[0].shape)
        case "matmul":
            return Traced(_of_product(y, position, g.node, _conjugated(args[1 - position]).node))
        case "indexed":
            zeros = views.broadcast_to(constant(0, g.dtype), args[0].shape)
            return Traced(indexing.added(zeros, y.args[1], g.node, y.detail))
        case "scattered":
            return g if position else Traced(indexing.take(g.node, y.args[1], y.detail))
        case "distance":
            return distances.gradient(position, g, *args)
        case "conv":
            return Traced(_of_convolution(y, position, g, _conjugated(args[1 - position])))
        case "repeat":
            ends = _over_padding(y.args[1], y.shape[y.detail])
            return Traced(scans.scan(g.node, y.detail, ends, g.dtype, scans.Scan(totals=True)))
        case "scan":
            return of_scan(y, position, g)
        case "reduce" if not y.detail.block:
            return _of_reduction(y, g, *args)
        case op if op in OPERATIONS:
            derivative = OPERATIONS[op].derivatives[position](Traced(y), *args)
            if getattr(derivative, "dtype", None) == BOOL:
                return np.where(derivative, g, 0)
            return g if type(derivative) is int and derivative == 1 else g * _conjugated(derivative)
    raise refusal(
        "the backward pass of gs.quantize: quantising has no gradient",
        "Detach what is quantised, or make the call under torch.no_grad().",
    )


def _of_product(y: Node, position: int, g: Node, other: Node) -> Node:
    how, transposed = Product(algorithm=y.detail.algorithm), views.swapaxes(other, -2, -1)
    if position and not y.detail.cut and y.args[1].ndim == 2 < g.ndim:  # the batch becomes K
        rows = math.prod(g.shape[:-1])
        transposed = views.transpose(views.reshape(other, (rows, other.shape[-1])))
        g = views.reshape(g, (rows, g.shape[-1]))
    left, right = (transposed, g) if position else (g, transposed)
    if y.detail.cut:
        return products.ragged_matmul(left, right, y.args[2], y.dtype, how, may_pad=True)
    return products.matmul(left, right, y.dtype, how)


def _of_weighted_mean(y: Node, mean: WeightedMean, g: Any) -> list[tuple[Node, Any]]:
    """The scores and the values, with their gradients. A row with no weights adds nothing."""
    product, side, path, softmax = mean
    values, g = product.args[1 - side], Traced(rounded(convert(g.node, product.dtype)))
    of_values = _of_product(product, 1 - side, g.node, mean.operand(is_rounded=True))
    factors: Any = Traced(mean.factors())
    expected = np.where(factors == 0, 0, (g * Traced(y)).sum(-1 - side, keepdims=True))
    excess = Traced(_of_product(product, side, g.node, values)) - expected
    of_scores = _fitted(Traced(mean.operand(is_rounded=False)) * excess, product.args[side])
    for step in path:
        of_scores = _fitted(_rule(step, 0, of_scores), step.args[0])
    return [(softmax.scores, of_scores), (values, Traced(of_values))]


def _over_padding(ends: Node, length: int) -> Node:
    """With the last at `length`, since `per_group` gives any padding the last group's values."""
    if not tracing.may_be_padded(ends):
        return ends
    is_last: Any = Traced(constant(np.arange(ends.size) == ends.size - 1, BOOL))
    last = node("size", [], (), INT64, length) if is_symbolic(length) else constant(length, INT64)
    stretched: Any = np.where(is_last, Traced(last), Traced(convert(ends, INT64)))
    return stretched.node  # type: ignore[no-any-return]


def _of_convolution(y: Node, position: int, g: Any, other: Any) -> Node:
    """The gradient of each of image, filter and output follows from the other two."""
    roles = {"forward": "xwy", "input": "ywx", "weight": "xyw"}
    own = roles[y.detail.kind]
    known = {own[2]: g.node, own[1 - position]: other.node}
    kind = next(kind for kind, order in roles.items() if order[2] == own[position])
    args, detail = (
        [known[role] for role in roles[kind][:2]],
        y.detail._replace(kind=kind, split_k=None),
    )
    return node("conv", args, y.args[position].shape, y.dtype, detail)


def _of_reduction(y: Node, g: Any, x: Any, *indices: Any) -> Any:
    kind, axis, _, field, _ = y.detail
    state: list[Any] = [Traced(each) for each in states.fields_of(y)]
    if rule := states.REDUCTIONS[kind].gradient:
        return rule(g, x, state, field, axis)
    if kind == "scatter":
        return Traced(states.take(g.node, indices[0].node, axis))
    return _scattered(g, indices[0] if indices else state[1], axis, x.shape[axis])


def _scattered(g: Any, indices: Any, axis: int, length: int) -> Any:
    """For each place along an axis of this length, the total of the values that came from it."""
    if g.shape[axis] > _MOST_COMPARED:
        return Traced(states.scatter(g.node, indices.node, axis, length))
    columns = Traced(coordinates.along((length, *[1] * (g.ndim - 1 - axis)), 0))
    if g.shape[axis] == 1:
        return np.where(indices == columns, g, 0)
    chosen = np.moveaxis(indices, axis, 0)
    spread = (np.expand_dims(each, axis + 1) for each in (chosen, np.moveaxis(g, axis, 0)))
    return np.where(next(spread) == columns, next(spread), 0).sum(0)
