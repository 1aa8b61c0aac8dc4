"""A chunk's kernels, in stages. Each leaves its values in memory for the later ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import INT32, DType, carried
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.lookups import Lookup
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.kernel.program import Instruction, Program, Sweep
from gemmsmith.kernel.views import View
from gemmsmith.schedule.steps import Temporary, Work

Kernels = tuple[list[Work], list[Temporary]]

Lowering = Callable[[Sequence[Node], Mapping[Node, Layout], Sequence[Layout], int], Kernels]
"""The later passes: from roots, what is in memory, their targets and the first free buffer."""


class Stages:
    def __init__(self, lower: Lowering, first_temporary: int) -> None:
        self._lower, self._first_temporary = lower, first_temporary
        self._stored: dict[Node, Layout] = {}
        self.work: list[Work] = []
        self.temporaries: list[Temporary] = []

    def loaded(self, layout: Layout, dtype: DType | None = None) -> Node:
        self._stored[x := Node("input", (), layout.shape, layout.dtype)] = layout
        return convert(x, dtype or layout.dtype)

    def room_for(self, x: Node, unit: int = 1) -> Layout:
        """Its rows start at multiples of `unit` elements."""
        buffer, dtype = self._first_temporary + len(self.temporaries), stored_as(x)
        room = (*x.shape[:-1], -(-x.shape[-1] // unit) * unit)
        self.temporaries.append(Temporary(room, dtype))
        return replace(Layout.contiguous(buffer, dtype, room), shape=x.shape)

    def store(
        self, values: Sequence[Node], places: Sequence[Layout | None], guard: Layout | None = None
    ) -> list[Node]:
        """Gives each as later stages read it. One with no place gets a temporary.

        Where a `guard` is false, this must change nothing.
        """
        targets = [place or self.room_for(x) for x, place in zip(values, places, strict=True)]
        first = self._first_temporary + len(self.temporaries)
        work, temporaries = self._lower(values, self._stored, targets, first)
        self.work += [
            replace(x, guard=View.of(guard)) if guard and isinstance(x, Problem) else x
            for x in work
        ]
        self.temporaries += temporaries
        return [self.loaded(target, x.dtype) for x, target in zip(values, targets, strict=True)]

    def inverted(self, indices: Node, length: int) -> Node:
        """For each place, any row of a loaded column that has it as its index, or else -1."""
        count, column = indices.shape[0], self._stored[indices]
        (rows,) = self.store([views.broadcast_to(constant(-1, INT32), (length, 1))], [None])
        table = self._stored[rows]
        ends = column.offset, column.offset + (count - 1) * column.strides[0]
        target = View(
            *(table.buffer, format_of(INT32), (0, INT32.itemsize)),
            indices=replace(View.of(column), strides=(column.strides[0], 0)),
            lookup=Lookup(INT32.itemsize, length, min(ends), max(ends)),
        )
        numbers = View(table.buffer, format_of(INT32), (INT32.itemsize, 0), is_ruler=True)
        steps = Instruction("load", INT32, (), 0), Instruction("store", INT32, (0,), 1)
        copy = Program((Sweep(None, steps),))
        self.work.append(
            Problem((count, 1), INT32, (), (numbers, target), copy, (), ReductionSplits())
        )
        return rows


def stored_as(x: Node) -> DType:
    return x.dtype if x.op == "round" else carried(x.dtype)
