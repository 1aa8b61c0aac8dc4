"""A traced call that stands alone, with no Python function behind it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Node, Shape, in_order
from gemmsmith.interop.torch.watchers import Unrecordable
from gemmsmith.operands.arrays import Array

TENSOR, PACKED, HOST = "tensor", "packed", "host"
BACKWARD = "backward"
Order = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """`orders` has each result's axes, from the outermost in memory. Sizes may be symbolic.

    An input's `storage` is `TENSOR`; `PACKED` for one that holds a `Packed` of a GPU; `HOST` for an
    array that goes with tensors of any device; or the name of the format whose panels its tensor
    holds.
    """

    name: str
    inputs: tuple[Node, ...]
    storage: tuple[str, ...]
    results: tuple[Node, ...]
    orders: tuple[Order, ...]

    def ends(self) -> Iterator[tuple[Node, int, bool]]:
        """Each array of group ends, the length of the axis that it cuts, and whether it may pad."""
        nodes = in_order(self.results)
        of_rows = {x.args[2] for x in nodes if x.op == "matmul" and x.detail.cut == "rows"}

        def may_pad(ends: Node) -> bool:
            return ends in of_rows or self.name == BACKWARD

        for x in nodes:
            if x.op == "matmul" and x.detail.cut:
                yield x.args[2], x.args[0].shape[x.detail.cut == "depth"], may_pad(x.args[2])
            elif x.op == "repeat":
                yield x.args[1], x.shape[x.detail], may_pad(x.args[1])
            elif x.op == "scan" and len(x.args) > x.detail.operands:
                yield x.args[-1], x.args[0].shape[x.detail.axis], False


@dataclass(frozen=True, eq=False)
class Outline:
    """What a trace may know of a tensor. Its `values` are there only if it has any."""

    shape: Shape
    dtype: DType
    device: torch.device
    strides: tuple[int, ...] = ()
    values: Any = None
    is_outline = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return _refuse_values() if self.values is None else self.values()  # type: ignore[no-any-return]


def _refuse_values() -> NoReturn:
    raise Unrecordable(
        "a shape depends on the values of `ends`, which this tensor does not have; "
        "give `ends` as a list, or use it in a product or a scan before `per_group`"
    )


def hint(size: Any) -> int:
    """A size's present value. Asking a symbolic one directly would fix it."""
    return size if type(size) is int else size.node.hint or 1


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """An axis of length 1 goes inside the one whose stride it shares."""
    steps = [(-hint(step), hint(size) == 1) for size, step in zip(shape, strides, strict=True)]
    return tuple(sorted(range(len(shape)), key=steps.__getitem__))
