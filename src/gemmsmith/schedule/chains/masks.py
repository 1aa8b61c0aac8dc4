"""Finds a middle's masks, and the keys that they let each tile of rows skip or take whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from gemmsmith.graph import states, views
from gemmsmith.graph.dtypes import BOOL, INT32
from gemmsmith.graph.elementwise import apply, where
from gemmsmith.graph.folding import as_constant
from gemmsmith.graph.nodes import VIEWS, Node, constant, in_order, node, with_args
from gemmsmith.kernel.chains import ChainTiling
from gemmsmith.schedule.chains import fills
from gemmsmith.schedule.chains.frames import Frame, number_of
from gemmsmith.schedule.chains.intervals import Intervals

_MOST_TILES = 1 << 20
"""Beyond this many in a matrix, several tiles of keys are judged together."""

_MOST_CONDITIONS = 8
_WORTH_A_KERNEL = 1 << 18  # elements of the middle
_and, _or = (partial(apply, x) for x in (np.bitwise_and, np.bitwise_or))


class Mask(NamedTuple):
    """Where `is_seen` fails, every weight is zero; with a `floor`, only if the peak is above it.

    The tiles are simpler where the `facts` hold.
    """

    is_seen: Node
    facts: Mapping[Node, bool]
    floor: float | None = None


class Skipping(NamedTuple):
    """The tiles where nothing is masked, the `ChainProblem.ranges`, and the masks' `floor`."""

    whole: Sequence[Node]
    ranges: Node | None = None
    floor: float | None = None


def masks_of(
    frame: Frame, tiles: Sequence[Node], is_online: bool, scale: float, takes_fills: bool
) -> list[Mask]:
    """What can make every weight zero. A finite fill counts only if the chain `takes_fills`."""
    nothing, found = -math.inf if is_online else 0, list[Mask | None]()

    def are_nothing(values: Sequence[Node]) -> bool:
        return all(number_of(x) == nothing for x in values)

    def filled(mask: Mask, masked: Sequence[Node], ceilings: Mapping[Node, float]) -> Mask | None:
        if is_online:
            floor = fills.floor_for(frame, masked[0], ceilings, scale)
            return None if floor is None else mask._replace(floor=floor)
        lows = fills.vanishing(frame, masked, ceilings)
        if not are_nothing(_assuming(frame, masked, dict.fromkeys(lows, 0))):
            return None
        return mask._replace(is_seen=reduce(_or, lows.values(), mask.is_seen))

    for condition, keeps in itertools.product(_conditions(frame, tiles), (True, False)):
        mask = Mask(_holds(condition, keeps), {condition: keeps})
        masked = _assuming(frame, tiles, {condition: not keeps})
        found.append(mask if are_nothing(masked) else None)
        if takes_fills and not found[-1]:
            found.append(filled(mask, masked, {}))
    for x in fills.added_masks(frame, tiles)[:_MOST_CONDITIONS] if takes_fills else ():
        is_low = apply(np.less_equal, x, fills.LOWEST)
        found.append(filled(Mask(apply(np.invert, is_low), {}), tiles, {x: fills.LOWEST}))
    return list(filter(None, found))


def analyse(
    frame: Frame, tiles: Sequence[Node], is_online: bool, scale: float, tiling: ChainTiling
) -> Skipping:
    size = math.prod(frame.shape)
    takes_fills = size >= tiling.worth_repeating and not (is_online and tiling.split_keys)
    masks = masks_of(frame, tiles, is_online, scale, takes_fills)
    is_known = _needs_no_input([x.is_seen for x in masks])
    is_small = size < _WORTH_A_KERNEL or frame.shape[-1] <= 2 * tiling.keys
    if not masks or (is_small and not is_known):
        return Skipping(tiles)
    ranges = _ranges(frame, masks, tiling)
    return Skipping(
        _assuming(frame, tiles, {x: y for mask in masks for x, y in mask.facts.items()}),
        as_constant(ranges) if is_known else ranges,
        max((x.floor for x in masks if x.floor is not None), default=None),
    )


def _holds(condition: Node, value: bool) -> Node:
    return condition if value else apply(np.invert, condition)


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


def _assuming(frame: Frame, tiles: Sequence[Node], facts: Mapping[Node, float]) -> list[Node]:
    new = {x: constant(value, x.dtype) for x, value in facts.items()}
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


def _ranges(frame: Frame, masks: Sequence[Mask], tiling: ChainTiling) -> Node:
    *_, rows, keys = frame.shape
    down, axis = -(-rows // tiling.rows), frame.keys
    step = tiling.keys * -(-down * keys // (tiling.keys * _MOST_TILES))
    across, intervals = -(-keys // step), Intervals(frame, tiling.rows, step)
    is_visited = reduce(_and, (intervals.of(x.is_seen)[1] for x in masks))
    facts = (_holds(*fact) for x in masks for fact in x.facts.items())
    is_whole = reduce(_and, (intervals.of(x)[0] for x in facts), is_visited)
    units = (1,) * axis
    place = node("position", (), (*units, across), INT32, axis)

    def find(kind: str, holds: Node, value: Node, otherwise: int) -> Node:
        return states.reduce(kind, where(holds, value, constant(otherwise, INT32)), axis)[0]

    stop = find("max", is_visited, apply(np.add, place, 1), 0)
    first, whole = (find("min", x, place, across) for x in (is_visited, is_whole))
    is_later = _and(apply(np.invert, is_whole), apply(np.greater, place, whole))
    table, column = stop, node("position", (), (*units, 4), INT32, axis)
    for number, value in enumerate((first, whole, find("min", is_later, place, across))):
        table = where(apply(np.equal, column, number), apply(np.minimum, value, stop), table)
    table = apply(np.minimum, apply(np.multiply, table, step), keys)
    return views.broadcast_to(table, (*table.shape[:-2], down, 4))
