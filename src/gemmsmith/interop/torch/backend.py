"""The back end for `torch.compile`: each product and the work after it become one call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import fx

import gemmsmith as gs
from gemmsmith.interop.torch import calls
from gemmsmith.interop.torch.modules import PACKED
from gemmsmith.interop.torch.tensors import is_transformed

_PRODUCTS = {
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "packed_linear",
}
_FOLLOWERS = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "abs"),
    *("exp", "log", "erf", "tanh", "sigmoid", "relu", "relu6", "leaky_relu", "hardtanh", "gelu"),
    *("silu", "hardswish", "softplus", "clamp", "masked_fill", "dropout", "to", "float"),
    *("layer_norm", "batch_norm", "softmax"),
}
_IN_PLACE = {
    operator.iadd: "add",
    operator.isub: "sub",
    operator.imul: "mul",
    operator.itruediv: "div",
}

Region = list[fx.Node]


def compile_graph(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What cannot be fused is left to PyTorch, as it is."""
    if any(is_transformed(node.meta.get("example_value")) for node in module.graph.nodes):
        return module.forward
    for node in list(module.graph.nodes):
        if node.target is torch.ops.gemmsmith.linear.default:
            with module.graph.inserting_before(node):
                packed = module.graph.call_function(packed_weight, (node.args[1],))
            node.target, node.args = packed_linear, (node.args[0], packed, node.args[2])
    for region in _regions(module.graph):
        while region and not _replace(module.graph, region):
            region = region[:-1]
    module.recompile()
    return module.forward


def packed_weight(key: int) -> gs.Packed:
    return PACKED[key]


def packed_linear(x: Any, weight: gs.Packed, bias: Any) -> Any:
    y = gs.matmul(x, weight)
    return y if bias is None else y + bias


def _name(node: fx.Node) -> str:
    """Of its function or method, without the mark of an update in place."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = _IN_PLACE.get(node.target) or getattr(node.target, "__name__", node.target)  # type: ignore[arg-type]
    return str(name).removesuffix("_")


def _updates(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    is_marked = name.endswith("_") and not name.endswith("__") and node.op.startswith("call")
    has_flag = node.kwargs.get("inplace") or "out" in node.kwargs
    is_operator = getattr(operator, name, None) is node.target and name.startswith(
        ("i", "set", "del")
    )
    is_flagged_by_place = _name(node) in (
        "relu",
        "relu6",
        "silu",
        "hardswish",
        "hardtanh",
        "leaky_relu",
        "dropout",
    )
    return bool(
        is_marked or has_flag or is_operator or (is_flagged_by_place and node.args[-1] is True)
    )


def _regions(graph: fx.Graph) -> list[Region]:
    """A region runs where its last node stood. So it closes once anything else uses or may change
    its values or its inputs, or changes the mode that it runs in.
    """
    closed: list[Region] = []
    growing: list[Region] = []
    for node in graph.nodes:
        feeding = [region for region in growing if any(x in region for x in node.all_input_nodes)]
        is_own = any(node.args and node.args[0] in region for region in feeding)
        is_safe = not _updates(node) or (is_own and len(node.all_input_nodes[0].users) == 1)
        if feeding and _name(node) in _FOLLOWERS and is_safe:
            growing = [*(x for x in growing if x not in feeding), sorted([node, *chain(*feeding)])]
            continue
        has_effect = node.op.startswith("call") and (_updates(node) or not node.users)
        ending = growing if has_effect else feeding
        closed, growing = closed + ending, [x for x in growing if x not in ending]
        if _name(node) in _PRODUCTS and not _updates(node):
            growing.append([node])
    return closed + growing


def _replace(graph: fx.Graph, region: Region) -> bool:
    """Put one fused call in the region's place, if that gives the same kind of results."""
    inputs = list(
        dict.fromkeys(x for node in region for x in node.all_input_nodes if x not in region)
    )
    outputs = [node for node in region if any(user not in region for user in node.users)]
    inner = fx.Graph()
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in region:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in outputs))
    fused = gs.fuse(fx.GraphModule(torch.nn.Module(), inner).forward)
    formats = [_memory_format(node.meta.get("example_value")) for node in outputs]
    if not outputs or None in formats or _are_linked(outputs):
        return False
    if not _agrees(fused, inputs, outputs):
        return False

    def run(*arguments: Any) -> list[torch.Tensor]:
        return [
            x.contiguous(memory_format=f)
            for x, f in zip(calls.call(fused, arguments, {}, None), formats, strict=True)
        ]

    run.__name__ = "_".join(["fused", *map(_name, region)])
    with graph.inserting_before(region[-1]):
        results = graph.call_function(run, tuple(inputs))
        for position, node in enumerate(outputs):
            picked = graph.call_function(operator.getitem, (results, position))
            picked.meta = node.meta
            node.replace_all_uses_with(picked, lambda user: user not in region)
    for node in reversed(region):
        graph.erase_node(node)
    return True


def _are_linked(outputs: Sequence[fx.Node]) -> bool:
    """Whether one may be another's alias or ancestor, which a fused call's results never are."""
    examples = [node.meta["example_value"] for node in outputs]
    storages = {x.untyped_storage()._cdata for x in examples}
    return len(storages) < len(examples) or sum(x.requires_grad for x in examples) > 1


def _memory_format(example: Any) -> torch.memory_format | None:
    """What follows a region may rely on its results' strides."""
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    if not isinstance(example, torch.Tensor) or not example.is_cpu:
        return None
    return next((x for x in formats if example.is_contiguous(memory_format=x)), None)


def _agrees(fused: gs.Fused, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> bool:
    """Whether it traces, to PyTorch's own dtypes. Under autocast, it does not."""
    try:
        with torch.no_grad():
            fused.plan(*map(_stand_in, inputs))
    except (TypeError, ValueError, KeyError):
        return False
    assert fused._for_tensors
    (call,) = fused._for_tensors._calls.values()
    wanted = [str(node.meta["example_value"].dtype) for node in outputs]
    return [f"torch.{result.dtype}" for result in call.graph.results] == wanted


def _stand_in(node: fx.Node) -> Any:
    if node.target is packed_weight:
        key = node.args[0]
        return PACKED[_stand_in(key) if isinstance(key, fx.Node) else key]  # type: ignore[index]
    example = node.meta["example_value"]
    if not isinstance(example, torch.Tensor):
        return _hint(example)
    if not example.is_cpu or example.layout != torch.strided:
        raise TypeError("only dense tensors on the CPU are fused")
    sizes, strides = ([_hint(x) for x in numbers] for numbers in (example.shape, example.stride()))
    return torch.empty_strided(sizes, strides, dtype=example.dtype)


def _hint(number: Any) -> Any:
    """A symbolic number's present value. Asking it directly would fix it."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number
