"""Records a call for autograd. Its backward pass is one more traced call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.autograd import forward_ad

from gemmsmith.api.fused import named
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.handle import Handle, current
from gemmsmith.dispatch.programs import Program
from gemmsmith.graph import dtypes, purity, tracing, views
from gemmsmith.graph.elementwise import apply, convert
from gemmsmith.graph.errors import FusionError
from gemmsmith.graph.gradients import pulled_back, sources
from gemmsmith.graph.nodes import Node, constant, in_order, substituted
from gemmsmith.graph.saving import (
    as_kept,
    is_better_early,
    logsumexp_states,
    row_statistics,
    worth_saving,
)
from gemmsmith.graph.trace import Graph
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.tensors import new_tensors
from gemmsmith.operands.arguments import Travelling
from gemmsmith.operands.devices import is_resident


class _Forward(NamedTuple):
    """A program that gives a graph's results, and then the values that are `saved` of it.

    If it `is_early`, it gives the wanted gradients in their place, for a seed of 1.
    """

    program: Program
    saved: tuple[Node, ...]
    is_early: bool = False


_saving: WeakKeyDictionary[Call, dict[tuple[bool, ...], _Forward]] = WeakKeyDictionary()


def recorded(call: Call, arrays: list[Any], inputs: Sequence[Any]) -> Any:
    """`inputs` has the tensor for each of the `arrays` that was made from one."""
    if not call.gives_plain_arrays:
        raise TypeError("a Quantized or Planar result cannot have a gradient; detach the tensors")
    return call.graph.collect(list(_Recorded.apply(call, arrays, *inputs)))  # type: ignore[no-untyped-call]


def refuse_tangents(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors if forward_ad._current_level >= 0 else ():
        if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError("gemmsmith has no forward-mode gradients")


class _Recorded(torch.autograd.Function):
    """It saves the inputs, a softmax's statistics and on a GPU deep products. No more is kept."""

    @staticmethod
    def forward(context: Any, call: Call, arrays: list[Any], *inputs: Any) -> tuple[Any, ...]:
        context.handle, context.graph = handle, graph = current(), call.graph
        program, context.saved, is_early = _forward(call, arrays, context.needs_input_grad[2:])
        values = new_tensors(program, handle, arrays)
        results, kept = values[: len(graph.results)], values[len(graph.results) :]
        context.early, kept = (kept, []) if is_early else (None, kept)
        wanted = set(compress(graph.inputs, context.needs_input_grad[2:]))
        context.sources = [own & wanted for own in sources(tuple(graph.results))]
        context.mark_non_differentiable(*compress(results, (not own for own in context.sources)))
        context.others = [None if isinstance(x, torch.Tensor) else _as_it_is(x) for x in inputs]
        tensors = (x if isinstance(x, torch.Tensor) else None for x in inputs)
        context.save_for_backward(*tensors, *kept)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        tensors, count = context.saved_tensors, len(context.others)
        inputs = [other or x for x, other in zip(tensors, context.others, strict=False)]
        reached = set().union(*compress(context.sources, (x is not None for x in gradients)))
        if not reached:
            return (None,) * (2 + count)
        wanted = tuple(node in reached for node in context.graph.inputs)
        # A saved value has no history, so a gradient of this gradient could not pass through it.
        saved, kept = ((), ()) if torch.is_grad_enabled() else (context.saved, tensors[count:])
        early, context.early = context.early, None  # it is scaled in place, so it serves once
        if early and not torch.is_grad_enabled() and _is_plain(seed := _only(gradients)):
            with context.handle:
                is_one = seed.is_cpu and seed.item() == 1  # a GPU's kernel finds that out
                found = early if is_one else [_scaled(x, seed, out=x) for x in early]
            rejoin(context.handle, found)
        else:
            with context.handle:  # autograd has threads of its own
                found = _backward(context.graph, wanted, saved, inputs, kept, gradients)
            rejoin(context.handle, found)
        remaining = iter(found)
        return None, None, *(next(remaining) if is_wanted else None for is_wanted in wanted)


def _only(gradients: Sequence[torch.Tensor | None]) -> torch.Tensor:
    return next(x for x in gradients if x is not None)


def _is_plain(tensor: torch.Tensor) -> bool:
    """It is not a stack of seeds, which would not fit in one gradient's memory."""
    functorch = torch._C._functorch
    return not (functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))


def _as_it_is(array: Any) -> Travelling:
    """Autograd cannot see a later write to an array of ours, so the backward pass gets a copy."""
    if is_resident(array):
        return Travelling(array.copy() if array.role and array.is_writable else array)
    may_change = type(array) is np.ndarray and (array.flags.writeable or array.nbytes < 1 << 16)
    return Travelling(array.copy(order="K") if may_change else array)


def _forward(call: Call, arrays: list[Any], wanted: tuple[bool, ...]) -> _Forward:
    known, graph = _saving.setdefault(call, {}), call.graph
    if wanted not in known:
        saved, more = _to_keep(call, arrays, wanted)
        longer = replace(graph, results=(*graph.results, *more))
        program = Program(call.name, longer, arrays, (), call.settings) if more else call.program
        known[wanted] = _Forward(program, saved, bool(more) and not saved)
    return known[wanted]


def _to_keep(
    call: Call, arrays: list[Any], wanted: tuple[bool, ...]
) -> tuple[tuple[Node, ...], list[Node]]:
    """The nodes to save and their forms in memory; or no nodes, and the gradients themselves."""
    graph, saves_products = call.graph, call.program.backend.saves_products
    if not saves_products and all(x.op != "reduce" for x in in_order(graph.results)):
        return (), []
    with tracing.recording(arrays):
        seeds = [Node("input", (), x.shape, x.dtype) for x in graph.results]
        try:
            gradients, _ = _gradients(graph, wanted, graph.inputs, seeds)
        except FusionError:  # the backward pass will say so, if it is ever run
            return (), []
    kept = row_statistics(graph.results, gradients)
    if not kept and is_better_early(graph.results, gradients):
        ones = {x: views.broadcast_to(constant(1, x.dtype), x.shape) for x in seeds}
        reached = frozenset().union(*sources(tuple(graph.results)))
        pairs = zip(compress(graph.inputs, wanted), gradients, strict=True)
        return (), substituted([y for x, y in pairs if x in reached], ones, lambda _: False)
    kept |= {x: x for x in logsumexp_states(graph.results, gradients)}
    for value in worth_saving(graph.results, gradients) if saves_products else ():
        kept.setdefault(value, as_kept(value, graph.results, gradients))
    return tuple(kept), list(kept.values())


def rejoin(handle: Handle, gradients: Sequence[torch.Tensor]) -> None:
    """Autograd expects them on the current stream, even if the handle names another."""
    on_gpu = [x for x in gradients if x.is_cuda]
    if handle._streams.gpu is not None and on_gpu:
        from gemmsmith.cuda.runtime.driver import gpu

        stream = torch.cuda.current_stream(on_gpu[0].device)
        gpu(on_gpu[0].get_device()).follow(handle._streams.gpu, stream.cuda_stream)
        for gradient in on_gpu:
            gradient.record_stream(stream)


def _gradients(
    graph: Graph,
    wanted: Sequence[bool],
    inputs: Sequence[Node],
    seeds: Sequence[Node | None],
    saved: Sequence[Node] = (),
) -> tuple[list[Node], list[Node]]:
    """Rebuild the graph on these inputs. Gives the `wanted` gradients, and its `saved` nodes."""
    ends, count = graph.findings.ends, len(graph.results)
    given = dict(zip(graph.inputs, inputs, strict=True))
    roots = substituted([*graph.results, *ends, *saved], given, lambda _: False)
    for node, (old, last) in zip(roots[count:], ends.items(), strict=False):
        tracing.use_ends(node, None, last, old in graph.findings.padded)
    found = pulled_back(roots[:count], seeds, list(compress(inputs, wanted)))
    return found, roots[count + len(ends) :]


def _trace_backward(
    graph: Graph, wanted: Sequence[bool], saved: Any, inputs: Any, kept: Any, gradients: Any
) -> list[Traced]:
    nodes = [(x.array if type(x) is Travelling else x).node for x in inputs]
    seeds = [None if gradient is None else gradient.node for gradient in gradients]
    found, replaced = _gradients(graph, wanted, nodes, seeds, saved)
    values = {old: convert(x.node, old.dtype) for old, x in zip(replaced, kept, strict=True)}
    return list(map(Traced, substituted(found, values, lambda _: False)))


def _trace_scaled(x: Traced, seed: Traced) -> Traced:
    """With one rounding. PyTorch would round the seed too."""
    dtype = dtypes.carried(x.dtype)
    factor = convert(views.reshape(seed.node, ()), dtype)
    return Traced(convert(apply(np.multiply, convert(x.node, dtype), factor), x.dtype))


purity.trust(immutable=[Graph, Node])
_backward = named("backward", _trace_backward)
_scaled = named("backward", _trace_scaled)
