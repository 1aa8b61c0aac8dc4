"""The back end for `torch.compile`: each product and the work after it become one call.

AOTAutograd first turns the program into graphs of ATen operators that write to nothing, one for
each of the forward and backward passes. So an operator may run anywhere before its first use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

from gemmsmith.interop.torch.compiler import batches, regions, stages, writes


def compile_graph(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What cannot be fused is left to PyTorch, as it is."""
    if writes.loses_a_gradient(module):
        return module.forward
    writes.remove_idle_dropout(module)
    return stages.compiled(module, examples, _compile_stage)


def _compile_stage(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    return writes.guarded(aot_autograd(fw_compiler=_compile_functional), module, examples)


def _compile_functional(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    batches.restore(module.graph)
    regions.fuse(module.graph)
    return boxed_nop(module, examples)
