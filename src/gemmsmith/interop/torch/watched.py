"""A copy of a quantised weight's values, through which no write is lost."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

Writing = Callable[[], AbstractContextManager[None]]


class Watched(Tensor):
    """A dense tensor. Each write to it or to its views runs inside `writing()`, which may refuse.

    Its copies and pickles are plain tensors.
    """

    _writing: Writing
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, values: Tensor, writing: Writing) -> Any:
        with torch.inference_mode(values.is_inference()), no_dispatch():
            made: Any = Tensor._make_subclass(cls, values)
        made._writing = writing
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with ExitStack() as stack:
            for target in written_by(operator, args, kwargs or {}):
                if isinstance(target, cls):
                    stack.enter_context(target._writing())
            with no_dispatch():
                result = operator(*args, **(kwargs or {}))
        if not (operator.is_view and isinstance(source := args[0], cls)):
            return result

        def watched(x: Tensor) -> Tensor:  # `to` and `contiguous` may have copied it
            is_view = type(x) is Tensor and torch._C._is_alias_of(x, source)  # type: ignore[attr-defined]
            return cls(x, source._writing) if is_view else x

        return tree_map_only(Tensor, watched, result)

    def _plain(self) -> Tensor:
        with no_dispatch():
            return self.detach()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._plain().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().clone().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_stored(self._plain()).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Any:
        return self._as_stored(self._plain().clone())

    def _as_stored(self, values: Tensor) -> Tensor:
        """`load_state_dict(assign=True)` makes parameters of these."""
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(values, self.requires_grad) if is_parameter else values


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an ATen operator's schema says that it changes."""
    parameters = operator._schema.arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
    )
