"""The derivatives of element-wise operations, as traced NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.graph import elementwise
from gemmsmith.graph.traced import Traced

FLAT = frozenset({"floor", "ceil", "trunc", "rint", "sign", "floor_divide", "heaviside"})
"""Those whose derivative is zero wherever there is one."""


def _activation(name: str, x: Any) -> Any:
    return Traced(elementwise.activation(name, x.node))


def _gelu(y: Any, x: Any) -> Any:
    share = (1 + _activation("erf", x * math.sqrt(0.5))) / 2
    return share + x * np.exp(x * x * -0.5) * (2 * math.pi) ** -0.5


def _gelu_tanh(y: Any, x: Any) -> Any:
    scale = math.sqrt(8 / math.pi)
    share = _activation("sigmoid", scale * (x + 0.044715 * x**3))
    return share + x * share * (1 - share) * scale * (1 + 3 * 0.044715 * x * x)


def _silu(y: Any, x: Any) -> Any:
    share = _activation("sigmoid", x)
    return share + y * (1 - share)


def _winner(y: Any, x: Any, other: Any) -> Any:
    """A tie is shared, as in PyTorch."""
    return ((x == y) | (x != x) & (y != y)) / (1 + (x == other).astype(y.dtype))


Derivative = Callable[..., Any]

_OF_COPIES: tuple[Derivative, ...] = (lambda y, x: 1,)
_OF_EXTREMES: tuple[Derivative, ...] = (_winner, lambda y, a, b: _winner(y, b, a))
DERIVATIVES: dict[str, tuple[Derivative, ...]] = {
    **dict.fromkeys(("positive", "cast", "round"), _OF_COPIES),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _OF_EXTREMES),
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "subtract": (lambda y, a, b: 1, lambda y, a, b: -1),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -(a // b)),
    "fmod": (lambda y, a, b: 1, lambda y, a, b: -np.trunc(a / b)),
    "power": (
        lambda y, a, b: np.where(b == 0, 0, b * a ** (b - 1)),
        lambda y, a, b: np.where((a == 0) & (b >= 0), 0, y * np.log(a)),
    ),
    "hypot": (lambda y, a, b: a / y, lambda y, a, b: b / y),
    "arctan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "logaddexp": (lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)),
    "copysign": (lambda y, a, b: np.sign(a) * np.sign(y), lambda y, a, b: 0),
    "leaky_relu": (lambda y, x, s: np.where(x > 0, 1, s), lambda y, x, s: np.minimum(x, 0)),
    "negative": (lambda y, x: -1,),
    "fabs": (lambda y, x: np.sign(x),),
    "absolute": (
        lambda y, x: np.where(y == 0, 0, x.conj() / y) if x.dtype.kind == "c" else np.sign(x),
    ),
    "real": (lambda y, x: 1,),
    "imag": (lambda y, x: -1j,),
    "square": (lambda y, x: 2 * x,),
    "sqrt": (lambda y, x: 0.5 / y,),
    "cbrt": (lambda y, x: 1 / (3 * y * y),),
    "reciprocal": (lambda y, x: -y * y,),
    "deg2rad": (lambda y, x: math.pi / 180,),
    "rad2deg": (lambda y, x: 180 / math.pi,),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "expm1": (lambda y, x: y + 1,),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: 1 / (x * math.log(2)),),
    "log10": (lambda y, x: 1 / (x * math.log(10)),),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "sin": (lambda y, x: np.cos(x),),
    "cos": (lambda y, x: -np.sin(x),),
    "tan": (lambda y, x: 1 + y * y,),
    "sinh": (lambda y, x: np.cosh(x),),
    "cosh": (lambda y, x: np.sinh(x),),
    "tanh": (lambda y, x: 1 - y * y,),
    "arcsin": (lambda y, x: 1 / np.sqrt(1 - x * x),),
    "arccos": (lambda y, x: -1 / np.sqrt(1 - x * x),),
    "arctan": (lambda y, x: 1 / (1 + x * x),),
    "arcsinh": (lambda y, x: 1 / np.sqrt(x * x + 1),),
    "arccosh": (lambda y, x: 1 / np.sqrt(x * x - 1),),
    "arctanh": (lambda y, x: 1 / (1 - x * x),),
    "erf": (lambda y, x: np.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh,),
    "sigmoid": (lambda y, x: y * (1 - y),),
    "silu": (_silu,),
    "softplus": (lambda y, x: _activation("sigmoid", x),),
    "relu": (lambda y, x: ~(x <= 0),),
    "hardswish": (lambda y, x: np.where(x <= -3, 0, np.where(x < 3, x / 3 + 0.5, 1)),),
}
"""For each argument, the slope as a function of the result and of all the arguments."""
