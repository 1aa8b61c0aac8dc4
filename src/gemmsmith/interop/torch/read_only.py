"""What a packed layer shows as its weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_any, tree_map_only

_REFUSAL = "a packed weight cannot be changed in place; assign to it, or use load_state_dict"


class ReadOnly(torch.Tensor):
    """Models ask a weight for its dtype on every call, so its values are made only if used.

    Its views are read-only too, since a write to a copy would be lost.
    """

    _values_of: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(
        cls,
        values: Callable[[], torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        **how: Any,
    ) -> Any:
        made: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, **how)
        made._values_of = values
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        parameters, kwargs = function._schema.arguments, kwargs or {}
        given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        if tree_any(lambda x: isinstance(x, cls), written):
            raise RuntimeError(_REFUSAL)
        if function is torch.ops.aten.detach.default:
            return cls(args[0]._values_of, args[0].shape, args[0].dtype, strides=args[0].stride())
        args, kwargs = tree_map_only(cls, lambda x: x._values_of(), (args, kwargs))
        result = function(*args, **kwargs)
        if not function.is_view:
            return result
        memory = args[0].untyped_storage().data_ptr()  # `to` and `contiguous` may have copied it
        return tree_map_only(
            torch.Tensor,
            lambda x: cls._holding(x) if x.untyped_storage().data_ptr() == memory else x,
            result,
        )

    @classmethod
    def _holding(cls, values: torch.Tensor) -> Any:
        return cls(lambda: values, values.shape, values.dtype, strides=values.stride())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_REFUSAL)
        super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values_of().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._values_of().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._values_of().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values_of().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Any:
        return self._values_of().clone()
