"""Arithmetic on coordinates in 32 bits, where that cannot overflow. It takes half the registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from gemmsmith.graph.dtypes import INT32, INT64
from gemmsmith.graph.nodes import Node, constant, node, numbers_of, with_args
from gemmsmith.graph.operations import COMPARISONS
from gemmsmith.schedule.chains.frames import Frame

_LARGEST_RESULT: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.add,
    "maximum": max,
    "minimum": max,
    "negative": abs,
    "absolute": abs,
    "multiply": operator.mul,
}
"""From the largest magnitude of each argument."""


def narrowed(frame: Frame, tiles: Sequence[Node]) -> list[Node]:
    short: dict[Node, tuple[Node, int]] = {}  # each with its largest magnitude
    new: dict[Node, Node] = {}
    for x in frame.work_for(tiles):
        new[x] = x if frame.is_read(x) else with_args(x, map(new.__getitem__, x.args))
        if x in frame.sources or x in frame.firsts or not short.keys() >= {*x.args}:
            continue
        args, largest = [short[y][0] for y in x.args], [short[y][1] for y in x.args]
        if x.op == "cast" or x.op in COMPARISONS:
            new[x] = with_args(x, args)
        elif x.dtype == INT64 and x.op == "constant":
            if abs(value := numbers_of(x)[0]) < 2**31:
                short[x] = constant(value, INT32), abs(value)
        elif x.dtype == INT64 and (x.op == "position" or x.op in _LARGEST_RESULT):
            most = _LARGEST_RESULT[x.op](*largest) if args else x.size
            if most < 2**31:
                short[x] = node(x.op, args, x.shape, INT32, x.detail), most
    return [new[x] for x in tiles]
