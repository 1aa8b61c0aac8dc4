"""Cuts a captured program wherever one of its results is computed from another.

Autograd sees a graph that AOTAutograd compiled as a single operation. Left whole, the later result
would have no gradient with respect to the earlier.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.fx.passes.split_module import split_module


def split(module: fx.GraphModule) -> fx.GraphModule | None:
    """A module that calls the stages in turn, or None if one stage serves."""
    returned = {
        id(x) for node in module.graph.output_node().all_input_nodes for x in _tracked(node)
    }
    stages: dict[fx.Node, int] = {}
    stage = 0
    made: set[int] = set()  # the results that this stage has made or written
    unfinished: dict[fx.Node, int] = {}  # contexts such as autocast, with their remaining uses
    for node in module.graph.nodes:
        if not node.op.startswith("call"):
            stages[node] = stage
            continue
        read = {id(x) for source in node.all_input_nodes for x in _tracked(source)}
        written = {id(x) for x in _tracked(node)}
        if written and (made & read) - written and not any(unfinished.values()):
            stage, made = stage + 1, set()
        stages[node] = stage
        made |= written & returned
        for source in unfinished.keys() & node.all_input_nodes:
            unfinished[source] -= 1
        if node.meta.get("example_value") is None:
            unfinished[node] = len(node.users)
    if not stage:
        return None
    return split_module(module, module, stages.__getitem__, keep_original_order=True)


def _tracked(node: fx.Node) -> list[torch.Tensor]:
    """Its tensors that have gradients. An update in place gives the very tensor that it changes."""
    example = node.meta.get("example_value")
    values = example if isinstance(example, tuple | list) else [example]
    return [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]
