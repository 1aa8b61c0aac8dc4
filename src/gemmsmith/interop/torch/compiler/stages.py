"""Cuts a captured program wherever one of its results is computed from another.

Autograd sees a graph that AOTAutograd compiled as a single operation. Left whole, the later result
would have no gradient with respect to the earlier.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_map_only

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def compiled(
    module: fx.GraphModule, examples: Sequence[Any], compiler: Compiler
) -> Callable[..., Any]:
    """The program, with each stage compiled on its own.

    Under DDP, Dynamo has already cut it into buckets, and counts on one graph for each.
    """
    is_bucket = getattr(TracingContext.try_get(), "ddp_optimizer_ctx", None) is not None
    if is_bucket or (staged := _split(module)) is None:
        return compiler(module, examples)
    fake_mode: Any = detect_fake_mode(examples)
    fakes = tree_map_only(torch.Tensor, fake_mode.from_tensor, list(examples))
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # a stage may change it for the next
        _StageCompiler(staged, compiler, fake_mode).run(*fakes)
    staged.recompile()
    return staged.forward


class _StageCompiler(fx.Interpreter):
    """Runs the stages on fake tensors, which gives each the examples that it is compiled for."""

    def __init__(self, module: fx.GraphModule, compiler: Compiler, fake_mode: Any) -> None:
        super().__init__(module)
        self._compiler, self._fake_mode = compiler, fake_mode

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        stage = self.fetch_attr(target)
        output = stage.graph.output_node()
        is_single = isinstance(output.args[0], fx.Node)
        output.args = (tuple(output.all_input_nodes) if is_single else output.args[0] or (),)
        stage.recompile()
        # A backward pass is compiled later, and then reads its own stage's facts in the context.
        context = copy(TracingContext.get())
        context.fakify_first_call = True  # with the compiler's strides, which may not be eager's
        with torch.set_grad_enabled(torch.is_grad_enabled()), tracing(context):
            run = self._compiler(stage, args)
        context.fakify_first_call = False
        delattr(self.module, target)
        setattr(self.module, target, (lambda *given: run(*given)[0]) if is_single else run)
        with self._fake_mode, enable_python_dispatcher():
            results = run(*args)
        return results[0] if is_single else tuple(results)


def _split(module: fx.GraphModule) -> fx.GraphModule | None:
    """A module that calls the stages in turn, or None if one stage serves.

    Sizes that depend on values cannot be handed from one stage to the next.
    """
    returned = {
        id(x) for node in module.graph.output_node().all_input_nodes for x in _tracked(node)
    }
    stages: dict[fx.Node, int] = {}
    stage = 0
    made: set[int] = set()  # the results that this stage has made or written
    unfinished: dict[fx.Node, int] = {}  # contexts and tuples, with their remaining uses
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
        if not isinstance(node.meta.get("example_value"), torch.Tensor | torch.SymInt):
            unfinished[node] = len(node.users)
    if not stage or any("unbacked_bindings" in node.meta for node in module.graph.nodes):
        return None
    return split_module(module, module, stages.__getitem__, keep_original_order=True)


def _tracked(node: fx.Node) -> list[torch.Tensor]:
    """A node's tensors that need gradients. An update in place gives the tensor it changes."""
    example = node.meta.get("example_value")
    values = example if isinstance(example, tuple | list) else [example]
    return [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]
