"""Functions that PyTorch writes in Python, as formulas of others. Their own bodies are traced."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.nn.functional as F

_CHECKS = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"


def _opened(function: Any) -> Callable[..., Any]:
    """A copy that does not hand its call back to its arguments."""
    names = function.__globals__ | dict.fromkeys(_CHECKS, lambda *_: False)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


BODIES = {x: _opened(x) for x in (F.multi_head_attention_forward, F.softmin, F.tanhshrink)}
