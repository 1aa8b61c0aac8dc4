"""The layers of a language model, as its own code writes them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.gpu.rows import Function, Row, compiled, normal

HEAD = 128


def merged_gate(x: Any, w: Any) -> Any:
    gate, up = (x @ w.T).chunk(2, -1)
    return F.silu(gate) * up


def rope(x: Any, w: Any, cos: Any, sin: Any) -> Any:
    """The tables have a row for each token, and a column for each pair that turns."""
    first, second = (x @ w.T).unflatten(-1, (-1, HEAD)).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rope_as_llama(x: Any, w: Any, cos: Any, sin: Any) -> Any:
    """The tables repeat their columns, and the result has its heads first."""
    heads = (x @ w.T).unflatten(-1, (-1, HEAD)).transpose(0, 1)
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def norm_linear(x: Any, gain: Any, w: Any) -> Any:
    return F.rms_norm(x, gain.shape, gain, 1e-5) @ w.T


def _input_and_weight(m: int, n: int, k: int) -> list[torch.Tensor]:
    return [normal(m, k), normal(n, k, scale=k**-0.5)]


def with_tables(m: int, n: int, k: int, repeats: int) -> list[torch.Tensor]:
    angles = normal(m, HEAD // 2, scale=3).repeat(1, repeats)
    return [*_input_and_weight(m, n, k), angles.cos(), angles.sin()]


def _with_gain(m: int, n: int, k: int) -> list[torch.Tensor]:
    x, w = _input_and_weight(m, n, k)
    return [x, 1 + normal(k, scale=0.1), w]


def _row(name: str, function: Function, operands: Function, *shape: int) -> Row:
    return Row(name, 1.1, function, partial(operands, *shape), compiled(function))


ROWS = [
    _row("merged-gate", merged_gate, _input_and_weight, 8192, 2 * 8192, 2048),
    _row("rope", rope, with_tables, 8192, 4096, 2048, 1),
    _row("rope-llama", rope_as_llama, with_tables, 8192, 4096, 2048, 2),
    _row("norm-linear", norm_linear, _with_gain, 16, 6144, 4096),
]
