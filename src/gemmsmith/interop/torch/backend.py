"""The back end for `torch.compile`: each product and the work after it become one call.

AOTAutograd first turns the program into graphs of ATen operators that write to nothing, one for
each of the forward and backward passes. So an operator may run anywhere before its first use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

from gemmsmith.interop.torch.compiler import batches, regions, stages


def compile_graph(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What cannot be fused is left to PyTorch, as it is."""
    _remove_idle_dropout(module)
    return stages.compiled(module, examples, _compile_stage)


def _remove_idle_dropout(module: fx.GraphModule) -> None:
    """It gives the tensor itself. AOTAutograd would make a copy, which later writes would miss."""
    for node in list(module.graph.nodes):
        if node.target is F.dropout or node.target is torch.dropout:
            given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
            if given.get("training", given.get("train")) is False or given.get("p") == 0:
                node.replace_all_uses_with(given["input"])
                module.graph.erase_node(node)
    module.recompile()


def _compile_stage(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """AOTAutograd assumes that a written input overlaps the others as its example did."""
    inputs: list[Any] = [
        x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")
    ]
    dense = [i for i, x in enumerate(inputs) if getattr(x, "layout", None) == torch.strided]
    written = [i for i in dense if inputs[i]._version]

    def overlap(arguments: Sequence[Any]) -> bool:
        storages = {i: arguments[i].untyped_storage()._cdata for i in dense}
        counts = Counter(storages.values())
        return any(counts[storages[i]] > 1 for i in written)

    if written and overlap(examples):
        return module.forward
    compiled = aot_autograd(fw_compiler=_compile_functional)(module, examples)
    if not written:
        return compiled
    return lambda *arguments: (module if overlap(arguments) else compiled)(*arguments)


def _compile_functional(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    batches.restore(module.graph)
    regions.fuse(module.graph)
    return boxed_nop(module, examples)
