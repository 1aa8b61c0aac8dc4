"""Groups each product of an ATen graph with the work that follows it, and makes them one call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from gemmsmith.api.fused import named
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch import calls
from gemmsmith.interop.torch.compiler.operators import (
    FOLLOWERS,
    OPERAND_VIEWS,
    OPERATORS,
    PRODUCTS,
    QUANTIZED_LINEAR,
)
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.linear import trace_linear
from gemmsmith.interop.torch.quantized import packed_for

Region = list[fx.Node]

_MOST_OPERATORS = 64
"""A longer epilogue takes long to compile, and saves little more."""


def fuse(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=QUANTIZED_LINEAR):
        with graph.inserting_before(node):
            node.update_arg(1, graph.call_function(packed_for, (node.args[1],)))
    for region in _regions(graph):
        _replace(graph, region)
    graph.eliminate_dead_code()


def is_fusible(node: fx.Node) -> bool:
    """Whether a node can be traced, with the shapes and dtypes that PyTorch gives."""
    if node.op != "call_function" or node.target not in OPERATORS:
        return False
    if node.target is QUANTIZED_LINEAR:
        return True
    try:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: _stand_in(x.meta.get("val")))
        found = OPERATORS[node.target](*args, **kwargs)
        wanted = _stand_in(node.meta.get("val"))
    except (TypeError, ValueError, OverflowError):
        return False
    return _forms(found) == _forms(wanted)


def _forms(results: Any) -> list[Any]:
    return [(x.shape, x.dtype) if x.size else x.shape for x in tree_leaves(results)]


def _stand_in(example: Any) -> Any:
    if isinstance(example, tuple | list):
        return [_stand_in(each) for each in example]
    if not isinstance(example, torch.Tensor):
        return _hint(example)
    if not example.is_cpu or example.layout != torch.strided or example.is_nested:
        raise TypeError("only dense tensors on the CPU are fused")
    shape = tuple(map(_hint, example.shape))
    _order(example)  # its strides must be known too
    return Traced(Node("input", (), shape, numpy_dtype(example.dtype)))


def _hint(number: Any) -> Any:
    """A symbolic number's present value. Asking it directly would fix it."""
    value = number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number
    if not isinstance(value, int | float | complex):
        raise TypeError("what depends on a tensor's values is not fused")
    return value


def _regions(graph: fx.Graph) -> list[Region]:
    """A region runs where its last node stood, so it closes once anything else reads from it."""
    closed: list[Region] = []
    growing: list[Region] = []
    for node in graph.nodes:
        feeding = [region for region in growing if any(x in region for x in node.all_input_nodes)]
        growing = [region for region in growing if region not in feeding]
        has_room = sum(map(len, feeding)) < _MOST_OPERATORS
        is_follower = node.target in FOLLOWERS and has_room and is_fusible(node)
        if feeding and (is_follower or node.target is operator.getitem):
            growing.append(sorted([node, *chain(*feeding)]))
            continue
        closed += feeding
        if node.target in PRODUCTS and is_fusible(node):
            growing.append([node])
    return closed + growing


def _replace(graph: fx.Graph, region: Region) -> None:
    outputs = [node for node in region if any(user not in region for user in node.users)]
    if not outputs:
        return
    views = [x for x in _inputs(region) if x.target in OPERAND_VIEWS and is_fusible(x)]
    nodes = sorted([*views, *region])
    inputs, inner = _inputs(nodes), fx.Graph()
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = inner.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    inner.output([copies[node] for node in outputs])

    name = "_".join(["fused", *(_label(x) for x in region if x.target is not operator.getitem)])
    run = _runner(name, inner, [_order(node.meta["val"]) for node in outputs])
    with graph.inserting_before(region[-1]):
        results = graph.call_function(run, tuple(inputs))
        for position, node in enumerate(outputs):
            picked = graph.call_function(operator.getitem, (results, position))
            picked.meta = node.meta
            node.replace_all_uses_with(picked, lambda user: user not in region)
    for node in reversed(region):
        graph.erase_node(node)


def _inputs(nodes: Region) -> list[fx.Node]:
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes))


def _label(node: Any) -> str:
    """For plans and profiles."""
    if node.target is trace_linear:
        return "matmul" if node.args[2] is None else "addmm"
    return str(node.target.overloadpacket.__name__).lstrip("_")


def _runner(name: str, graph: fx.Graph, orders: list[tuple[int, ...]]) -> Callable[..., Any]:
    fused = named(name, partial(_trace, graph))

    def run(*arguments: Any) -> list[torch.Tensor]:
        return list(map(_in_order, calls.call(fused, arguments, {}, None), orders))

    run.__name__ = name
    return run


def _trace(graph: fx.Graph, *arguments: Any) -> Any:
    """Each operator's result is rounded to its dtype, as it is in eager PyTorch."""
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            result = OPERATORS[node.target](*args, **kwargs)
            is_read = node.target not in OPERAND_VIEWS and any(x.op != "output" for x in node.users)
            is_narrow = isinstance(result, Traced) and dtypes.is_narrow(result.dtype)
            values[node] = result.astype(result.dtype) if is_read and is_narrow else result
    return list(fx.map_arg(graph.output_node().args[0], values.__getitem__))  # type: ignore[arg-type]


def _order(example: torch.Tensor) -> tuple[int, ...]:
    """A tensor's axes, from the innermost in memory."""
    steps = [(_hint(x), _hint(y)) for x, y in zip(example.stride(), example.shape, strict=True)]
    return tuple(sorted(range(example.ndim), key=steps.__getitem__))


def _in_order(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """What follows a region was traced with its results' strides, and may rely on them."""
    strides = _strides(x.shape, order)
    if x.stride() == strides:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


@lru_cache(maxsize=1024)
def _strides(shape: Sequence[int], order: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)
