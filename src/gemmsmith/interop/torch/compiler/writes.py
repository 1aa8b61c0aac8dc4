"""Covers the writes in place that AOTAutograd gets wrong when it turns them into new values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._guards import TracingContext

_TO_LISTS = {
    function
    for name, function in vars(torch).items()
    if name.startswith("_foreach_") and name.endswith("_")
}
_TO_VIEWS = {
    *("as_strided_", "detach_", "resize_", "resize_as_", "set_", "squeeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
}


def changes_a_view(module: fx.GraphModule) -> bool:
    """Dynamo's example of such a tensor shows only the shape that it ends with."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
    return any(getattr(x, "__name__", x).partition(".")[0] in _TO_VIEWS for x in calls)


def remove_idle_dropout(module: fx.GraphModule) -> None:
    """Idle dropout returns its input. AOTAutograd would copy it, and later writes would be lost."""
    for node in list(module.graph.nodes):
        if node.target is F.dropout or node.target is torch.dropout:
            given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
            if given.get("training", given.get("train")) is False or given.get("p") == 0:
                node.replace_all_uses_with(given["input"])
                module.graph.erase_node(node)
    module.recompile()


def loses_a_gradient(module: fx.GraphModule) -> bool:
    """Whether the backward pass may skip a `torch._foreach_mul_`, or the like, in this graph."""
    return any(
        getattr(source.meta.get("example_value"), "grad_fn", None) is not None
        for node in module.graph.nodes
        if node.target in _TO_LISTS
        for source in node.all_input_nodes
    )


def hides_writes(graph: fx.Graph) -> bool:
    """Whether Dynamo's graph may have a write that leaves no new version."""
    targets = (node.target for node in graph.nodes)
    return any(x in _TO_LISTS or x is torch._C._autograd._get_data_attr for x in targets)  # type: ignore[attr-defined]


def are_unwritten(graph: fx.Graph, examples: Sequence[torch.Tensor]) -> bool:
    """Whether nothing in Dynamo's graph writes to them."""
    return not (hides_writes(graph) or any(x.is_inference() or x._version for x in examples))


def guarded(
    compiler: Callable[..., Callable[..., Any]], module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """The compiled graph, for all calls but those that write to arguments which may overlap.

    AOTAutograd takes them to overlap as the examples do, and has no guard against a change. If
    the examples do overlap, it can fail on symbolic sizes.
    """
    dense = [i for i, x in enumerate(examples) if getattr(x, "layout", None) == torch.strided]

    def share_storage(arguments: Sequence[Any]) -> bool:
        return len({arguments[i].untyped_storage()._cdata for i in dense}) < len(dense)

    if share_storage(examples) and _seems_to_write(module):
        return module.forward
    compiled = compiler(module, examples)
    metadata: Any = TracingContext.get().fw_metadata
    if not any(argument.mutates_data for argument in metadata.input_info):
        return compiled
    if share_storage(examples):
        return module.forward
    return lambda *arguments: (module if share_storage(arguments) else compiled)(*arguments)


def _seems_to_write(module: fx.GraphModule) -> bool:
    """From what Dynamo saw of its arguments. Only AOTAutograd finds every write."""
    inputs = (x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder"))
    has_new_version = any(getattr(x, "_version", 0) for x in inputs)
    return has_new_version or any(node.target in _TO_LISTS for node in module.graph.nodes)
