"""The named epilogues, each as gemmsmith and as plain NumPy spell it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

import gemmsmith as gs


class Epilogue(NamedTuple):
    """Both functions take the product, and then the operand if there is one."""

    ours: Callable[..., Any]
    numpy: Callable[..., Any]
    operand: Literal["row", "matrix"] | None = None
    kinds: tuple[str, ...] = ("float", "integer", "complex")


def _gelu(z: Any) -> Any:
    """The tanh form, because NumPy has no `erf`."""
    return 0.5 * z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))


def _silu(z: Any) -> Any:
    return z / (1 + np.exp(-z))


def _logsumexp(z: Any) -> Any:
    top = z.max(axis=-1)
    return np.log(np.exp(z - top[..., None]).sum(axis=-1)) + top


def _after_bias(ours: Callable[..., Any], numpy: Callable[..., Any], *kinds: str) -> Epilogue:
    return Epilogue(lambda z, bias: ours(z + bias), lambda z, bias: numpy(z + bias), "row", kinds)


EPILOGUES = {
    "none": Epilogue(lambda z: z, lambda z: z),
    "bias": Epilogue(np.add, np.add, "row"),
    "bias-relu": _after_bias(gs.relu, lambda z: np.maximum(z, 0), "float", "integer"),
    "bias-gelu": _after_bias(lambda z: gs.gelu(z, approximate="tanh"), _gelu, "float"),
    "bias-silu": _after_bias(gs.silu, _silu, "float"),
    "residual": Epilogue(np.add, np.add, "matrix"),
    "abs": Epilogue(np.abs, np.abs),
    "logsumexp": Epilogue(lambda z: gs.logsumexp(z, -1), _logsumexp, kinds=("float",)),
}
