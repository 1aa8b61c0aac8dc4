"""Pass: works through a large middle that no chain took, a chunk at a time, in ordinary kernels.

Nothing is computed twice. Products that sum over the chunks add each one's part to their result.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Node, Shape, in_order, node
from gemmsmith.kernel.layout import Axes
from gemmsmith.schedule.chains.bodies import Body, Output
from gemmsmith.schedule.chains.frames import Frame, Misaligned
from gemmsmith.schedule.chains.loops import Loop
from gemmsmith.schedule.chains.middles import Middle, beneath_views, find_middles
from gemmsmith.schedule.chains.rebuilding import final_values, rearranged, replaced
from gemmsmith.schedule.chains.stages import Lowering

LEAST_ROOM = 64 << 20
"""Bytes for a chunk. They grow with the operands, so that the chunks do not become many."""

_MOST_ROUNDINGS = 5
"""A narrow sum that is rounded after each of n chunks has sqrt((n + 1) / 2) times the error of one
rounding. With one more, as when a gradient is scaled, this many keep that within twice."""

_ROWS = 128  # tiles of any back end fill a chunk that has a multiple of this


def run_in_chunks(
    roots: Sequence[Node], packed: Container[Node], lower: Lowering, has_guards: bool
) -> list[Node]:
    middles, levels = find_middles(roots, packed, lambda x: x.members[0].size * 8 > LEAST_ROOM)
    final = final_values(roots) if middles else set()
    replacements: dict[Node, Node] = {}
    taken: set[Node] = set()
    for middle in sorted(middles, key=lambda x: -math.prod(x.shape)):
        products = {*middle.firsts, *middle.seconds}
        if taken.isdisjoint(products) and (frame := _frame_for(middle)):
            found = _Chunking(frame, levels, final, has_guards).replacements(lower)
            replacements |= found
            taken |= products if found else set()
    return replaced(roots, replacements) if replacements else list(roots)


def _frame_for(middle: Middle) -> Frame | None:
    """Chunks have whole rows, so the keys are what is reduced; or else what leaves less to sum."""
    *batch, rows, keys = range(len(middle.shape))

    def cost(frame: Frame) -> tuple[int, int]:
        summed = (x.original.size for x in map(frame.second, middle.seconds) if x.over_rows)
        return len(_across(frame)), sum(summed)

    try:
        frame = min((Frame(middle, [*batch, *x]) for x in ((rows, keys), (keys, rows))), key=cost)
    except Misaligned:
        return None
    return frame if _is_long(frame) and not (middle.is_delicate and _across(frame)) else None


def _is_long(frame: Frame) -> bool:
    """Layers of a network are best left whole. They are narrower, and have no softmax."""
    (*_, rows, keys), middle = frame.shape, frame.middle
    if any(frame.reduced_axis(x) == frame.keys for x in middle.reductions):
        return keys >= 4 * middle.depth
    if any(x.op == "exp" for x in middle.members):
        return max(rows, keys) >= 4 * middle.depth
    return min(rows, keys) >= 8 * middle.depth


def _across(frame: Frame) -> list[Node]:
    """The reductions that neither end within a chunk nor add up from chunk to chunk."""
    axes = ((x, frame.reduced_axis(x)) for x in frame.middle.reductions)
    return [x for x, i in axes if i != frame.keys and (i, x.detail.kind) != (frame.rows, "sum")]


class _Chunking:
    """The loops for one middle. A reader waits for a later loop if it needs an earlier one."""

    def __init__(
        self, frame: Frame, levels: Mapping[Node, int], final: Container[Node], has_guards: bool
    ) -> None:
        self._frame, self._levels, self._final, self._has_guards = frame, levels, final, has_guards
        self._outputs: dict[Node, tuple[Output, Axes]] = {}
        for y, weights, b, over_rows, axes in map(frame.second, frame.middle.seconds):
            a = views.swapaxes(weights, -2, -1) if over_rows else weights
            shape = (*frame.shape[:-2], a.shape[-2], b.shape[-1])
            value = node("matmul", [a, b], shape, y.dtype, y.detail)
            self._outputs[y] = Output(value, over_rows, carried(y.dtype)), axes
        for x in set(frame.middle.reductions).difference(_across(frame)):
            output = Output(
                frame.reduction(x), frame.reduced_axis(x) == frame.rows, carried(x.dtype)
            )
            self._outputs[x] = output, frame.axes_of_reduction(x)

    def replacements(self, lower: Lowering) -> dict[Node, Node]:
        middle, found = self._frame.middle, dict[Node, Node]()
        readers = [x for x in (*middle.seconds, *middle.reductions) if x in self._outputs]
        waits = {x: self._wait(x) for x in readers}
        for level in sorted({waits[y] for y in middle.seconds}):
            own = [x for x in readers if waits[x] <= level < self._levels[x] and x not in found]
            if not any(x.op == "matmul" for x in own):
                continue
            if not (loop := self._loop(own, lower)):
                return {}
            for x, result in zip(own, loop.on(self._arguments(own)), strict=True):
                found[x] = rearranged(convert(result, x.dtype), self._outputs[x][1])
        return found

    def _wait(self, reader: Node) -> int:
        """The highest level among what it needs from outside its loop."""
        needs = in_order(self._arguments([reader]), stop=self._levels.__contains__)
        return max(self._levels.get(x, 0) for x in needs)

    def _arguments(self, readers: Sequence[Node]) -> list[Node]:
        return list(Body(self._frame, [self._outputs[x][0] for x in readers]).reads.values())

    def _loop(self, readers: Sequence[Node], lower: Lowering) -> Loop | None:
        """None if one chunk would hold it all."""
        frame, outputs = self._frame, [self._outputs[x][0] for x in readers]
        arrays = {beneath_views(x): x.size for x in self._arguments(readers)}
        room = max(LEAST_ROOM, sum(arrays.values()) * 3 // 2)
        each = Body(frame, outputs).bytes_for_each
        whole = math.prod(frame.shape) * each
        if whole <= room:
            return None
        is_narrow = [x in self._final and x.dtype != carried(x.dtype) for x in readers]
        sums = (x.value for x, y in zip(outputs, is_narrow, strict=True) if y and x.is_summed)
        wide_sums = sum(x.size * carried(x.dtype).itemsize for x in sums)
        # Wide sums that are larger than a chunk are better spent on larger chunks.
        if may_round := wide_sums > room and whole < _MOST_ROUNDINGS * (wide_sums + room):
            rows = -(-math.prod(frame.shape[:-1]) // _MOST_ROUNDINGS)
            rows += -rows % _ROWS if rows > 4 * _ROWS else 0
            room = max(room, rows * frame.shape[-1] * each)
        chunk = _chunk_shape(frame.shape, room // each)
        may_round |= chunk[-2] == frame.shape[-2]
        outputs = [
            y._replace(dtype=x.dtype) if narrow and (may_round or not y.is_summed) else y
            for x, y, narrow in zip(readers, outputs, is_narrow, strict=True)
        ]
        return Loop(Body(frame, outputs, self._has_guards), frame.shape, chunk, lower)


def _chunk_shape(shape: Shape, elements: int) -> Shape:
    """As few equal chunks as have room, cut along the outermost axes. Keys are never cut."""
    chunk = list(shape)
    for axis, size in enumerate(shape[:-1]):
        chunk[axis] = 1
        if (most := elements // math.prod(chunk)) or axis == len(shape) - 2:
            count = -(-size // max(most, 1))
            even = -(-size // count)
            tiled = -(-even // _ROWS) * _ROWS
            is_tiled = axis == len(shape) - 2 and tiled <= most
            chunk[axis] = min(tiled, size) if is_tiled else even
            break
    return tuple(chunk)
