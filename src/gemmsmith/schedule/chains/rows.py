"""Pass: goes through a large product's rows in chunks, if reducing it whole takes much memory.

That memory is the product, if work on every column follows a reduction of rows that no kernel can
hold. Or it is the states of a reduction down the columns, of which there is one for every few rows.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence

from gemmsmith.graph import states
from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Node, Shape, in_order, node
from gemmsmith.kernel.layout import Layout
from gemmsmith.schedule.chains.bodies import Body, Output
from gemmsmith.schedule.chains.frames import Frame, Misaligned
from gemmsmith.schedule.chains.loops import Loop
from gemmsmith.schedule.chains.middles import Middle, beneath_views, find_reduced
from gemmsmith.schedule.chains.rebuilding import final_values, rearranged, replaced
from gemmsmith.schedule.chains.stages import Lowering
from gemmsmith.schedule.fusion.policy import FusionPolicy

ROOM = 40 << 20
"""Bytes for a chunk."""

_STATE_ROWS = 16
"""A kernel keeps a column's state for so many rows, at the least."""


def run_rows_in_chunks(
    roots: Sequence[Node], packed: Container[Node], lower: Lowering, policy: FusionPolicy
) -> list[Node]:
    replacements: dict[Node, Node] = {}
    for middle in find_reduced(roots, packed, final_values(roots)):
        results = [x for x in dict.fromkeys(map(beneath_views, roots)) if x in middle.members]
        needed = set(in_order(roots, stop=results.__contains__))
        reductions = [x for x in middle.reductions if x in needed]
        if frame := _frame_for(middle, policy, has_results=bool(results)):
            replacements |= _replacements(frame, results, reductions, lower, policy)
    return replaced(roots, replacements)


def _frame_for(middle: Middle, policy: FusionPolicy, has_results: bool) -> Frame | None:
    """If it is only reduced, chunks cut the longer axis, which leaves the fewest states."""
    *batch, rows, keys = range(len(middle.shape))
    is_turned = not has_results and middle.shape[keys] > middle.shape[rows]
    try:
        frame = Frame(middle, [*batch, *((keys, rows) if is_turned else (rows, keys))])
    except Misaligned:
        return None
    axes = set(map(frame.reduced_axis, middle.reductions))
    if axes == {frame.keys}:
        rules = policy.rules(middle.firsts, frame.shape[-1])
        return frame if has_results and not (rules.finishes_rows or rules.recomputes) else None
    is_exact = all(x.detail.kind in ("max", "min", "argmax", "argmin") for x in middle.reductions)
    keeps_states = axes == {frame.rows, frame.keys} or (has_results and axes == {frame.rows})
    return frame if is_exact and keeps_states else None


def _replacements(
    frame: Frame,
    results: Sequence[Node],
    reductions: Sequence[Node],
    lower: Lowering,
    policy: FusionPolicy,
) -> dict[Node, Node]:
    """Nothing if one chunk would hold it all, or if a chunk needs what the others find."""
    along = [x for x in reductions if frame.reduced_axis(x) == frame.keys]
    down = [*dict.fromkeys(y for x in reductions if x not in along for y in states.fields_of(x))]
    outputs = {x: Output(_copy(frame.aligned(x)), False, x.dtype) for x in results}
    for x in (*along, *down):
        outputs[x] = Output(frame.reduction(x), False, carried(x.dtype), is_split=x in down)
    if len({x.value for x in outputs.values()}) < len(outputs):
        return {}
    keys = frame.shape[-1]
    is_held = policy.rules(frame.middle.reductions[:1], keys).finishes_rows
    body = _Rows(frame, list(outputs.values()), is_held and not down)
    arguments = list(body.reads.values())
    row_bytes = keys * body.bytes_for_each
    row_bytes += keys * sum(outputs[x].dtype.itemsize for x in down) // _STATE_ROWS
    if not row_bytes or not set(in_order(arguments)).isdisjoint(frame.middle.members):
        return {}
    assert policy.chunk_rows is not None
    rows = policy.chunk_rows(keys, ROOM // row_bytes)
    while down and frame.shape[-2] % rows == 1:  # no kernel reduces a single row
        rows += _STATE_ROWS
    if (chunk := _chunk_shape(frame.shape, rows)) == frame.shape:
        return {}
    stored = Loop(body, frame.shape, chunk, lower).on(arguments)
    found = {x: convert(y, x.dtype) for x, y in zip(outputs, stored, strict=True)}
    parts = {x: [found[y] for y in states.fields_of(x)] for x in down}
    for x in down:
        found[x] = states.merge(x.detail.kind, parts[x], frame.rows, 1, chunk[-2])[x.detail.field]
    return {x: rearranged(y, frame.axes_of(x)) for x, y in found.items()}


def _copy(x: Node) -> Node:
    """A result is rounded as it is stored, so later work must not read it back."""
    return node("cast", [x], x.shape, x.dtype)


def _chunk_shape(shape: Shape, rows: int) -> Shape:
    """At most so many rows, from one matrix or from several whole ones."""
    sizes = (min(x, max(rows // math.prod(shape[i + 1 : -1]), 1)) for i, x in enumerate(shape[:-1]))
    return (*sizes, shape[-1])


class _Rows(Body):
    """If a kernel with no product `holds_rows`, it does all the work after the products."""

    def __init__(self, frame: Frame, outputs: Sequence[Output], holds_rows: bool) -> None:
        super().__init__(frame, outputs)
        self._holds_rows = holds_rows

    def _first_stage(self, kept: Sequence[Node], targets: Mapping[Node, Layout]) -> list[Node]:
        if not kept:
            return []
        ready = (x for x in targets if all(y.op != "reduce" for y in in_order([x])))
        return [*(kept if self._holds_rows else super()._first_stage(kept, targets)), *ready]

    def _product(self, x: Node, args: Sequence[Node], shape: Shape) -> Node:
        """The whole would not have been split along K, so a short chunk must not be either."""
        how = x.detail._replace(split_k=1) if x.op == "matmul" else x.detail
        return node(x.op, args, shape, x.dtype, how)
