"""The element-wise functions that NumPy lacks. On plain arrays each runs as a kernel of its own."""

from __future__ import annotations

from typing import Any, Literal

from gemmsmith.api.fused import named
from gemmsmith.graph import elementwise
from gemmsmith.graph.traced import Traced, as_node, as_term
from gemmsmith.operands import dynamo
from gemmsmith.operands.arrays import as_resident
from gemmsmith.operands.planar import Planar
from gemmsmith.operands.quantized import Quantized


def _trace(name: str, x: Any, *parameters: Any) -> Traced:
    return Traced(elementwise.activation(name, as_node(x), *map(as_term, parameters)))


activation = named("activation", _trace)


def as_argument(x: Any) -> Any:
    return x if isinstance(x, Traced | Planar | Quantized) else as_resident(x, "`x`")


def _apply(name: str, x: Any, *parameters: Any) -> Any:
    return activation(name, as_argument(x), *parameters)


@dynamo.operation
def relu(x: Any) -> Any:
    """`max(x, 0)`. NaN stays NaN."""
    return _apply("relu", x)


@dynamo.operation
def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """`x`, or `negative_slope * x` where it is negative."""
    return _apply("leaky_relu", x, negative_slope)


@dynamo.operation
def gelu(x: Any, approximate: Literal["none", "tanh"] = "none") -> Any:
    """`x` times the normal distribution function of `x`, or that function's tanh approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; choose 'none' or 'tanh'")
    return _apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@dynamo.operation
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _apply("silu", x)


@dynamo.operation
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", x)


@dynamo.operation
def hardswish(x: Any) -> Any:
    """`x * clip(x + 3, 0, 6) / 6`."""
    return _apply("hardswish", x)


@dynamo.operation
def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`."""
    return _apply("softplus", x)


@dynamo.operation
def erf(x: Any) -> Any:
    """The error function."""
    return _apply("erf", x)
