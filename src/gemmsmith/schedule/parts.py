"""Cuts products into the parts of their columns that meet, and finds a form that a kernel takes.

A part is a "matmul" node with `Columns` in its detail, whose operands are those of the whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from gemmsmith.graph import views
from gemmsmith.graph.nodes import Node, node
from gemmsmith.graph.products import Columns
from gemmsmith.schedule import picks
from gemmsmith.schedule.packed_inputs import PackedInputs
from gemmsmith.schedule.picks import Along, Cut, Fold, Pick, Run, Unfit
from gemmsmith.schedule.pieces import Tracer, viewed_total

_NARROWEST = 4
_MOST_SIDE_BY_SIDE = 4
_MOST_ROUNDS = 5
_USUAL_WIDTHS = (64, 32, 16)
"""Of heads, where the function has none but they would let all parts share a kernel."""


class _Form(NamedTuple):
    head_width: int = 0
    in_epilogue: bool = False


class _HasHeads(Exception):
    def __init__(self, width: int) -> None:
        self.width = width


class _Cell(NamedTuple):
    """Some heads, and some columns of each."""

    heads: range
    columns: range


def can_be_cut(x: Node) -> bool:
    if x.op == "total":
        slices = x.args[0]
        return not _has_patches(slices.args[0] if slices.op == "reshape" else slices)
    if x.op != "matmul":
        return False
    return x.detail.cut != "depth" and not (_has_patches(x) or x.detail.turn) and bool(x.size)


def _has_patches(product: Node) -> bool:
    return any(arg.op == "patches" for arg in product.args)


def traced(
    region: Container[Node],
    roots: Sequence[Node],
    packed: PackedInputs,
    takes_heads: Callable[[Sequence[Node], bool], bool],
) -> dict[Node, Node]:
    """The roots, computed from parts of the region's products, in the first form that serves."""

    def attempt(form: _Form) -> tuple[dict[Node, Node], list[Node]]:
        return _Cutter(form).traced(region, roots)

    def serves(parts: Sequence[Node]) -> bool:
        columns, is_packed = parts[0].detail.columns, any(x.args[1] in packed for x in parts)
        is_viewed = columns.in_epilogue or all(_is_view_of_b(x, packed) for x in parts)
        return is_viewed and (not columns.head_width or takes_heads(parts, is_packed))

    plain: dict[Node, Node] = {}
    try:
        found, parts = attempt(_Form())
    except _HasHeads as heads:
        forms = [_Form(heads.width, in_epilogue=True), _Form(heads.width)]
    else:
        if not parts:
            return found
        plain = found if serves(parts) else {}
        if plain and len({x.shape for x in parts}) == 1 and len(parts) <= _MOST_SIDE_BY_SIDE:
            return plain
        forms = list(_artificial_heads(parts, is_needed=not plain))
    for form in forms:
        try:
            found, parts = attempt(form)
        except Unfit:
            continue
        if not parts or serves(parts):
            return found
    return plain


def _artificial_heads(parts: Sequence[Node], is_needed: bool) -> Iterator[_Form]:
    """Unlike parts can be heads of a common width. Failing all else, the whole row is one head."""
    length = parts[0].args[1].shape[-1]
    edges = [edge for x in parts for edge in (x.detail.columns.start, x.shape[-1])]
    usual = [width for width in _USUAL_WIDTHS if math.gcd(length, *edges) % width == 0]
    for width in [*usual[:1], *[length] * is_needed]:
        yield _Form(width, in_epilogue=True)


def _is_view_of_b(part: Node, packed: PackedInputs) -> bool:
    """Whether its columns start on a panel, a byte and a block of scales, in every head."""
    b, (start, step, head_width, _) = part.args[1], part.detail.columns
    layout, units = packed.layout(b), [1]
    if layout:
        units.append(layout.panel_width)
    if b.op == "dequantize":
        units += [b.detail.block[1] for x in b.args[1:] if x.shape[-1] > 1]
        units.append(1 + (b.detail.paired == -1))
    unit = math.lcm(*units)
    return unit == 1 or (step == 1 and math.gcd(start, head_width) % unit == 0)


class _Cutter:
    """Cuts each part where another begins or ends, so that no column is computed twice."""

    def __init__(self, form: _Form) -> None:
        self._form = form
        self._cells: dict[Node, dict[_Cell, None]] = defaultdict(dict)
        self._parts: dict[Node, None] = {}

    def traced(
        self, region: Container[Node], roots: Sequence[Node]
    ) -> tuple[dict[Node, Node], list[Node]]:
        """Also gives the parts. Tracing is repeated until it meets no new ones."""
        for _ in range(_MOST_ROUNDS):
            known, self._parts = sum(map(len, self._cells.values())), {}
            tracer = Tracer(region, self._part)
            found = {root: tracer.in_pieces(root) for root in roots}
            if known == sum(map(len, self._cells.values())):
                if not self._parts and any(x.op == "matmul" for x in self._cells):
                    raise Unfit
                return found, list(self._parts)
        raise Unfit

    def _part(self, product: Node, pick: Pick) -> Node:
        *outer, along = pick
        if product.op == "total":  # cut alike, so that its parts' reductions share a kernel too
            self._cell(product, along)
            return viewed_total(product, pick)
        length, (width, in_epilogue) = product.shape[-1], self._form
        if width and (product.detail.cut or length % width):
            raise Unfit
        cell = self._cell(product, along)
        if not width and len(cell.columns) == length and picks.is_identity(pick, product.shape):
            return product
        operands, rows = _for_rows(product, tuple(outer)), picks.shape_of(tuple(outer))
        start = cell.heads.start * width + cell.columns.start
        how = product.detail._replace(columns=Columns(start, cell.columns.step, width, in_epilogue))
        shape = (*[len(cell.heads)] * bool(width), *rows, len(cell.columns))
        self._parts[part := node("matmul", operands, shape, product.dtype, how)] = None
        return views.reshape(views.moveaxis(part, 0, -2) if width else part, picks.shape_of(pick))

    def _cell(self, product: Node, along: Along) -> _Cell:
        width = self._form.head_width or _one_head(along, product.shape[-1])
        if len(along.runs) > 2 and along.runs[0].size <= _MOST_SIDE_BY_SIDE:
            raise Cut.interleaved(along.runs[0], along.runs[0].size)
        runs, (first, start) = list(along.runs), divmod(along.start, width)
        heads = runs.pop(0) if runs and runs[0].step == width else Run(1, width)
        if len(runs) != 1 or runs[0].size < _NARROWEST:
            raise Unfit
        (run,) = runs
        if start + (run.size - 1) * run.step >= width:
            raise Unfit if heads.size > 1 or width % run.step else Fold(run, width // run.step)
        columns = range(start, start + run.size * run.step, run.step)
        cell = _Cell(range(first, first + heads.size), columns)
        for other in self._cells[product]:
            for edge in (other.heads.start, other.heads.stop):
                Along.of(first, heads._replace(step=1)).require_on_one_side(edge)
            if other.heads == cell.heads:
                self._fit(Along(start, (run,)), other.columns)
        self._cells[product][cell] = None
        return cell

    def _fit(self, along: Along, other: range) -> None:
        """The parts of a head are all of one width, so that they have one epilogue."""
        (run,) = along.runs
        if other.step > run.step and other.start <= along.last and along.start <= other[-1]:
            raise Cut.interleaved(run, other.step // run.step)
        for edge in (other.start - other.start % other.step, other.stop - other.start % other.step):
            along.require_on_one_side(edge)
        each = math.gcd(run.size, len(other))
        if self._form.head_width and other.step == run.step and each < run.size:
            raise Cut(run, [slice(i, i + each) for i in range(0, run.size, each)])


def _one_head(along: Along, length: int) -> int:
    """The row's length, unless this pick shows that it has heads."""
    if len(along.runs) > 1:
        raise _HasHeads(along.runs[-2].step)
    if along.runs and along.runs[0].step > 1:
        raise _HasHeads(next((x for x in _USUAL_WIDTHS if length % x == 0), length))
    return length


def _for_rows(product: Node, pick: Pick) -> Sequence[Node]:
    """The operands that give all the rows, with their axes split as the pick splits them."""
    a, b, *ends = product.args
    if picks.is_identity(pick, product.shape[:-1]):
        return product.args
    is_whole = all(map(Along.is_whole, pick, product.shape))
    if not is_whole or ends or b.ndim > 2 or a.op == "dequantize":
        raise Unfit
    return [views.reshape(a, (*picks.shape_of(pick), a.shape[-1])), b]
