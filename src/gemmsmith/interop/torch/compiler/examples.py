"""What is known of a node's value while its graph is compiled: a fake tensor, or a size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from gemmsmith.cuda import targets
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.dtypes import numpy_dtype

Order = tuple[int, ...]
"""A tensor's axes, from the outermost in memory."""


def example_of(x: Any) -> Any:
    """Dynamo and AOTAutograd keep it under different names. A constant is its own."""
    return x.meta.get("val", x.meta.get("example_value")) if isinstance(x, fx.Node) else x


def first_tensor(node: fx.Node) -> Any:
    return next(x for x in tree_leaves(example_of(node)) if isinstance(x, Tensor))


def hint(size: Any) -> int:
    """A symbolic size's present value. Asking it directly would fix it."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    if type(value) is not int:
        raise TypeError("only whole numbers that depend on no tensor's values are fused")
    return value


def size_of(node: fx.Node) -> int:
    return math.prod(map(hint, first_tensor(node).shape))


def are_equal(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whatever the symbolic sizes turn out to be."""
    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def order_of(x: Tensor) -> Order:
    """An axis of length 1 goes inside the one whose stride it shares."""
    steps = [(-hint(step), -hint(size)) for step, size in zip(x.stride(), x.shape, strict=True)]
    return tuple(sorted(range(x.ndim), key=steps.__getitem__))


def gpu_target(device: torch.device) -> str | None:
    """None for the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        raise TypeError(f"there are no kernels for {device}")
    major, minor = torch.cuda.get_device_capability(device)
    try:
        return targets.best_for(10 * major + minor).name
    except RuntimeError as error:
        raise TypeError(*error.args) from None


def stand_in(example: Any) -> Any:
    """A traced array or a number, at the present sizes. What cannot be fused is a `TypeError`."""
    if isinstance(example, tuple | list):
        return [stand_in(each) for each in example]
    if not isinstance(example, Tensor):
        return hint(example)
    if type(example) is not FakeTensor or example.layout != torch.strided or example.is_nested:
        raise TypeError("only plain dense tensors are fused")
    gpu_target(example.device)
    order_of(example)  # its strides must be known too
    return Traced(Node("input", (), tuple(map(hint, example.shape)), numpy_dtype(example.dtype)))


def is_plain(*examples: Any) -> bool:
    """Whether they are tensors that can be fused, on one device."""
    if not all(isinstance(x, Tensor) and x.device == examples[0].device for x in examples):
        return False
    try:
        stand_in(examples)
    except TypeError:
        return False
    return True
