"""Finds a middle's masks, and the keys that they let each tile of rows skip or take whole."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from gemmsmith.graph import states, views
from gemmsmith.graph.dtypes import BOOL, INT32
from gemmsmith.graph.elementwise import apply, where
from gemmsmith.graph.folding import as_constant
from gemmsmith.graph.nodes import VIEWS, Node, constant, in_order, node, with_args
from gemmsmith.kernel.chains import ChainTiling
from gemmsmith.schedule.chains.frames import Frame, number_of
from gemmsmith.schedule.chains.intervals import Intervals

_MOST_TILES = 1 << 20
"""Beyond this many in a matrix, several tiles of keys are judged together."""

_MOST_CONDITIONS = 8
_WORTH_A_KERNEL = 1 << 18  # elements of the middle


def masks_of(frame: Frame, tiles: Sequence[Node], is_online: bool) -> dict[Node, bool]:
    """The conditions that can make every weight zero, each with the value that does not."""
    nothing = -math.inf if is_online else 0
    return {
        condition: not value
        for condition in _conditions(frame, tiles)
        for value in (False, True)
        if all(number_of(x) == nothing for x in _assuming(frame, tiles, {condition: value}))
    }


def analyse(
    frame: Frame, tiles: Sequence[Node], is_online: bool, tiling: ChainTiling
) -> tuple[Sequence[Node], Node | None]:
    """The tiles where nothing is masked, and the `ChainProblem.ranges`."""
    keeps = masks_of(frame, tiles, is_online)
    is_known = _needs_no_input(list(keeps))
    is_small = math.prod(frame.shape) < _WORTH_A_KERNEL or frame.shape[-1] <= 2 * tiling.keys
    if not keeps or (is_small and not is_known):
        return tiles, None
    ranges = _ranges(frame, keeps, tiling)
    return _assuming(frame, tiles, keeps), as_constant(ranges) if is_known else ranges


def _needs_no_input(roots: Sequence[Node]) -> bool:
    def is_other_work(x: Node) -> bool:
        return not (x.is_elementwise or x.op in (*VIEWS, "position", "constant"))

    return not any(map(is_other_work, in_order(roots, stop=is_other_work)))


def _conditions(frame: Frame, tiles: Sequence[Node]) -> list[Node]:
    """The booleans that choose between numbers or become numbers, and that need no product."""
    late, found = set(frame.firsts), dict[Node, None]()
    for x in frame.work_for(tiles):
        args = () if frame.is_read(x) else x.args
        if not late.isdisjoint(args):
            late.add(x)
        if args and x.op in ("where", "cast") and args[0].dtype == BOOL != x.dtype:
            found[args[0]] = None
    return [x for x in found if x not in late and x.shape[-1:] > (1,)][:_MOST_CONDITIONS]


def _assuming(frame: Frame, tiles: Sequence[Node], facts: Mapping[Node, bool]) -> list[Node]:
    new = {x: constant(value, BOOL) for x, value in facts.items()}
    for old in frame.work_for(tiles):
        if old not in new and not frame.is_read(old) and not new.keys().isdisjoint(old.args):
            new[old] = _simplified(with_args(old, (new.get(arg, arg) for arg in old.args)))
    return [new.get(x, x) for x in tiles]


def _simplified(x: Node) -> Node:
    """What is masked counts as finite, since a kernel may never look at it."""
    numbers = list(map(number_of, x.args))
    if None not in numbers:
        return as_constant(node(x.op, x.args, (), x.dtype, x.detail))
    match x.op, numbers:
        case "where", _ if numbers[0] is not None:
            return x.args[1 if numbers[0] else 2]
        case ("add" | "subtract", [_, 0]) | ("multiply", [_, 1]) | ("multiply" | "divide", [0, _]):
            return x.args[0]
        case ("add", [0, _]) | ("multiply", [1, _] | [_, 0]):
            return x.args[1]
        case ("add", [_, _]) | ("subtract", [_, None]) if -math.inf in numbers:
            return constant(-math.inf, x.dtype)
    return x


def _ranges(frame: Frame, keeps: Mapping[Node, bool], tiling: ChainTiling) -> Node:
    *_, rows, keys = frame.shape
    down, axis = -(-rows // tiling.rows), frame.keys
    step = tiling.keys * -(-down * keys // (tiling.keys * _MOST_TILES))
    across, intervals = -(-keys // step), Intervals(frame, tiling.rows, step)
    bounds = [intervals.of(x if keep else apply(np.invert, x)) for x, keep in keeps.items()]
    is_whole, is_visited = (
        reduce(partial(apply, np.bitwise_and), x) for x in zip(*bounds, strict=True)
    )
    units = (1,) * axis
    place = node("position", (), (*units, across), INT32, axis)

    def find(kind: str, holds: Node, value: Node, otherwise: int) -> Node:
        return states.reduce(kind, where(holds, value, constant(otherwise, INT32)), axis)[0]

    stop = find("max", is_visited, apply(np.add, place, 1), 0)
    first, whole = (find("min", x, place, across) for x in (is_visited, is_whole))
    is_later = apply(np.bitwise_and, apply(np.invert, is_whole), apply(np.greater, place, whole))
    table, column = stop, node("position", (), (*units, 4), INT32, axis)
    for number, value in enumerate((first, whole, find("min", is_later, place, across))):
        table = where(apply(np.equal, column, number), apply(np.minimum, value, stop), table)
    table = apply(np.minimum, apply(np.multiply, table, step), keys)
    return views.broadcast_to(table, (*table.shape[:-2], down, 4))
