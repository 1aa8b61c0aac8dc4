"""Computes a node that needs no input, in a way that can be repeated for new sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith import ir
from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import Node, in_order, node
from gemmsmith.graph.tapes import Varying, derived


def as_constant(x: Node) -> Node:
    nodes = in_order([node("cast", [x], x.shape, carried(x.dtype))])
    sizes: dict[str, Any] = {}
    for each in nodes:
        _with_sizes(each, lambda size: sizes.setdefault(size.name, size))
    data = derived(_evaluated, nodes, list(sizes), *sizes.values())
    return node("constant", (), x.shape, x.dtype, data)


def _evaluated(nodes: list[Node], names: list[str], *sizes: Any) -> bytes:
    given, made = dict(zip(names, sizes, strict=True)), dict[Node, Node]()
    for old in nodes if sizes else ():
        shape, detail = _with_sizes(old, lambda size: given[size.name])
        made[old] = Node(old.op, tuple([made[x] for x in old.args]), shape, old.dtype, detail)
    last = made.get(nodes[-1], nodes[-1])
    return np.asarray(evaluate([last], ())[0], last.dtype).tobytes()


def _with_sizes(x: Node, change: Callable[[Varying], Any]) -> Any:
    return ir.map_leaves((x.shape, x.detail), lambda y: change(y) if type(y) is Varying else y)
