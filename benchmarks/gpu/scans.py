"""Scans of 2^28 values, or for `linear_scan` 2^27 pairs. Sums of float16 are timed by both methods."""

from functools import partial
from typing import Any

import torch

import gemmsmith as gs
from benchmarks.gpu.rows import Row, compiled, normal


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


ROWS = [
    _row("scan-whole", 1.0, 2**28),
    *(
        _row(f"scan-f16-{size}{suffix}", target, 2**28 // size, size, method=method)
        for size, target in [(16, 1.0), (256, 1.0), (65536, 1.2)]
        for method, suffix in [("auto", ""), ("matmul", "-matmul")]
    ),
    _row("scan-columns", 1.0, 2**14, 2**14, axis=0),
]
