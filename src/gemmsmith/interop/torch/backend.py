"""The back end for `torch.compile`: products and their neighbours are ours, the rest Inductor's.

AOTAutograd turns the program into graphs of ATen operators that write to nothing, one for each of
the forward and backward passes. So an operator may run anywhere before its first use.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch._C._functorch import is_batchedtensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch.utils._pytree import tree_leaves

from gemmsmith.interop.torch.compiler import attention, inductor, losses, regions, stages, writes


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The `mode` and the `options` are Inductor's, but for the option that says to use it."""
    settings = inductor.settings_for(module, mode, options or {})
    if writes.loses_a_gradient(module):
        return module.forward
    writes.remove_idle_dropout(module)
    parts = [x for x in module.modules() if isinstance(x, fx.GraphModule)]  # checkpointed blocks
    if not any(_maps_a_batch(x) or writes.changes_a_view(x) for x in parts):
        for part in parts:
            attention.take_over(part.graph)
            losses.take_over(part.graph)
            part.recompile()
    compiler = _alone if settings is None else partial(inductor.compiled, settings)
    return stages.compiled(module, examples, partial(writes.guarded, compiler))


compile_graph.reset = inductor.reset  # type: ignore[attr-defined]


def _maps_a_batch(module: fx.GraphModule) -> bool:
    """`vmap` refuses our autograd functions, even on tensors that it does not map over."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(x, Tensor) and is_batchedtensor(x) for x in values)


def _alone(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What is not fused runs as it does in eager PyTorch."""

    def fused(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        regions.fuse(module.graph)
        return boxed_nop(module, examples)

    def forward(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        attention.keep_saved_results_apart(module.graph)
        return fused(module, examples)

    return aot_autograd(fw_compiler=forward, bw_compiler=fused)(module, examples)
