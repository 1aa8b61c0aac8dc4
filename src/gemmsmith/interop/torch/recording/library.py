"""The operator `gemmsmith::fused`: its kernel, and its rules for shapes, gradients and batches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from gemmsmith.dispatch.handle import current
from gemmsmith.graph import tracing
from gemmsmith.graph.gradients import pulled_back, sources
from gemmsmith.graph.nodes import Node
from gemmsmith.interop.torch.autograd import refuse_tangents, rejoin
from gemmsmith.interop.torch.dtypes import torch_dtype
from gemmsmith.interop.torch.recording import running, text
from gemmsmith.interop.torch.recording.batching import batched
from gemmsmith.interop.torch.recording.programs import BACKWARD, TENSOR, Outline, Program, order_of

LIBRARY: Any = torch.library.Library("gemmsmith", "FRAGMENT")  # type: ignore[no-untyped-call]
LIBRARY.define(
    "fused(str program, Tensor[] operands, SymInt[] sizes) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
FUSED = torch.ops.gemmsmith.fused.default


def dispatch(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    written, sizes = text.write(program)
    return list(FUSED(written, list(operands), sizes))


def new_results(program: Program, device: torch.device) -> list[Tensor]:
    return [
        torch.empty_permuted(x.shape, order, dtype=torch_dtype(x.dtype), device=device)
        for x, order in zip(program.results, program.orders, strict=True)
    ]


def _fake(written: str, operands: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    program = text.read(written, sizes)
    running.check_operands(program, operands)
    return new_results(program, running.device_of(program, operands))


def _with_autograd(written: str, operands: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    refuse_tangents(operands)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
        return _below_autograd(written, operands, sizes)
    given = written, sizes, forward_ad._is_fwd_grad_enabled()
    with enable_single_level_autograd_function():
        return list(_Recorded.apply(given, *operands))  # type: ignore[attr-defined]


def _below_autograd(written: str, operands: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return list(FUSED(written, operands, sizes))


class _Recorded(torch.autograd.function._SingleLevelFunction):
    """Like the node of one of PyTorch's own operators, it serves one level of `torch.func`."""

    @staticmethod
    def forward(context: Any, given: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        written, sizes, has_forward_mode = given
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(has_forward_mode):
            results = _below_autograd(written, operands, sizes)  # an outer level may record it too
        program = context.program = text.read(written, sizes)
        wanted = set(compress(program.inputs, context.needs_input_grad[1:]))
        context.handle, context.sources = current(), [x & wanted for x in sources(program.results)]
        context.mark_non_differentiable(*compress(results, (not own for own in context.sources)))
        context.save_for_backward(*operands)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        program, operands = context.program, context.saved_tensors
        is_given = tuple(x is not None for x in gradients)
        reached = set().union(*compress(context.sources, is_given))
        wanted = tuple(x in reached for x in program.inputs)
        if not reached:
            return (None,) * (1 + len(wanted))
        orders = tuple(order_of(x.shape, x.stride()) for x in compress(operands, wanted))
        backward = _gradient(program, wanted, is_given, orders)
        with context.handle:  # autograd has threads of its own
            found = dispatch(backward, [*operands, *compress(gradients, is_given)])
        rejoin(context.handle, found)
        remaining = iter(found)
        return None, *(next(remaining) if is_wanted else None for is_wanted in wanted)


def _gradient(
    program: Program, wanted: tuple[bool, ...], is_given: tuple[bool, ...], orders: Any
) -> Program:
    """From the inputs and the results' given gradients, to those of the wanted inputs."""
    results = list(compress(program.results, is_given))
    places = enumerate(results, len(program.inputs))
    seeds = [Node("input", (), x.shape, x.dtype, place) for place, x in places]
    inputs = (*program.inputs, *seeds)
    with tracing.recording([Outline(x.shape, x.dtype, torch.device("meta")) for x in inputs]):
        for ends, length, may_pad in program.ends():
            tracing.use_ends(ends, None, length, may_pad)
        found = pulled_back(results, seeds, list(compress(program.inputs, wanted)))
    storage = (*program.storage, *[TENSOR] * len(seeds))
    return Program(BACKWARD, inputs, storage, tuple(found), orders)


def _vmap(
    info: Any, axes: Any, written: str, operands: Sequence[Tensor], sizes: Sequence[Any]
) -> tuple[list[Tensor], list[int]]:
    program, count = text.read(written, sizes), info.batch_size
    is_batched = [axis is not None for axis in axes[1]]
    stacks = [x if i is None else x.movedim(i, 0) for x, i in zip(operands, axes[1], strict=True)]
    if not count:
        blanks = new_results(program, running.device_of(program, operands))
        results = [x.new_empty(0, *x.shape) for x in blanks]
    elif whole := batched(program, is_batched, count):
        results = dispatch(whole, stacks)
    else:
        pairs = list(zip(stacks, is_batched, strict=True))
        entries = ([x[i] if has_axis else x for x, has_axis in pairs] for i in range(count))
        each = [FUSED(written, entry, sizes) for entry in entries]
        results = list(map(torch.stack, zip(*each, strict=True)))
    return results, [0] * len(results)


LIBRARY.impl("fused", running.run, "CompositeExplicitAutograd")
LIBRARY.impl("fused", _with_autograd, "Autograd")
torch.library.register_fake(FUSED, _fake, lib=LIBRARY)
torch.library.register_vmap(FUSED, _vmap, lib=LIBRARY)
