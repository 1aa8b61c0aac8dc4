"""Products whose weights are a softmax. Their gradients need no further reduction along its axis.

With `y = p @ v` and `p = softmax(s)`, the gradient of `s` is `p * (g @ v.T - (g * y).sum())`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gemmsmith.graph import dtypes, reductions, states, views
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import Node, constant, with_args


class Softmax(NamedTuple):
    scores: Node
    axis: int

    def statistics(self) -> tuple[Node, Node]:
        """What to take off each score, and the factor for its exponential.

        Both are zero where all the scores are minus infinity, so that such a row has no weights.
        """
        dtype = dtypes.carried(self.scores.dtype)
        peak, total = states.reduce("logsumexp", self.scores, self.axis)
        is_empty, zero = apply(np.equal, peak, -math.inf), constant(0, dtype)
        factor = apply(np.reciprocal, convert(total, dtype))
        return where(is_empty, zero, convert(peak, dtype)), where(is_empty, zero, factor)

    def weights(self) -> Node:
        shift, factor = (convert(x, self.scores.dtype) for x in self.statistics())
        return apply(np.multiply, apply(np.exp, apply(np.subtract, self.scores, shift)), factor)


class WeightedMean(NamedTuple):
    """One operand of a `product` is a softmax, behind the casts and views of a `path`."""

    product: Node
    side: int
    path: list[Node]  # from the operand down
    softmax: Softmax

    def operand(self, is_rounded: bool) -> Node:
        """The weights, from the statistics."""
        x = self.softmax.weights()
        for step in reversed(self.path):
            is_skipped = step.op == "round" and not is_rounded
            x = convert(x, step.dtype) if is_skipped else with_args(step, [x])
        return x

    def factors(self) -> Node:
        """The softmax's, with the operand's axes."""
        _, x = self.softmax.statistics()
        for step in reversed(self.path):
            if step.op == "axes":
                x = views.rearrange(x, step.detail)
            elif step.op == "reshape":
                whole = views.broadcast_to(x, (*step.args[0].shape[:-2], *x.shape[-2:]))
                x = views.reshape(whole, (*step.shape[:-2], *x.shape[-2:]))
        return x


def as_weighted_mean(y: Node) -> WeightedMean | None:
    """The division by the weights' total may come before the product or after it."""
    product = y.args[0] if y.op == "divide" else y
    if product.op != "matmul" or product.detail.cut or not dtypes.is_float(y.dtype):
        return None
    for side in (0, 1) if y is product else (0,):
        x, path = product.args[side], []
        axis = x.ndim - 1 - side
        while axis is not None and (_is_cast(x) or (y is product and _is_plain_view(x, axis))):
            path.append(x)
            axis = x.detail[axis] if x.op == "axes" else axis - x.ndim + x.args[0].ndim
            x = x.args[0]
        if axis is None or x.shape[axis] < 2 or x.shape[axis] != product.args[0].shape[-1]:
            continue
        if y is not product:
            scores = _normalised(x, y.args[1], axis)
        elif x.op == "divide":
            scores = _normalised(x.args[0], x.args[1], axis)
        else:
            scores = _less_logsumexp(x, axis)
        if scores is not None:
            return WeightedMean(product, side, path, Softmax(scores, axis))
    return None


def _is_plain_view(x: Node, axis: int) -> bool:
    """A transpose, or a reshape of the batch that `axis` is no part of."""
    if x.op != "reshape":
        return x.op == "axes"
    is_of_batch = x.ndim > 1 and x.shape[-2:] == x.args[0].shape[-2:]
    return is_of_batch and axis >= x.ndim - 2


def _is_cast(x: Node) -> bool:
    return x.op in ("cast", "round") and all(dtypes.is_float(y.dtype) for y in (x, *x.args))


def _normalised(powers: Node, total: Node, axis: int) -> Node | None:
    total = total.args[0] if total.op == "cast" and _is_cast(total) else total
    is_sum = total.op == "reduce" and total.detail[:2] == ("sum", axis) and total.args[0] is powers
    return _unshifted(powers.args[0], axis) if is_sum and powers.op == "exp" else None


def _less_logsumexp(x: Node, axis: int) -> Node | None:
    if x.op != "exp" or x.args[0].op != "subtract" or _unshifted(x.args[0], axis) is None:
        return None
    scores, shift = x.args[0].args
    is_own = shift is reductions.logsumexp(scores, axis, keepdims=True)
    return _unshifted(x.args[0], axis) if is_own else None


def _unshifted(x: Node, axis: int) -> Node | None:
    """Without what was taken off all the scores alike. None if nothing was."""
    found = None
    while x.op == "subtract" and x.args[0].shape == x.shape:
        shift, place = x.args[1], axis - x.ndim
        if shift.ndim < -place or shift.shape[place] != 1:
            break
        x = found = x.args[0]
    return found
