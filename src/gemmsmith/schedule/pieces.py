"""Writes a node as pieces that are each plain element-wise work, with the views at the leaves."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from gemmsmith.graph import views
from gemmsmith.graph.elementwise import combine
from gemmsmith.graph.nodes import VIEWS, Node, constant, node, with_args
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.schedule import picks
from gemmsmith.schedule.adapters import SHARED
from gemmsmith.schedule.picks import Along, Cut, Fold, Pick, Run, Unfit, shape_of

_MOST_PIECES = 12
_DEEPEST = 48
_WORTH_A_TABLE = 1 << 18
"""For a result of this size, it is cheaper to store a table of sines than to repeat them."""

_MERGES = {"sum": "add", "max": "maximum", "min": "minimum"}
"""The reductions of a row that can be put together from those of its pieces."""


class _Part(NamedTuple):
    """Evenly spaced indices. A `range` would fix a size that may vary from call to call."""

    size: int
    start: int = 0
    step: int = 1

    def sliced(self, by: slice) -> _Part:
        first, step = by.start or 0, by.step or 1
        stop = self.size if by.stop is None else min(by.stop, self.size)
        return _Part(-((first - stop) // step), self.start + first * self.step, step * self.step)


Box = tuple[_Part, ...]


class Tracer:
    """Traces picks through a `region`, as far as its products. `part` gives a pick of one of them.

    What the region reads from outside is traced as far as a kernel would compute it on the spot.
    """

    def __init__(
        self, region: Container[Node], part: Callable[[Node, Pick], Node] = picks.viewed
    ) -> None:
        self._region, self._part = region, part
        self._known: dict[tuple[Node, Pick], Node] = {}
        self._size = 0

    def in_pieces(self, root: Node) -> Node:
        sizes, self._size = [[size] for size in root.shape], root.size
        while True:
            try:
                return views.reshape(self._assembled(root, sizes), root.shape)
            except Fold as fold:
                axis, number = _places(sizes)[fold.name]  # type: ignore[call-overload]
                outer, rest = divmod(sizes[axis][number], fold.inner)
                if rest or 1 in (outer, fold.inner):
                    raise Unfit from None
                sizes[axis][number : number + 1] = outer, fold.inner

    def _assembled(self, root: Node, sizes: Sequence[Sequence[int]]) -> Node:
        """`sizes` has the axes that each of the root's is split into. Runs are named by number."""
        places = _places(sizes)

        def trace(box: Box) -> Node:
            starts, runs = [0] * root.ndim, [list[Run]() for _ in sizes]
            for name, ((axis, number), part) in enumerate(zip(places, box, strict=True)):
                stride = math.prod(sizes[axis][number + 1 :])
                starts[axis] += part.start * stride
                runs[axis].append(Run(part.size, part.step * stride, name))
            pick = tuple(Along.of(start, *own) for start, own in zip(starts, runs, strict=True))
            return views.reshape(self._traced(root, pick, 0), tuple(part.size for part in box))

        shape = tuple(size for own in sizes for size in own)
        found = dict(_divided(tuple(map(_Part, shape)), range(len(shape)), trace))
        if len(found) == 1:
            return next(iter(found.values()))
        steps = tuple(tuple((part.start, part.step) for part in box) for box in found)
        return node("assemble", found.values(), shape, root.dtype, steps)

    def _traced(self, x: Node, pick: Pick, depth: int) -> Node:
        """The picked elements, with an axis for each run, and one of size 1 where there is none."""
        if (x, pick) not in self._known:
            if depth > _DEEPEST:
                raise Unfit
            trace = self._through if x in self._region else self._outside
            self._known[x, pick] = trace(x, pick, depth + 1)
        return self._known[x, pick]

    def _outside(self, x: Node, pick: Pick, depth: int) -> Node:
        is_slow = x.op in OPERATIONS and OPERATIONS[x.op].cost == "transcendental"
        if is_slow and x.ndim and self._size >= max(8 * x.size, _WORTH_A_TABLE):
            stored = node("slice", [x], x.shape, x.dtype, ((0, 1),) * x.ndim)
            return picks.viewed(stored, pick)
        if picks.is_identity(pick, x.shape) and not _has_table(x):
            return x
        if x.op == "matmul":
            raise Unfit  # it would be stored, where it could have shared the kernel
        if x.is_elementwise or x.op == "axes":
            return self._through(x, pick, depth)
        if x.op in (*VIEWS, "assemble", "repeat"):
            try:
                return self._through(x, pick, depth)
            except Unfit:
                pass
        return picks.viewed(x, pick)

    def _through(self, x: Node, pick: Pick, depth: int) -> Node:
        shape = shape_of(pick)
        if x.is_elementwise:
            sources = ([None] * (x.ndim - arg.ndim) + [*range(arg.ndim)] for arg in x.args)
            pairs = zip(x.args, sources, strict=True)
            args = [self._aligned(arg, own, pick, depth) for arg, own in pairs]
            return (
                _before_views(x, args)
                if x.detail is SHARED
                else node(x.op, args, shape, x.dtype, x.detail)
            )
        match x.op:
            case "axes":
                return views.broadcast_to(self._aligned(x.args[0], x.detail, pick, depth), shape)
            case "slice" | "reshape":
                source = self._traced(x.args[0], picks.in_source(x, pick), depth)
                return views.reshape(source, shape)
            case "assemble":
                for piece, steps in zip(x.args, x.detail, strict=True):
                    if piece.size and (own := picks.in_piece(pick, piece.shape, steps)) is not None:
                        return self._traced(piece, own, depth)
                return views.broadcast_to(constant(0, x.dtype), shape)
            case "reduce":
                return self._reduced(x, pick, depth)
            case "repeat":
                (values, ends), axis = x.args, x.detail
                if len(shape) != x.ndim or shape[axis] != x.shape[axis]:
                    raise Unfit
                own = (*pick[:axis], Along.of(0, Run(values.shape[axis], 1)), *pick[axis + 1 :])
                return node(x.op, [picks.viewed(values, own), ends], shape, x.dtype, axis)
        return self._part(x, pick)

    def _aligned(self, x: Node, sources: Sequence[int | None], pick: Pick, depth: int) -> Node:
        """What a pick of an array takes of `x`, whose axes it has in the order of `sources`."""
        if not x.shape:
            return x if x not in self._region else self._traced(x, (), depth)
        along = {i: own for i, own in zip(sources, pick, strict=True) if i is not None}
        taken = tuple(along[i] if size > 1 else Along(0) for i, size in enumerate(x.shape))
        firsts = [0, *accumulate(len(own.shape) for own in taken)]
        order = [
            None if i is None or (x.shape[i] == 1 and number) else firsts[i] + number
            for i, own in zip(sources, pick, strict=True)
            for number in range(len(own.shape))
        ]
        while order and order[0] is None:
            del order[0]
        return views.rearrange(self._traced(x, taken, depth), order)

    def _reduced(self, x: Node, pick: Pick, depth: int) -> Node:
        (values,), shape = x.args, shape_of(pick)

        def trace(box: Box) -> Node:
            (part,) = box
            along = Along.of(part.start, Run(part.size, part.step, x))
            own = self._traced(values, (*pick[:-1], along), depth)
            if part.size == 1:
                raise Unfit
            return node("reduce", [own], shape, x.dtype, x.detail._replace(axis=len(shape) - 1))

        try:
            states = [state for _, state in _divided((_Part(values.shape[-1]),), [x], trace)]
        except Fold as fold:
            raise Unfit if fold.name is x else fold from None
        if len(states) > 1 and x.detail.kind not in _MERGES:
            raise Unfit
        return reduce(lambda *pair: combine(_MERGES[x.detail.kind], pair, x.dtype), states)


def viewed_total(total: Node, pick: Pick) -> Node:
    """A pick of a split product, as the total of that pick of its slices."""
    (slices,) = total.args
    every = Along.of(0, Run(slices.shape[0], 1))
    return node("total", [picks.viewed(slices, (every, *pick))], shape_of(pick), total.dtype)


def _before_views(x: Node, args: Sequence[Node]) -> Node:
    """`x` on these arguments. Parts share an accumulator only if their views follow their sum."""
    first, *others = [arg for arg in args if arg.shape] or args
    if first.op == "axes" and all(
        (y.op, y.detail) == ("axes", first.detail) and y.args[0].shape == first.args[0].shape
        for y in others
    ):
        return with_args(first, [_before_views(x, [y.args[0] if y.shape else y for y in args])])
    return node(x.op, args, first.shape, x.dtype, x.detail)


def _places(sizes: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    return [(axis, number) for axis, own in enumerate(sizes) for number in range(len(own))]


def _divided(
    whole: Box, names: Sequence[object], trace: Callable[[Box], Node]
) -> Iterator[tuple[Box, Node]]:
    """Trace a box, cutting it along its axes, which have these names, for as long as that fails."""
    pending, count = [whole], 1
    while pending:
        box = pending.pop()
        try:
            yield box, trace(box)
        except Cut as cut:
            if cut.name not in names:
                raise
            if (count := count + len(cut.parts) - 1) > _MOST_PIECES or len(cut.parts) < 2:
                raise Unfit from None
            axis = names.index(cut.name)
            pending += [
                (*box[:axis], box[axis].sliced(x), *box[axis + 1 :]) for x in cut.parts[::-1]
            ]


def _has_table(x: Node) -> bool:
    """Whether it is a slow function, but for casts and broadcasts."""
    while x.op in ("axes", "cast", "round"):
        (x,) = x.args
    return x.op in OPERATIONS and OPERATIONS[x.op].cost == "transcendental"
