"""What a loop over a middle computes for one chunk, and the kernels that do so."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.elementwise import apply
from gemmsmith.graph.nodes import Node, Shape, in_order, node, substituted
from gemmsmith.kernel.layout import Layout
from gemmsmith.schedule.chains.frames import Frame
from gemmsmith.schedule.chains.labels import Labelled
from gemmsmith.schedule.chains.middles import FIRSTS
from gemmsmith.schedule.chains.stages import Kernels, Lowering, Stages, stored_as

Read = tuple[Node, int]
"""An aligned array, and how many of its first axes a chunk cuts."""


class Output(NamedTuple):
    """An aligned product or reduction. One that `is_summed` has no axis for the rows.

    One that `is_split` reduces each chunk's rows by themselves, and has a row for each chunk.
    """

    value: Node
    is_summed: bool
    dtype: DType
    is_split: bool = False

    @property
    def tile(self) -> Node:
        """A product's weights, or else the reduction itself."""
        if self.value.op != "matmul":
            return self.value
        return self.value.args[0].args[0] if self.is_summed else self.value.args[0]


class Body:
    def __init__(self, frame: Frame, outputs: Sequence[Output], has_guards: bool = False) -> None:
        self._frame, self.outputs, self._has_guards = frame, outputs, has_guards
        self._products = {x.value: x for x in outputs if x.value.op == "matmul"}
        order = in_order((x.tile for x in outputs), stop=self._is_given)
        ends = (y for x in self._products for y in (x.args[0], x))
        self._order = list(dict.fromkeys([*order, *ends]))
        reads = (read for x in self._order for read in self._reads_of(x) if read)
        self.reads = {read: frame.sources.get(read[0], read[0]) for read in reads}
        """What it takes from memory, each with the node that gives it."""

    @property
    def bytes_for_each(self) -> int:
        """For each element of a chunk. Weights can overwrite the one product that they follow."""
        weights, kept = {x.tile for x in self._products.values()}, self._kept()
        sizes = [*(stored_as(x).itemsize for x in kept), *(x.dtype.itemsize for x in weights)]
        return sizes[0] if len(kept) == len(weights) == len(set(sizes)) == 1 else sum(sizes)

    def kernels(
        self, size: Shape, places: Sequence[Layout], adds: bool, lower: Lowering
    ) -> Kernels:
        """`places` has the reads, then the outputs. If it `adds`, earlier chunks began the sums.

        The first kernels keep the products and reduce them, so that no later one multiplies again.
        """
        stages = Stages(lower, len(places))
        sources = zip(self.reads, places, strict=False)
        reads = {read: stages.loaded(x, read[0].dtype) for read, x in sources}
        made, targets = self._resized(size, reads), dict[Node, Layout]()
        for output, target in zip(self.outputs, places[len(reads) :], strict=True):
            root = made[output.value]
            if adds and output.is_summed:
                root = apply(np.add, root, stages.loaded(target, root.dtype))
            targets[root] = target
        if self._has_guards and (labelled := Labelled.find([made[x.value] for x in self.outputs])):
            targets = labelled.without_pass(stages, targets)
        elif early := self._first_stage([made[x] for x in self._kept()], targets):
            layouts = [targets.pop(x, None) for x in early]
            values = dict(zip(early, stages.store(early, layouts), strict=True))
            later = substituted(targets, values, lambda _: False)
            targets = dict(zip(later, targets.values(), strict=True))
        if targets:
            stages.store(list(targets), list(targets.values()))
        return stages.work, stages.temporaries

    def _first_stage(self, kept: Sequence[Node], targets: Mapping[Node, Layout]) -> list[Node]:
        return _early(kept, targets)

    def _product(self, x: Node, args: Sequence[Node], shape: Shape) -> Node:
        return node(x.op, args, shape, x.dtype, x.detail)

    def _is_given(self, x: Node) -> bool:
        return x in self._frame.leaves or x in self._frame.firsts

    def _is_leaf(self, x: Node) -> bool:
        """Coordinates that a chunk cuts come from memory, since it does not know its own place."""
        return x in self._frame.leaves or (x.op == "position" and x.detail != self._frame.keys)

    def _reads_of(self, x: Node) -> list[Read | None]:
        """For a product, by operand."""
        rows, keys = self._frame.rows, self._frame.keys
        if self._is_leaf(x):
            return [(x, keys)]
        if x in self._products:
            return [None, (x.args[1], keys if self._products[x].is_summed else rows)]
        return [(x.args[0], keys), (x.args[1], rows)] if x.op in FIRSTS else []

    def _kept(self) -> list[Node]:
        """The products that are read again after a reduction, rounded if they are only read so."""
        inner = [x for x in self._order if not self._is_given(x)]
        used = {arg for x in inner for arg in x.args if arg.op == "reduce"} - self._frame.leaves
        needed, kept = in_order(used, stop=self._is_given), []
        for product in (x for x in self._order if x in self._frame.firsts and x in needed):
            only, *others = (x for x in inner if product in x.args)
            kept.append(only if only.op == "round" and not others else product)
        return kept

    def _resized(self, size: Shape, reads: Mapping[Read, Node]) -> dict[Node, Node]:
        """Its nodes, for a chunk of this size."""
        made: dict[Node, Node] = {}
        for x in self._order:
            if self._is_leaf(x):
                made[x] = reads[x, self._frame.keys]
                continue
            pairs = itertools.zip_longest(x.args, self._reads_of(x))
            args = [reads[read] if read else made[arg] for arg, read in pairs]
            if x.op in FIRSTS:
                shape = (*size[:-2], args[0].shape[-2], args[1].shape[-1])
                made[x] = self._product(x, args, shape)
                continue
            if x.op == "axes":
                shape = tuple(args[0].shape[axis] for axis in x.detail)
            else:
                shape = tuple(map(min, x.shape, size))
            made[x] = node(x.op, args, shape, x.dtype, x.detail)
        return made


def _early(kept: Sequence[Node], targets: Mapping[Node, Layout]) -> list[Node]:
    """Those, and the values for each row that follow from one pass over them.

    Later kernels then only load such a value, where each of their threads would compute it.
    """
    if not kept:
        return []
    rows, late, found = set[Node](), set[Node](), dict.fromkeys(kept)
    for x in in_order(targets):
        is_for_rows = x.shape[-1:] == (1,) and x.op != "matmul"
        follows = not rows.isdisjoint(x.args)
        if not late.isdisjoint(x.args) or (follows and not is_for_rows):
            late.add(x)
            found |= dict.fromkeys(arg for arg in x.args if arg in rows)
        elif is_for_rows and (follows or x.op == "reduce"):
            rows.add(x)
    return list(found | dict.fromkeys(x for x in targets if x in rows))
