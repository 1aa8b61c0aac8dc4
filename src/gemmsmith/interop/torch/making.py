"""Makes symbols of the new tensors that a traced function asks for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gemmsmith.graph import purity
from gemmsmith.graph.errors import FusionError, refusal, spelled
from gemmsmith.interop.torch import constants
from gemmsmith.interop.torch.functions.factories import FACTORIES
from gemmsmith.interop.torch.stand_ins import described, fixed
from gemmsmith.interop.torch.symbols import Symbol, apply, symbols_in, with_stand_ins, wrapped
from gemmsmith.operands.foreign import map_tree

purity.trust([*FACTORIES, *constants.BY_VALUE])


class Factories(TorchFunctionMode):
    """In this thread, makes symbols of new tensors, such as those of `torch.arange`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if function in constants.BY_VALUE:
            return _by_value(function, args, options)
        is_sample = str(options.get("device")) == "meta" or (
            function is torch.empty and args == (0,)
        )
        if function not in FACTORIES or is_sample:
            return function(*args, **options)
        return spelled(described(function), apply, FACTORIES[function], *args, **options)


@contextmanager
def making_symbols() -> Iterator[None]:
    """No mode sees `torch.from_numpy`, so only its error tells that it was given a symbol."""
    try:
        with Factories():
            yield
    except TypeError as error:
        if str(error) != "expected np.ndarray (got Symbol)":
            raise
        message = "cannot fuse torch.from_numpy of a traced array\nUse torch.as_tensor."
        raise FusionError(message) from error


def _by_value(function: Any, args: Any, options: dict[str, Any]) -> Any:
    given = with_stand_ins(args[0]) if args else None
    if function is torch.as_tensor and type(given) is Symbol:
        return given.to(options.get("dtype") or next(iter(args[1:]), given.dtype))
    if function is torch.tensor and type(given) is Symbol and not options.get("requires_grad"):
        return given.detach().to(options.get("dtype") or given.dtype, copy=True)
    if isinstance(given, list | tuple) and symbols_in(given):
        raise refusal(f"{described(function)} of a list of tensors", "Use torch.stack.")
    has_arrays = any(hasattr(x, "shape") and x.shape for x in tree_leaves((args, options)))
    if has_arrays or options.get("requires_grad") or symbols_in((args, options)):
        return function(*args, **options)
    args, options = map_tree((args, options | {"device": "cpu"}), fixed)
    return wrapped(constants.as_traced(constants.computed(function, args, options)))
