"""Spares a chunk the pass that turns its scores into a softmax, if each row has a label.

That pass waits for the row's peak. The label's score is known beforehand, and is near enough for
bfloat16's range. So the first product stores `exp(scores - reference)` at once, and each row's
factor goes to the other operands and the results. The label's weight has another form, and is
added by itself. If some row's values leave their range, the first product runs again, from peaks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gemmsmith.graph import indexing, products, states, views
from gemmsmith.graph.dtypes import FLOAT32, FLOAT64, INT32, carried
from gemmsmith.graph.elementwise import apply, broadcast, convert, where
from gemmsmith.graph.nodes import Node, constant, in_order, node, substituted, with_args
from gemmsmith.graph.rounding import rounded
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.operators import APPROXIMATE, FLUSHED
from gemmsmith.schedule.chains.frames import number_of
from gemmsmith.schedule.chains.stages import Stages

_LEAD = 20
"""The reference is so far above the label's score, which is never above the peak."""

_REACH = 50
"""A peak may be so far above the reference. Sums and factors then stay well within range."""

_LARGEST_FACTOR = 2.0**90
"""Between this and its reciprocal, a row's factor leaves room for the operand that it scales."""

_KEYS_FOR_A_ROW = 4
"""Rows that share a label are added by a product with a square matrix, which must stay small."""

_LINE = 64
"""Rows of weights start at multiples of so many, which suits TMA for any number of keys."""

_add, _subtract, _multiply = (partial(apply, x) for x in (np.add, np.subtract, np.multiply))
_is_up_to = partial(apply, np.less_equal)


class _Unscaled(NamedTuple):
    """The weights are `tile * factor`, but for the label's `weight`. There the tile is zero."""

    tile: Node
    factor: Node
    weight: Node
    peak: Node
    total: Node


@dataclass(frozen=True)
class Labelled:
    """But at the labels, `weights` is the product of the `factors`, of which one is `power`.

    That is `exp(scores - peak)`. The others that have keys need no reduction.
    """

    first: Node
    scores: Node
    take: Node
    weights: Node
    power: Node
    factors: Sequence[Node]
    seconds: Sequence[Node]

    @property
    def label(self) -> Node:
        return self.take.args[1]

    @property
    def state(self) -> list[Node]:
        return states.reduce("logsumexp", self.scores, 1)

    @classmethod
    def find(cls, outputs: Sequence[Node]) -> Labelled | None:
        seconds = [x for x in outputs if x.op == "matmul"]
        tiles = {x.args[0].args[0] if x.args[0].op == "axes" else x.args[0] for x in seconds}
        order = in_order([*tiles, *(x for x in outputs if x.op != "matmul")])
        firsts, reductions = ([x for x in order if x.op == op] for op in ("matmul", "reduce"))
        takes = [x for x in reductions if x.detail.kind == "take"]
        scores = {x.args[0] for x in reductions if x.detail.kind == "logsumexp"}
        if not len(tiles) == len(firsts) == len(takes) == len(scores) == 1:
            return None
        (weights,), (first,), (take,), (score,) = tiles, firsts, takes, scores
        suits = weights.dtype.name == "bfloat16" and weights.ndim == 2 and weights.shape[0] > 1
        if not suits or any(carried(x.dtype) != FLOAT32 for x in (score, first, *first.args)):
            return None
        if _KEYS_FOR_A_ROW * weights.shape[0] > weights.shape[1] and any(
            x.args[0] is not weights for x in seconds
        ):
            return None
        peak, _ = state = states.reduce("logsumexp", score, 1)
        if (
            take.args[1].op != "input"
            or take.detail.axis != 1
            or not {take, *state}.issuperset(reductions)
        ):
            return None
        factors = _factors(weights, take.args[1])
        powers = [x for x in factors if x.op == "exp" and x.args[0] is _subtract(score, peak)]
        early = [score, take.args[0], *(x for x in factors if _has_keys(x) and x not in powers)]
        if len(powers) != 1 or any(x.op == "reduce" for x in in_order(early)):
            return None
        return cls(first, score, take, weights, powers[0], factors, seconds)

    def without_pass(self, stages: Stages, targets: Mapping[Node, Layout]) -> dict[Node, Layout]:
        """Store the targets that are reductions. Gives the others, which are then only products."""
        a, b = self.first.args[0], self._rows(self.first.args[1], 1)
        (picked,) = states.reduce("sum", _multiply(convert(a, FLOAT32), convert(b, FLOAT32)), 1)
        known = {self.first: convert(picked, self.first.dtype)}
        own = convert(self._at_label(self.scores, known), FLOAT32)
        taken = self._at_label(self.take.args[0], known)
        known[self.first], reference, known[self.take] = stages.store(
            [known[self.first], _add(own, _LEAD), taken], [None, None, targets.get(self.take)]
        )

        values, is_near = self._from_reference(reference, known)
        (is_any_far,) = states.reduce("max", apply(np.invert, is_near), 0)
        nearer, guard = where(is_near, reference, values.peak), stages.room_for(is_any_far)
        places = [
            stages.room_for(values.tile, _LINE),
            *map(stages.room_for, (values.factor, values.weight)),
            *(targets.get(x) or stages.room_for(x) for x in self.state),
        ]
        *_, nearer, _ = stages.store([*values, nearer, is_any_far], [*places, None, guard])
        values, _ = self._from_reference(nearer, known)
        unscaled = _Unscaled(*stages.store(values, places, guard))

        made = {x: self._second(stages, x, unscaled) for x in self.seconds}
        rest = {x: target for x, target in targets.items() if x.op != "reduce"}
        return dict(zip(substituted(rest, made, lambda _: False), rest.values(), strict=True))

    def _from_reference(
        self, reference: Node, known: Mapping[Node, Node]
    ) -> tuple[_Unscaled, Node]:
        """Also gives whether each row's values are within range."""
        scores, own = (
            convert(x, FLOAT32) for x in (self.scores, self._at_label(self.scores, known))
        )
        keys = node("position", (), (1, scores.shape[1]), INT32, 1)
        is_label = apply(np.equal, convert(self.label, INT32), keys)
        # The product's score for the label may round otherwise than `own`, so it is no peak.
        scores = where(is_label, constant(-np.inf, FLOAT32), scores)
        how = FLUSHED if self.power.detail == APPROXIMATE else None
        power = node("exp", [_subtract(scores, reference)], scores.shape, FLOAT32, how)
        (others,), (peak,) = states.reduce("sum", power, 1), states.reduce("max", scores, 1)
        peak = apply(np.maximum, peak, own)
        scale = apply(np.exp, _subtract(reference, peak))
        total = _add(_multiply(others, scale), apply(np.exp, _subtract(own, peak)))
        total = where(apply(np.isfinite, peak), total, constant(1, FLOAT64))
        state = convert(peak, self.scores.dtype), total
        known = {**known, **dict(zip(self.state, state, strict=True))}
        tile, share = power, constant(1, FLOAT32)
        for x in (x for x in self.factors if x is not self.power):
            if _has_keys(x):
                tile = _multiply(tile, convert(x, FLOAT32))
            else:
                share = _multiply(share, convert(self._at_label(x, known), FLOAT32))
        tile = rounded(convert(tile, self.weights.dtype))
        size = apply(np.absolute, factor := _multiply(share, scale))
        fits = apply(
            np.logical_and, _is_up_to(1 / _LARGEST_FACTOR, size), _is_up_to(size, _LARGEST_FACTOR)
        )
        fits = apply(np.logical_or, fits, apply(np.equal, share, 0))
        fits = apply(np.logical_and, fits, _is_up_to(_subtract(peak, reference), _REACH))
        return _Unscaled(tile, factor, self._at_label(self.weights, known), peak, total), fits

    def _second(self, stages: Stages, y: Node, unscaled: _Unscaled) -> Node:
        (tile, factor, weight, *_), b = unscaled, y.args[1]
        if y.args[0] is self.weights:
            sums = _multiply(convert(with_args(y, [tile, b]), FLOAT32), factor)
            own = _multiply(convert(weight, FLOAT32), convert(self._rows(b, 0), FLOAT32))
        else:
            scaled = rounded(convert(_multiply(convert(b, FLOAT32), factor), b.dtype))
            sums = convert(with_args(y, [views.transpose(tile), scaled]), FLOAT32)
            own = self._scattered(stages, weight, b, keys=y.shape[0])
        return convert(_add(sums, own), y.dtype)

    def _scattered(self, stages: Stages, weight: Node, b: Node, keys: int) -> Node:
        """For each key, the weighted sum of the rows that it is the label of.

        It joins the product in its epilogue, since the two may nearly cancel.
        """
        is_alike = apply(np.equal, self.label, views.transpose(self.label))
        shares = convert(where(is_alike, views.transpose(weight), 0), weight.dtype)
        sums = convert(products.matmul(shares, b), FLOAT32)
        rows = stages.inverted(self.label, keys)
        found = indexing.take(sums, views.squeeze(rows, 1), 0)
        return where(apply(np.less, rows, 0), constant(0, FLOAT32), found)

    def _rows(self, x: Node, axis: int) -> Node:
        """A row for each label, from a matrix with the keys along this axis."""
        return indexing.take(views.moveaxis(x, axis, 0), views.squeeze(self.label, 1), 0)

    def _at_label(self, root: Node, known: Mapping[Node, Node]) -> Node:
        """Each row's value in its label's column."""
        new = dict(known)
        for x in in_order([root], stop=known.__contains__):
            if x in known:
                continue
            if x.op == "position":
                new[x] = convert(self.label, x.dtype)
            elif x.is_elementwise:
                args = [new[arg] for arg in x.args]
                new[x] = node(x.op, args, broadcast(*(y.shape for y in args)), x.dtype, x.detail)
            else:
                new[x] = states.take(x, self.label, 1) if _has_keys(x) else x
        return new[root]


def _factors(x: Node, label: Node) -> list[Node]:
    """Their product is `x` away from the labels, but for roundings."""
    if not _has_keys(x) or any(carried(arg.dtype) != FLOAT32 for arg in x.args):
        return [x]
    if x.op == "add":
        rest = [arg for arg in x.args if not _is_only_at(arg, label)]
        return _factors(rest[0], label) if len(rest) == 1 else [x]
    if x.op == "multiply" or (
        x.op in ("cast", "round") and x.dtype.name in ("float32", "bfloat16")
    ):
        parts = [factor for arg in x.args for factor in _factors(arg, label)]
        return parts if any(y.op == "exp" for y in parts) else [x]
    return [x]


def _is_only_at(x: Node, label: Node) -> bool:
    if x.op != "where" or x.args[0].op != "equal" or number_of(x.args[2]) != 0:
        return False
    return x.args[0].args[0] is label and x.args[0].args[1].op == "position"


def _has_keys(x: Node) -> bool:
    return x.shape[-1:] > (1,)
