"""Moves what depends on a whole row out of a second product, so that keys can go by only once.

For any shift and factor that are the same along a row, and the row's `peak`:

    (factor * exp(s - shift)) @ v = factor * exp(peak - shift) * (exp(s - peak) @ v)

and likewise for a sum. Each way to write a softmax or a logsumexp is a case of this.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import Node, constant, node, substituted, with_args
from gemmsmith.schedule.chains.frames import Frame, SecondProduct, number_of


@dataclass(frozen=True)
class _Form:
    """`core` less the shifts, or the exponential of that; then times or over each factor."""

    core: Node
    shifts: tuple[Node, ...] = ()
    is_exponential: bool = False
    factors: tuple[tuple[np.ufunc, Node], ...] = ()


@dataclass(frozen=True)
class Scale:
    """A factor that a `step` applied, by the number at this `place` among its arguments."""

    factor: float = 1.0
    step: Node | None = None
    place: int = 0

    def applied(self, peak: Node) -> Node:
        """With the step's own rounding, since other kernels subtract it from their own scores.

        At -1e9, a difference in the last bit would be a factor of e^64.
        """
        if (step := self.step) is None:
            return peak
        args = [convert(peak, step.dtype)]
        args.insert(self.place, step.args[self.place])
        return convert(node(step.op, args, peak.shape, step.dtype, step.detail), peak.dtype)


@dataclass(frozen=True)
class Weights:
    """How a chain multiplies by a product's weights, and which of the reductions it serves."""

    frame: Frame
    form: _Form
    statistics: Mapping[Node, _Form] = field(default_factory=dict)

    @property
    def tile(self) -> Node:
        return self.form.core

    @property
    def is_online(self) -> bool:
        return self.form.is_exponential

    def finish(self, sums: Node, peak: Node, total: Node) -> tuple[Node, dict[Node, Node]]:
        """The product and the reductions, from what a chain computes."""
        frame, dtype = self.frame, sums.dtype
        known: dict[Node, Node] = {}

        def resolved(x: Node) -> Node:
            (found,) = substituted([x], known, lambda y: y in frame.leaves or y.op == "reduce")
            return convert(found, dtype)

        def shifted(form: _Form) -> Node:
            value = peak
            for shift in form.shifts:
                value = apply(np.subtract, value, resolved(shift))
            return value

        def scaled(value: Node, form: _Form) -> Node:
            steps = [(ufunc, resolved(other)) for ufunc, other in form.factors]
            if form.is_exponential:
                factor = apply(np.exp, shifted(form))
                for ufunc, other in steps:
                    factor = apply(ufunc, factor, other)
                steps = [(np.multiply, factor)]
            for ufunc, other in steps:
                value = apply(ufunc, value, other)
            return value

        found = {}
        for x, form in self.statistics.items():
            value = scaled(total, form) if x.detail.kind == "sum" else shifted(form)
            if x.detail.field:
                value = where(apply(np.isfinite, value), total, constant(1, dtype))
            found[x] = known[frame.reduction(x)] = convert(value, x.dtype)
        return scaled(sums, self.form), found


def weights_of(frame: Frame, product: SecondProduct, levels: Mapping[Node, int]) -> Weights:
    """Online if it can be; or else with its own total taken outside; or else as it is."""
    along = [x for x in frame.middle.reductions if frame.reduced_axis(x) == frame.keys]
    operand = product.original.args[product.original.args[0] in frame.middle.members]
    # The chain cannot give a reduction that its other operand may need first.
    along = [x for x in along if levels[x] > levels[operand]]
    for is_online in (True, False):
        form = _factored(frame, product.weights, is_online)
        forms = {x: _reduced(frame, frame.reduction(x), is_online) for x in along}
        served = {
            x: own
            for x, own in forms.items()
            if own
            and own.core is form.core
            and own.is_exponential == (is_online and x.detail.kind == "sum")
        }
        has_peak = any(x.detail.kind != "sum" for x in served)
        if served and has_peak == is_online == form.is_exponential:
            return Weights(frame, form, served)
    return Weights(frame, _without_number(frame, product.weights))


def _without_number(frame: Frame, weights: Node) -> _Form:
    """A last constant factor costs less after the product. In float16 it may guard the range."""
    is_rounded = weights.op == "round" and weights.dtype.name == "bfloat16"
    inner = weights.args[0] if is_rounded and not frame.is_read(weights) else weights
    core, scale = _scaled(frame, inner)
    if scale.factor == 1 or core.shape != weights.shape:
        return _Form(weights)
    return _Form(core, factors=((np.multiply, constant(scale.factor, carried(inner.dtype))),))


def _reduced(frame: Frame, reduction: Node, is_online: bool) -> _Form | None:
    if reduction.detail.kind == "sum":
        return _factored(frame, reduction.args[0], is_online)
    has_peak = is_online and reduction.detail.kind in ("max", "logsumexp")
    return _Form(*_unshifted(frame, reduction.args[0])) if has_peak else None


def _factored(frame: Frame, x: Node, is_online: bool) -> _Form:
    """Only weights of at most 1 are sure to fit float16 without their factors."""
    factors: list[tuple[np.ufunc, Node]] = []
    while not frame.is_read(x):
        rows = [i for i, arg in enumerate(x.args) if _is_along_rows(arg)]
        if _is_copy(x):
            if x.op == "round" and x.dtype == dtypes.FLOAT16 and not is_online:
                return _Form(x.args[0], factors=tuple(factors))
            x = x.args[0]
        elif (x.op, rows) in (("multiply", [0]), ("multiply", [1]), ("divide", [1])):
            if not (is_online or _is_statistic(frame, x.args[rows[0]])):
                break
            factors.insert(0, (getattr(np, x.op), x.args[rows[0]]))
            x = x.args[1 - rows[0]]
        elif x.op == "exp" and is_online:
            return _Form(*_unshifted(frame, x.args[0]), True, tuple(factors))
        else:
            break
    return _Form(x, factors=tuple(factors))


def _unshifted(frame: Frame, x: Node) -> tuple[Node, tuple[Node, ...]]:
    shifts: list[Node] = []
    while not frame.is_read(x):
        if x.op == "subtract" and _is_statistic(frame, x.args[1]):
            shifts.insert(0, x.args[1])
        elif not _is_copy(x) or x.op == "round" or _is_narrowing(x):
            break
        x = x.args[0]
    return x, tuple(shifts)


def _is_copy(x: Node) -> bool:
    """Whether it changes at most a float's precision. Eight bits are too few to pass over."""
    is_float = all(dtypes.is_float(y.dtype) and y.dtype.itemsize > 1 for y in (x, *x.args))
    return x.op in ("cast", "round", "detach") and is_float


def _is_narrowing(x: Node) -> bool:
    return carried(x.dtype).itemsize < carried(x.args[0].dtype).itemsize


def _is_along_rows(x: Node) -> bool:
    return x.shape[-1:] in ((), (1,))


def _is_statistic(frame: Frame, x: Node) -> bool:
    return _is_along_rows(x) and x in frame.sources and x not in frame.leaves


def without_scale(frame: Frame, scores: Node) -> tuple[Node, Scale]:
    """Scores less a last positive factor, which the exponential can apply at no cost."""
    fills = [number_of(x) for x in scores.args[1:]]
    if frame.is_read(scores) or scores.op != "where" or -math.inf not in fills:
        return _scaled(frame, scores)
    kept = 2 - fills.index(-math.inf)
    inner, scale = without_scale(frame, scores.args[kept])
    return with_args(scores, (inner if i == kept else x for i, x in enumerate(scores.args))), scale


def _scaled(frame: Frame, x: Node) -> tuple[Node, Scale]:
    """As something times a positive number of moderate size."""
    for op, place in () if frame.is_read(x) else (("multiply", 1), ("multiply", 0), ("divide", 1)):
        if x.op == op and 2**-20 < (number := number_of(x.args[place]) or 0) < 2**20:
            return x.args[1 - place], Scale(1 / number if op == "divide" else number, x, place)
    return x, Scale()
