"""Scans of 2^28 values. Sums of float16 are timed by both methods."""

from functools import partial
from typing import Any

import torch

import gemmsmith as gs
from benchmarks.gpu.rows import Function, Row, compiled, normal


def along(x: Any, axis: int) -> Any:
    """Summed in float32, since PyTorch's own kernel carries float16 sums in float16."""
    return x.cumsum(axis, dtype=torch.float32).to(x.dtype)


def _row(name: str, target: float, *shape: int, axis: int = -1, method: str = "auto") -> Row:
    """With two axes, each line is a segment."""
    dtype = torch.float16 if "f16" in name else torch.float32
    function, ours = partial(along, axis=axis), partial(gs.cumsum, axis=axis, method=method)

    def operands() -> list[torch.Tensor]:
        torch.compiler.reset()  # after eight compiles of one function, it would run eagerly
        return [normal(*shape, dtype=dtype)]

    return Row(name, target, function, operands, compiled(function), ours=ours)


def _other(name: str, function: Function, ours: Function, *shape: int, arrays: int = 1) -> Row:
    """The first array has factors near 1, and any second one positive terms."""

    def operands() -> list[torch.Tensor]:
        torch.compiler.reset()
        factors, *terms = (normal(*shape, dtype=torch.float32) for _ in range(arrays))
        return [factors.mul_(1e-3).exp_(), *(x.exp_() for x in terms)]

    return Row(name, 1.0, function, operands, compiled(function), ours=partial(ours, axis=-1))


def in_logarithms(a: Any, b: Any) -> Any:
    """PyTorch has no linear scan. This closed form serves where all values are positive."""
    decay = a.log().cumsum(-1)
    return ((b.log() - decay).logcumsumexp(-1) + decay).exp()


ROWS = [
    _row("scan-whole", 1.0, 2**28),
    *(
        _row(f"scan-f16-{size}{suffix}", target, 2**28 // size, size, method=method)
        for size, target in [(16, 1.0), (256, 1.0), (65536, 1.2)]
        for method, suffix in [("auto", ""), ("matmul", "-matmul")]
    ),
    _row("scan-columns", 1.0, 2**14, 2**14, axis=0),
    _other("cumprod", lambda x: x.cumprod(-1), gs.cumprod, 2**12, 2**16),
    _other("cummax", lambda x: x.cummax(-1).values, gs.cummax, 2**12, 2**16),
    _other("logcumsumexp", lambda x: x.logcumsumexp(-1), gs.logcumsumexp, 2**12, 2**16),
    _other("linear-scan", in_logarithms, gs.linear_scan, 2**12, 2**16, arrays=2),
]
