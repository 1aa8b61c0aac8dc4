"""The element-wise functions that NumPy lacks.

Each has a function of traced arrays here, with its public signature and docstring. Listing that
in `__all__` makes it `gs.name`, which takes any array. Lowerings reach `ir.math` from inside a
function, so that it is imported only when a kernel is generated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from gemmsmith import ir
from gemmsmith.graph.operations.declaration import Operation
from gemmsmith.ir import Value, select

__all__ = [
    "erf",
    "gelu",
    "hardswish",
    "leaky_relu",
    "mish",
    "relu",
    "sigmoid",
    "silu",
    "softplus",
]


def _each(function: Callable[[float], float], x: Any) -> Any:
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _gated(x: Any, gate: Any) -> Any:
    """`x * gate`, with the limit of 0 at minus infinity."""
    return np.where(x == -np.inf, -0.0, x * gate)


def relu(x: Any) -> Any:
    """`max(x, 0)`. NaN stays NaN."""
    return x.activated(RELU)


RELU = Operation(
    name="relu",
    reference=lambda x: np.maximum(x, np.zeros((), x.dtype)),
    lower=lambda x: select(x < 0, 0, x),
    derivatives=[lambda y, x: ~(x <= 0)],
    torch="relu F.relu aten.relu.default",
    dtypes="same",
    tolerates_rounding=True,
)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """`x`, or `negative_slope * x` where it is negative."""
    return x.activated(LEAKY_RELU, negative_slope)


LEAKY_RELU = Operation(
    name="leaky_relu",
    arity=2,
    reference=lambda x, slope: np.where(x < 0, x * slope, x),
    lower=lambda x, slope: select(x < 0, x * slope, x),
    derivatives=[
        lambda y, x, slope: np.where(x > 0, 1, slope),
        lambda y, x, slope: np.minimum(x, 0),
    ],
    torch="F.leaky_relu aten.leaky_relu.default",
    tolerates_rounding=True,
)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return x.activated(SIGMOID)


def _sigmoid_reference(x: Any) -> Any:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


SIGMOID = Operation(
    name="sigmoid",
    reference=_sigmoid_reference,
    lower=lambda x: ir.math.sigmoid(x),
    derivatives=[lambda y, x: y * (1 - y)],
    aliases=("expit",),
    torch="sigmoid special.expit aten.sigmoid.default",
    cost="transcendental",
    approximate=lambda x: ir.math.approximate.sigmoid(x),
    tolerates_rounding=True,
)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return x.activated(SILU)


SILU = Operation(
    name="silu",
    reference=lambda x: _gated(x, _sigmoid_reference(x)),
    lower=lambda x: ir.math.silu(x),
    derivatives=[lambda y, x: (gate := sigmoid(x)) + y * (1 - gate)],
    torch="F.silu aten.silu.default",
    cost="transcendental",
    approximate=lambda x: ir.math.approximate.silu(x),
    is_gated=True,
    approximate_gate=SIGMOID.approximate,
    tolerates_rounding=True,
)


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`."""
    return x.activated(SOFTPLUS)


SOFTPLUS = Operation(
    name="softplus",
    reference=lambda x: np.logaddexp(x, 0),
    lower=lambda x: ir.math.softplus(x),
    derivatives=[lambda y, x: sigmoid(x)],
    torch="F.softplus aten.softplus.default",
    cost="transcendental",
    approximate=lambda x: ir.math.approximate.softplus(x),
    tolerates_rounding=True,
)


def hardswish(x: Any) -> Any:
    """`x * clip(x + 3, 0, 6) / 6`."""
    return x.activated(HARDSWISH)


def _lower_hardswish(x: Value) -> Value:
    gate = ir.lesser(ir.greater(x + 3, 0), 6) / 6
    return select(x < -3, -3, x) * gate


HARDSWISH = Operation(
    name="hardswish",
    reference=lambda x: _gated(x, np.clip(x + 3, 0, 6) / 6),
    lower=_lower_hardswish,
    derivatives=[lambda y, x: np.where(x <= -3, 0, np.where(x < 3, x / 3 + 0.5, 1))],
    torch="F.hardswish aten.hardswish.default",
    cost="division",
    is_gated=True,
)


def erf(x: Any) -> Any:
    """The error function."""
    return x.activated(ERF)


ERF = Operation(
    name="erf",
    reference=lambda x: _each(math.erf, x),
    lower=lambda x: ir.math.erf(x),
    derivatives=[lambda y, x: np.exp(-x * x) * (2 / math.sqrt(math.pi))],
    aliases=("erf",),
    torch="erf special.erf aten.erf.default",
    cost="transcendental",
)


def gelu(x: Any, approximate: Literal["none", "tanh"] = "none") -> Any:
    """`x` times the normal distribution function of `x`, or that function's tanh approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; choose 'none' or 'tanh'")
    return x.activated(GELU_TANH if approximate == "tanh" else GELU)


def _gelu_derivative(y: Any, x: Any) -> Any:
    gate = (1 + erf(x * math.sqrt(0.5))) / 2
    return gate + x * np.exp(x * x * -0.5) * (2 * math.pi) ** -0.5


GELU = Operation(
    name="gelu",
    reference=lambda x: _gated(x, _each(math.erfc, -x / math.sqrt(2)) / 2),
    lower=lambda x: ir.math.gelu(x),
    derivatives=[_gelu_derivative],
    torch="F.gelu aten.gelu.default",
    cost="transcendental",
    is_gated=True,
    tolerates_rounding=True,
)

_GELU_SCALE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _gelu_tanh_derivative(y: Any, x: Any) -> Any:
    gate = sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x**3))
    return gate + x * gate * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)


GELU_TANH = Operation(
    name="gelu_tanh",
    known_as='gs.gelu(approximate="tanh")',
    reference=lambda x: _gated(x, _sigmoid_reference(_GELU_SCALE * (x + _GELU_CUBIC * x**3))),
    lower=lambda x: ir.math.gelu_tanh(x),
    derivatives=[_gelu_tanh_derivative],
    cost="transcendental",
    approximate=lambda x: ir.math.approximate.gelu_tanh(x),
    is_gated=True,
    approximate_gate=lambda x: ir.math.approximate.gelu_gate(x),
    tolerates_rounding=True,
)


def mish(x: Any) -> Any:
    """`x * tanh(softplus(x))`. As in PyTorch, minus infinity gives NaN."""
    return x.activated(MISH)


def _lower_mish(x: Value) -> Value:
    """With e = exp(x), the gate is 1 - 2 / d, and also e (1 - (e^2 + e) / d), for d = e^2 + 2e + 2.

    Each sign of x takes the form whose fraction is small, which damps that fraction's errors.
    """
    scaled = ir.math.precise_exp(x, 64)  # e itself is subnormal sooner than x e is
    e, is_negative = scaled * 2.0**-64, x < 0
    fraction = select(is_negative, ir.multiply_add(e, e, e), 2) / ir.multiply_add(e, e + 2, 2)
    lead = select(is_negative, x * scaled, x)
    y = ir.multiply_add(-lead, fraction, lead)
    y = ir.copysign(select(is_negative, y * 2.0**-64, y), x)
    vanishes = x < -ir.math.exponential.SATURATION[x.type.bits]
    return select(x > 20, x, select(vanishes, x * 0, y))  # the gate is then 1, or 0


def _mish_derivative(y: Any, x: Any) -> Any:
    gate = np.tanh(softplus(x))
    return gate + x * sigmoid(x) * (1 - gate * gate)


MISH = Operation(
    name="mish",
    reference=lambda x: x * np.tanh(np.logaddexp(x, 0)),
    lower=_lower_mish,
    derivatives=[_mish_derivative],
    torch="F.mish aten.mish.default",
    cost="transcendental",
    tolerates_rounding=True,
)
