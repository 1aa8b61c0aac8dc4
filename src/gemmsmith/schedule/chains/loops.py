"""A loop over the chunks of a middle. Its body is scheduled once, and repeated at other offsets."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmsmith.graph.dtypes import DType, carried
from gemmsmith.graph.elementwise import apply, convert
from gemmsmith.graph.nodes import Node, Shape, in_order, node, substituted
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View
from gemmsmith.schedule.chains.frames import Frame
from gemmsmith.schedule.routines import Routine
from gemmsmith.schedule.steps import IndexCheck, Temporary, Work

Kernels = tuple[list[Work], list[Temporary]]

Lowering = Callable[[Sequence[Node], Mapping[Node, Layout], Sequence[Layout], int], Kernels]
"""The later passes: from roots, what is in memory, their targets and the first free buffer."""

Read = tuple[Node, int]
"""An array, and how many of its first axes a chunk cuts."""


class Output(NamedTuple):
    """An aligned product or reduction. One that `is_summed` has no axis for the rows."""

    value: Node
    is_summed: bool
    dtype: DType


class Loop(Routine):
    def __init__(
        self, frame: Frame, outputs: Sequence[Output], chunk: Shape, lower: Lowering
    ) -> None:
        self._frame, self._outputs, self._chunk, self._lower = frame, outputs, chunk, lower
        reads = self.reads(frame, outputs)
        self._reads, self.arguments = list(reads), list(reads.values())
        self.results = [convert(x.value, x.dtype) for x in outputs]

    @staticmethod
    def reads(frame: Frame, outputs: Sequence[Output]) -> dict[Read, Node]:
        """What the body takes from memory, each with the node that gives it."""
        order = _body(frame, outputs)
        found = [read for x in order for read in _reads_of(frame, outputs, x) if read]
        return {read: frame.sources.get(read[0], read[0]) for read in found}

    @staticmethod
    def bytes_for_each(frame: Frame, outputs: Sequence[Output]) -> int:
        """For each element of a chunk. Weights can overwrite the one product that they follow."""
        weights = {_weights(x) for x in outputs if x.value.op == "matmul"}
        kept = [_stored_as(x).itemsize for x in _kept(frame, outputs)]
        sizes = [*kept, *(x.dtype.itemsize for x in weights)]
        return sizes[0] if len(kept) == len(weights) == len(set(sizes)) == 1 else sum(sizes)

    def kernels(
        self, sources: Sequence[Layout], targets: Sequence[Layout], first_temporary: int
    ) -> Kernels:
        shape, places = self._frame.shape, [*sources, *targets]
        cuts = [cut for _, cut in self._reads]
        cuts += [len(shape) - 1 - x.is_summed for x in self._outputs]
        bodies: dict[object, tuple[Kernels, dict[int, int]]] = {}
        work: list[Work] = []
        temporaries: list[Temporary] = []
        for corner in itertools.product(*map(range, [0] * len(shape), shape, self._chunk)):
            size = tuple(
                min(x, whole - at) for x, whole, at in zip(self._chunk, shape, corner, strict=True)
            )
            parts = [_part(x, cut, corner, size) for x, cut in zip(places, cuts, strict=True)]
            adds = corner[-2] > 0 and any(x.is_summed for x in self._outputs)
            if (size, adds) not in bodies:
                own = [replace(x, buffer=i, offset=0) for i, x in enumerate(parts)]
                bodies[size, adds] = self._scheduled(size, own, adds), {}
            (body, needed), constants = bodies[size, adds]
            moves = [(x.buffer, x.offset) for x in parts]
            for number, temporary in enumerate(needed):
                if (buffer := constants.get(number)) is None:
                    buffer = first_temporary + len(temporaries)
                    temporaries.append(temporary)
                if temporary.contents is not None:
                    constants[number] = buffer
                moves.append((buffer, 0))
            work += [_moved(kernel, moves) for kernel in body]
        return work, temporaries

    def _scheduled(self, size: Shape, places: Sequence[Layout], adds: bool) -> Kernels:
        """One chunk's kernels. First come those that keep the products and begin to reduce them."""
        sources, targets = places[: len(self._reads)], places[len(self._reads) :]
        inputs = [Node("input", (), x.shape, x.dtype) for x in sources]
        stored = dict(zip(inputs, sources, strict=True))
        inputs = [convert(x, read.dtype) for x, (read, _) in zip(inputs, self._reads, strict=True)]
        made = self._resized(size, dict(zip(self._reads, inputs, strict=True)))
        roots = [made[x.value] for x in self._outputs]
        work: list[Work] = []
        temporaries: list[Temporary] = []
        if kept := [made[x] for x in _kept(self._frame, self._outputs)]:
            early = [*kept, *_first_reductions(roots)]
            given = {
                x: y
                for x, y, z in zip(roots, targets, self._outputs, strict=True)
                if not z.is_summed
            }
            layouts = []
            for x in early:
                if x not in given or given[x].dtype != _stored_as(x):
                    given[x] = Layout.contiguous(
                        len(places) + len(temporaries), _stored_as(x), x.shape
                    )
                    temporaries.append(Temporary(x.shape, _stored_as(x)))
                layouts.append(given[x])
            work, more = self._lower(early, stored, layouts, len(places) + len(temporaries))
            temporaries += more
            loads = [Node("input", (), x.shape, x.dtype) for x in layouts]
            stored.update(zip(loads, layouts, strict=True))
            values = {x: convert(y, x.dtype) for x, y in zip(early, loads, strict=True)}
            done = [given[x] for x in early]
            roots = substituted(roots, values, lambda _: False)
        else:
            done = []
        later = {}
        for root, target, output in zip(roots, targets, self._outputs, strict=True):
            if adds and output.is_summed:
                stored[before := Node("input", (), target.shape, target.dtype)] = target
                root = apply(np.add, root, convert(before, root.dtype))
            if target not in done:
                later[target] = convert(root, target.dtype)
        rest, more = self._lower(
            list(later.values()), stored, list(later), len(places) + len(temporaries)
        )
        temporaries += more
        return _in_place([*work, *rest], len(places)), temporaries

    def _resized(self, size: Shape, inputs: Mapping[Read, Node]) -> dict[Node, Node]:
        """The body's nodes, for a chunk of this size."""
        frame, made = self._frame, dict[Node, Node]()
        for x in _body(frame, self._outputs):
            reads = _reads_of(frame, self._outputs, x)
            if reads and _is_leaf(frame, x):
                made[x] = inputs[x, frame.keys]
                continue
            pairs = itertools.zip_longest(x.args, reads)
            args = [inputs[read] if read else made[arg] for arg, read in pairs]
            if x.op == "matmul":
                shape = (*size[:-2], args[0].shape[-2], args[1].shape[-1])
            elif x.op == "axes":
                shape = tuple(args[0].shape[axis] for axis in x.detail)
            else:
                shape = tuple(map(min, x.shape, size))
            made[x] = node(x.op, args, shape, x.dtype, x.detail)
        return made


def _is_leaf(frame: Frame, x: Node) -> bool:
    """Coordinates that a chunk cuts come from memory, since the body does not know its place."""
    return x in frame.leaves or (x.op == "position" and x.detail != frame.keys)


def _body(frame: Frame, outputs: Sequence[Output]) -> list[Node]:
    """Its nodes in order, without the operands that it only reads."""
    products = [x for x in outputs if x.value.op == "matmul"]
    roots = [_weights(x) if x in products else x.value for x in outputs]
    order = in_order(roots, stop=lambda x: x in frame.leaves or x in frame.firsts)
    return list(dict.fromkeys([*order, *(y for x in products for y in (x.value.args[0], x.value))]))


def _weights(product: Output) -> Node:
    weights = product.value.args[0]
    return weights.args[0] if product.is_summed else weights


def _reads_of(frame: Frame, outputs: Sequence[Output], x: Node) -> list[Read | None]:
    """For a product, by operand."""
    if _is_leaf(frame, x):
        return [(x, frame.keys)]
    if x in frame.firsts:
        return [(x.args[0], frame.keys), (x.args[1], frame.rows)]
    if x.op == "matmul":
        is_summed = any(y.value is x and y.is_summed for y in outputs)
        return [None, (x.args[1], frame.keys if is_summed else frame.rows)]
    return []


def _kept(frame: Frame, outputs: Sequence[Output]) -> list[Node]:
    """The products that are read again after a reduction, rounded if they are only read so."""
    order = _body(frame, outputs)
    inner = [x for x in order if x not in frame.leaves and x not in frame.firsts]
    reductions = {arg for x in inner for arg in x.args if arg.op == "reduce"} - frame.leaves
    needed = in_order(reductions, stop=lambda x: x in frame.leaves or x in frame.firsts)
    kept = []
    for product in (x for x in order if x in frame.firsts and x in needed):
        only, *others = (x for x in inner if product in x.args)
        kept.append(only if only.op == "round" and not others else product)
    return kept


def _first_reductions(roots: Sequence[Node]) -> list[Node]:
    """Those along the keys that need no other."""
    later, found = set[Node](), []
    for x in in_order(roots):
        if x.op == "reduce" and x.detail.axis == x.ndim - 1 and later.isdisjoint(x.args):
            found.append(x)
        if x.op == "reduce" or not later.isdisjoint(x.args):
            later.add(x)
    return found


def _stored_as(x: Node) -> DType:
    return x.dtype if x.op == "round" else carried(x.dtype)


def _part(layout: Layout, cut: int, corner: Shape, size: Shape) -> Layout:
    is_cut = [axis < cut and length > 1 for axis, length in enumerate(layout.shape)]
    shape = tuple(x if y else z for x, y, z in zip(size, is_cut, layout.shape, strict=True))
    return layout.sliced(shape, [(at * y, 1) for at, y in zip(corner, is_cut, strict=True)])


def _moved(kernel: Work, moves: Sequence[tuple[int, int]]) -> Work:
    def moved(view: View) -> View:
        buffer, offset = moves[view.buffer]
        return replace(view, buffer=buffer, offset=view.offset + offset * (not view.is_ruler))

    assert not isinstance(kernel, IndexCheck)
    return kernel.with_views(moved)


def _in_place(work: list[Work], first_temporary: int) -> list[Work]:
    """Let an element-wise kernel write over a temporary that it is the last to read."""

    def views_of(kernels: Sequence[Work]) -> list[View]:
        every = (view for x in kernels if not isinstance(x, IndexCheck) for view in x.all_views)
        return [view for view in every if not view.is_ruler and view.buffer >= first_temporary]

    for i in range(len(work)):
        if not isinstance(kernel := work[i], Problem) or kernel.terms or kernel.epilogue.reductions:
            continue
        parts = work[:i], [kernel], work[i + 1 :]
        earlier, own, later = (views_of(x) for x in parts)
        whole = [x for x in own if all(y == x for y in own if y.buffer == x.buffer)]
        whole = [x for x in whole if all(x.strides[-2:]) and x.block == (1, 1)]
        before, after = ({x.buffer for x in views} for views in (earlier, later))
        for old, new in itertools.product(whole, repeat=2):
            is_free = old.buffer in before - after and new.buffer in after - before
            if is_free and replace(old, buffer=new.buffer) == new:
                count = 1 + max(x.buffer for x in (*earlier, *own, *later))
                moves = [(old.buffer if j == new.buffer else j, 0) for j in range(count)]
                work = [_moved(x, moves) for x in work]
                break
    return work
