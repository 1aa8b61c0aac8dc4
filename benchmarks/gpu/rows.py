"""The work that is raced. Shapes are M x N x K, in bfloat16 with the weight stored as (N, K)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

Function = Callable[..., Any]
Operands = Callable[[], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Row:
    """We fuse `function`. It also runs in eager PyTorch, and in a wider type it gives the answer.

    A peer is made from the operands, untimed, and gives a function of them.
    """

    name: str
    target: float
    function: Function
    operands: Operands
    peers: Mapping[str, Callable[..., Function]] = field(default_factory=dict)
    is_on_host: bool = False
    trains: bool = False
    skips_forward: bool = False  # of a row that trains, only the gradients are timed
    is_graphed: bool = False
    ours: Function | None = None  # fused instead of `function`
    prepared: Callable[..., Function] | None = None  # makes our contender, as a peer is made
    answer: Function | None = None  # if `function` cannot take wider types


def normal(*shape: int, scale: float = 1, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def factors(
    m: int, n: int, k: int, layout: str = "nt", batch: Sequence[int] = (), **options: Any
) -> list[torch.Tensor]:
    """A and B. In `layout`, "t" stands for one that is stored transposed."""
    a = normal(*batch, m, k, **options) if layout[0] == "n" else normal(*batch, k, m, **options).mT
    shape = (k, n) if layout[1] == "n" else (n, k)
    b = normal(*batch, *shape, scale=k**-0.5, **options)
    return [a, b if layout[1] == "n" else b.mT]


def layer(m: int, n: int, k: int, *others: tuple[int, ...]) -> list[torch.Tensor]:
    """The input, the weight, the bias, and arrays of any other shapes."""
    return [normal(m, k), normal(n, k, scale=k**-0.5), normal(n), *(normal(*x) for x in others)]


def gated_layer(m: int, n: int, k: int) -> list[torch.Tensor]:
    return [normal(m, k), normal(n, k, scale=k**-0.5), normal(n, k, scale=k**-0.5)]


def linear_relu(x: Any, w: Any, bias: Any) -> Any:
    return F.relu(F.linear(x, w, bias))


def linear_gelu(x: Any, w: Any, bias: Any) -> Any:
    return F.gelu(F.linear(x, w, bias), approximate="tanh")


def swiglu(x: Any, u: Any, v: Any) -> Any:
    return F.silu(x @ u.T) * (x @ v.T)


def shallow_residual(x: Any, w: Any, bias: Any, residual: Any) -> Any:
    return F.relu(F.linear(x, w, bias)) + residual


def residual_norm(x: Any, w: Any, bias: Any, residual: Any, scale: Any, shift: Any) -> Any:
    return F.layer_norm(F.linear(x, w, bias) + residual, bias.shape, scale, shift)


def compiled(function: Function) -> dict[str, Callable[..., Function]]:
    plain = partial(torch.compile, function, dynamic=False)
    return {
        "torch.compile": lambda *_: plain(),
        "torch.compile, autotuned": lambda *_: plain(mode="max-autotune-no-cudagraphs"),
    }


def _by_cublaslt(*_: Any) -> Function:
    return lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True)


def _with_cublaslts_relu(*_: Any) -> Function:
    return lambda x, w, bias, residual: torch._addmm_activation(bias, x, w.T).add_(residual)


def _with_one_weight(x: Any, u: Any, v: Any) -> Function:
    def gate(x: Any, both: Any) -> Any:
        left, right = (x @ both.T).chunk(2, -1)
        return F.silu(left) * right

    both, function = torch.cat([u, v]), torch.compile(gate, dynamic=False)
    return lambda x, u, v: function(x, both)


def _product(name: str, target: float, *shape: Any, **options: Any) -> Row:
    return Row(name, target, torch.matmul, partial(factors, *shape, **options))


def _training(name: str, *shape: int, is_graphed: bool = False) -> Row:
    operands, peers = partial(layer, *shape), compiled(linear_gelu)
    return Row(name, 1.0, linear_gelu, operands, peers, trains=True, is_graphed=is_graphed)


GROUPS = {
    "dense": [
        _product("bf16-large", 1.0, 8192, 8192, 8192),
        _product("bf16-nn", 1.0, 4096, 4096, 4096, "nn"),
        _product("bf16-tn", 1.0, 4096, 4096, 8192, "tn"),
        _product("prefill", 1.0, 2048, 14336, 4096),
        _product("f16-medium", 0.95, 1024, 1024, 1024, dtype=torch.float16),
        _product("vocabulary", 5.0, 8192, 50257, 768),
        _product("1-row", 1.0, 1, 14336, 4096),
        _product("16-rows", 1.0, 16, 4096, 14336),
        _product("128-rows", 1.0, 128, 6144, 4096),
        _product("batch", 1.0, 512, 512, 128, batch=[256]),
        _product("deep-k", 1.0, 128, 128, 524288, "tn"),
        Row("call", 1.0, linear_relu, partial(layer, 64, 64, 64), is_on_host=True),
    ],
    "fused": [
        Row(
            *("linear-gelu", 1.1, linear_gelu, partial(layer, 16384, 3072, 768)),
            {"cuBLASLt": _by_cublaslt, **compiled(linear_gelu)},
        ),
        Row(
            *("swiglu", 1.1, swiglu, partial(gated_layer, 8192, 8192, 2048)),
            {"torch.compile, one weight": _with_one_weight, **compiled(swiglu)},
        ),
        Row(
            *("shallow-residual", 1.1, shallow_residual),
            partial(layer, 65536, 1024, 128, (65536, 1024)),
            {"cuBLASLt": _with_cublaslts_relu, **compiled(shallow_residual)},
        ),
        Row(
            *("residual-norm", 1.15, residual_norm),
            partial(layer, 32768, 768, 768, (32768, 768), (768,), (768,)),
            compiled(residual_norm),
        ),
    ],
    "training": [
        _training("gelu-training", 16384, 3072, 768),
        _training("gelu-training-graph", 16384, 3072, 768, is_graphed=True),
        _training("gelu-training-deep", 8192, 8192, 2048),
    ],
}
