"""Some nodes of an ATen graph as one call: the operator `gemmsmith::region`.

It is traced when it runs, so that dynamic sizes need no guards. Equal subgraphs, as the layers of a
model have, share their traces, plans and kernels.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config

from gemmsmith.api.fused import named
from gemmsmith.backend.plans import Plan
from gemmsmith.backend.requests import Request
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Node, node, rewritten
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch import calls
from gemmsmith.interop.torch.compiler import costs
from gemmsmith.interop.torch.compiler.declarations import LIBRARY
from gemmsmith.interop.torch.compiler.examples import (
    Order,
    example_of,
    first_tensor,
    hint,
    order_of,
)
from gemmsmith.interop.torch.compiler.operators import (
    OPERATORS,
    PRODUCTS,
    QUANTIZED_LINEAR,
    RESHAPES,
    aten,
    is_view,
)
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.keyed import packed_for
from gemmsmith.interop.torch.linear import allows_tf32, trace_linear
from gemmsmith.interop.torch.recording.programs import Outline

_KNOWN: dict[str, Subgraph] = {}


class Subgraph:
    """Its inputs are `tensors` and then `sizes`. Its results are laid out as their examples are.

    `key` is the same in any process, since Inductor's cache keeps it in the code that it writes.
    """

    def __init__(self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> None:
        self.graph, inputs = fx.Graph(), inputs_of(nodes)
        copies = {x: self.graph.placeholder(f"input_{i}") for i, x in enumerate(inputs)}
        for x in nodes:
            args, kwargs = fx.map_arg((x.args, x.kwargs), copies.__getitem__)
            target = aten.reshape.default if x.target in RESHAPES else x.target  # any strides do
            copies[x] = self.graph.call_function(target, args, kwargs)  # type: ignore[arg-type]
        self.graph.output([copies[x] for x in outputs])

        self.orders = [order_of(example_of(x)) for x in outputs]
        quantized: list[Any] = [x for x in nodes if x.target is QUANTIZED_LINEAR]
        self._weights = {inputs.index(x.args[1]): _weight_of(x) for x in quantized}
        self.is_quantized = bool(quantized)
        self._in_tf32 = _allowed_tf32(nodes)
        self._rounded = [copies[x] for x in _needing_rounding(nodes, outputs)]
        labels = (_label(x) for x in nodes if not (is_view(x) or x.target is operator.getitem))
        self.name = "_".join(["fused", *labels])
        lines = [(getattr(x.target, "__name__", ""), x.args, x.kwargs) for x in self.graph.nodes]
        facts = lines, self.orders, self._in_tf32, self._rounded
        digest = hashlib.sha256(str(facts).encode()).hexdigest()
        self.key = f"{self.name[:100]} {digest[:32]}"

    def register(self) -> str:
        """Let the operator find it, by the key that this gives."""
        if _KNOWN.setdefault(self.key, self) is self:
            self._fused = named(self.name, self.trace)
        return self.key

    def trace(self, *arguments: Any) -> list[Any]:
        """The results, each with its axes in their order in memory."""
        results = zip(self._evaluated(arguments, self._traced), self.orders, strict=True)
        roots = [x.transpose(order).node for x, order in results]
        return list(map(Traced, rewritten(roots, partial(_with_tf32, self._in_tf32))))

    def outlines(self, examples: Sequence[Any]) -> tuple[list[Outline], list[int]]:
        """Its arguments at their present sizes. A plain weight stands for a quantised one."""
        arrays = [costs.outline(x) for x in examples if isinstance(x, Tensor)]
        for position, weight in self._weights.items():
            arrays[position] = weight
        return arrays, list(map(hint, examples[len(arrays) :]))

    def request(self, arrays: Sequence[Outline], sizes: Sequence[int]) -> Request:
        return costs.request_for(self.name, lambda *x: self.trace(*x, *sizes), arrays)

    def planned(self, arrays: Sequence[Outline], sizes: Sequence[int]) -> Plan:
        return costs.planned(self.request(arrays, sizes), arrays[0].device)

    def run(self, arguments: list[Any]) -> list[Tensor]:
        for position in self._weights:
            arguments[position] = packed_for(arguments[position])
        return list(map(_unpermuted, calls.call(self._fused, arguments, {}, None), self.orders))

    def blanks(self, arguments: list[Any]) -> list[Tensor]:
        results = self._evaluated(arguments, lambda x, args, kwargs: x.target(*args, **kwargs))
        return [
            torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
            for x, order in zip(results, self.orders, strict=True)
        ]

    def _traced(self, x: fx.Node, args: Any, kwargs: Any) -> Any:
        result = OPERATORS[x.target](*args, **kwargs)
        return result.astype(result.dtype) if x in self._rounded else result

    def _evaluated(self, arguments: Sequence[Any], step: Any) -> Any:
        values = dict(zip(self.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for x in self.graph.nodes:
            if x.op == "call_function":
                values[x] = step(x, *fx.map_arg((x.args, x.kwargs), values.__getitem__))
        return fx.map_arg(self.graph.output_node().args[0], values.__getitem__)


def subgraph_of(call: fx.Node) -> Subgraph:
    return _KNOWN[str(call.args[0])]


def inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """What they read from outside: the tensors, and then the sizes."""
    inside = set(nodes)
    found = dict.fromkeys(x for each in nodes for x in each.all_input_nodes if x not in inside)
    return sorted(found, key=lambda x: not isinstance(example_of(x), Tensor))


def _weight_of(layer: fx.Node) -> Outline:
    x, y = (costs.outline(example_of(each)) for each in (layer.args[0], layer))
    strides = y.shape[-1] * x.dtype.itemsize, x.dtype.itemsize
    return Outline((x.shape[-1], y.shape[-1]), x.dtype, x.device, strides)


def _label(x: Any) -> str:
    """For plans and profiles."""
    if x.target is trace_linear:
        return "matmul" if x.args[2] is None else "addmm"
    return str(x.target.overloadpacket.__name__).lstrip("_")


def _needing_rounding(nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> list[fx.Node]:
    """The narrow results that a region rounds for its own use. Others stay in float32.

    One that is stored must look the same to all its readers. Those that lead to a comparison or an
    integer are as in eager PyTorch, since the last bit may decide it.
    """
    inside, exact = set(nodes), set[fx.Node]()
    for x in reversed(nodes):
        if config.emulate_precision_casts or x in exact or not first_tensor(x).is_floating_point():
            exact.update(x.all_input_nodes)
    read = (x for x in nodes if not (is_view(x) or inside.isdisjoint(x.users)))
    return [x for x in read if (x in exact or x in outputs) and _is_narrow(example_of(x))]


def _is_narrow(example: Any) -> bool:
    return isinstance(example, Tensor) and dtypes.is_narrow(numpy_dtype(example.dtype))


def _allowed_tf32(nodes: Sequence[fx.Node]) -> list[str]:
    """The operations whose float32 operands PyTorch's settings let a GPU round."""
    products = [x for x in nodes if x.target in PRODUCTS and x.target is not QUANTIZED_LINEAR]
    settings = {"matmul": torch.backends.cuda.matmul, "conv": torch.backends.cudnn}
    return [
        op
        for op, own in settings.items()
        if any(allows_tf32(first_tensor(x), own) for x in products)
    ]


def _with_tf32(ops: Sequence[str], x: Node) -> Node:
    if x.op not in ops or any(arg.dtype != dtypes.FLOAT32 for arg in x.args[:2]):
        return x
    return node(x.op, x.args, x.shape, x.dtype, x.detail._replace(algorithm="tf32"))


def _unpermuted(x: Tensor, order: Order) -> Tensor:
    """In place, since autograd forbids writes to a view that a compiled graph returns."""
    layout = _layout(x.shape, order)
    return x if (x.shape, x.stride()) == layout else x.contiguous().as_strided_(*layout)


@lru_cache(maxsize=4096)
def _layout(permuted: Sequence[int], order: Order) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A result's shape and strides."""
    shape, strides, step = [0] * len(order), [0] * len(order), 1
    for axis, size in reversed([*zip(order, permuted, strict=True)]):
        shape[axis], strides[axis], step = size, step, step * max(size, 1)
    return tuple(shape), tuple(strides)


LIBRARY.define("region(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
REGION = torch.ops.gemmsmith.region.default


def _run(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return _KNOWN[key].run([*tensors, *sizes])


def _fake(key: str, tensors: list[Tensor], sizes: list[Any]) -> list[Tensor]:
    return _KNOWN[key].blanks([*tensors, *sizes])


LIBRARY.impl("region", _run, "CompositeExplicitAutograd")
torch.library.register_fake(REGION, _fake, lib=LIBRARY)
