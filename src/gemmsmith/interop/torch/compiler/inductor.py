"""Hands Inductor a program, and takes our regions out of each graph before it lowers the rest."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from gemmsmith.interop.torch.compiler import ahead, attention, decompositions, regions
from gemmsmith.interop.torch.compiler.operators import BETTER_WHOLE

Settings = dict[str, Any]


def settings_for(
    module: fx.GraphModule, mode: str | None, options: Mapping[str, Any]
) -> Settings | None:
    """The changes to Inductor's configuration. None if it is not wanted, or cannot run here."""
    given = {name.replace("-", "_"): value for name, value in options.items()}
    is_wanted = given.pop("inductor", os.environ.get("GEMMSMITH_INDUCTOR") != "0")
    if not (is_wanted or given or mode):
        return None
    from torch._inductor import list_mode_options, list_options

    if unknown := [name for name in given if name not in list_options()]:
        raise ValueError(f"{unknown[0]!r} is an option of neither gemmsmith nor Inductor")
    of_mode = list_mode_options(mode or "default")
    # Our kernels take any sizes, so padding a product's operands would only copy them.
    settings = {"shape_padding": False, **of_mode, **given}
    return settings if is_wanted and _can_compile(module) else None


def _can_compile(module: fx.GraphModule) -> bool:
    """Work on the host needs a C++ compiler. Triton builds its launchers with a C compiler."""
    from torch._inductor import cpp_builder
    from torch.utils._triton import has_triton

    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    devices = {x.device.type for x in values if isinstance(x, torch.Tensor)}
    has_c = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if "cuda" in devices and not (has_c and has_triton()):
        return False
    try:
        if "cpu" in devices:
            cpp_builder.get_cpp_compiler()
    except RuntimeError:
        return False
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""
    return any(Path(folder, "Python.h").exists() for folder in folders)


def compiled(
    settings: Settings, module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """AOTAutograd's cache would mistake our program for Inductor's. Only graphs are cached."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    with config.patch(settings):
        table = decompositions.amended(dict(select_decomp_table()))

    def compile_functional(module: fx.GraphModule, examples: Any, **options: Any) -> Any:
        if not options.get("is_backward"):
            attention.keep_saved_results_apart(module.graph)
        regions.fuse(module.graph, rest_is_fused=True)
        for node in list(module.graph.nodes):
            if node.target in BETTER_WHOLE and node.target in table:
                _decompose(node, table)
        module.graph.eliminate_dead_code()
        module.recompile()
        with ahead.compiling(module.graph):
            return compile_fx_inner(module, examples, **options)

    later = {operator: rule for operator, rule in table.items() if operator not in BETTER_WHOLE}
    uncached = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with torch._functorch.config.patch(uncached):
        return compile_fx(module, examples, compile_functional, settings, later)  # type: ignore[return-value]


def _decompose(node: fx.Node, table: dict[Any, Callable[..., Any]]) -> None:
    """Rewrite an operator that no region took, as Inductor would have at the start."""
    sources, graph = node.all_input_nodes, node.graph

    def on_values(*values: Any) -> Any:
        given = dict(zip(sources, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    values = [x.meta["val"] for x in sources]
    fake_mode: Any = detect_fake_mode(values)
    with fake_mode, enable_python_dispatcher(), torch.no_grad():
        parts = make_fx(on_values, table)(*values).graph
    places = dict(zip(parts.find_nodes(op="placeholder"), sources, strict=True))
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(parts, places)
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
        return
    for item in list(node.users):
        item.replace_all_uses_with(result[item.args[1]])


def reset() -> None:
    """`torch.compiler.reset` calls this. It frees the CUDA graphs that Inductor recorded."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
