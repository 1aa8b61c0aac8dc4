"""Stands for a checkpoint's quantised weight while transformers renames, joins and places it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import gemmsmith as gs
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.tensors import CPU, to_tensor
from gemmsmith.operands.arrays import Array
from gemmsmith.operands.checkpoints.weights import Weight, rearranged

aten = torch.ops.aten
_COPIES = aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default


class Placeholder(Tensor):
    """A float tensor with no memory. `read` decodes its weight, transposed if it `is_transposed`.

    It follows copies, transposes, joins and cuts. Any other operator gets its dequantised values.
    """

    read: Callable[[], Weight]
    is_transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, shape: Sequence[int], dtype: Any, read: Callable[[], Weight], is_transposed: bool
    ) -> Self:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        made.read, made.is_transposed = read, is_transposed
        return made

    def weight(self, is_transposed: bool = False) -> Weight:
        return self.read() if is_transposed == self.is_transposed else self.read().mT

    def dequantized(self) -> Tensor:
        values = gs.Quantized._of(*self.weight().stored()).dequantize(numpy_dtype(self.dtype))
        return to_tensor(values).contiguous()  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        x, kwargs = args[0], kwargs or {}
        if operator in _COPIES:
            return cls(x.shape, kwargs.get("dtype") or x.dtype, x.read, x.is_transposed)
        if _exchanges_last_axes(operator, *args):
            shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
            return cls(shape, x.dtype, x.read, not x.is_transposed)
        if operator is aten.split.Tensor:
            return _cut(*args)
        if operator in (aten.cat.default, aten.stack.default) and all(type(y) is cls for y in x):
            if operator is aten.cat.default:
                return _joined(*args)
            if args[1:] in ((), (0,)):
                return _rearranged(np.stack, x, (len(x), *x[0].shape), -x[0].ndim - 1)
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
        return operator(*args, **kwargs)


def _exchanges_last_axes(operator: Any, x: Any, *axes: Any) -> bool:
    if operator not in (aten.t.default, aten.transpose.int, aten.permute.default):
        return False
    probe = torch.empty(tuple(range(2, 2 + x.ndim)), device="meta")
    return bool(operator(probe, *axes).shape == probe.mT.shape)


def _joined(parts: Sequence[Placeholder], axis: int = 0) -> Placeholder:
    shape = torch.cat([torch.empty(x.shape, device="meta") for x in parts], axis).shape
    axis = axis % len(shape) - len(shape)
    return _rearranged(partial(np.concatenate, axis=axis), parts, shape, axis)


def _cut(x: Placeholder, size: int, axis: int = 0) -> list[Placeholder]:
    axis = axis % x.ndim - x.ndim
    shapes = [piece.shape for piece in torch.empty(x.shape, device="meta").split(size, axis)]  # type: ignore[no-untyped-call]

    def piece(shape: Any, stop: int) -> Placeholder:
        lines = np.arange(stop - shape[axis], stop)
        return _rearranged(lambda arrays: arrays[0].take(lines, axis), [x], shape, axis)

    return list(map(piece, shapes, accumulate(shape[axis] for shape in shapes)))


def _rearranged(
    change: Callable[[list[Array]], Array], parts: Sequence[Placeholder], shape: Any, axis: int
) -> Placeholder:
    def read() -> Weight:
        return rearranged(change, [part.weight() for part in parts], axis)

    return Placeholder(shape, parts[0].dtype, read, False)
