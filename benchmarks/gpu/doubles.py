"""Products in float64 and complex128. Their peer is cuBLAS, which eager PyTorch calls."""

from functools import partial

import torch

from benchmarks.gpu.rows import Row


def factors(size: int, dtype: torch.dtype, layout: str) -> list[torch.Tensor]:
    a, b = torch.randn(2, size, size, dtype=dtype, device="cuda")
    return [a, b if layout == "nn" else b.T]


ROWS = [
    Row("f64", 0.9, torch.matmul, partial(factors, 4096, torch.float64, "nt")),
    Row("f64-nn", 0.9, torch.matmul, partial(factors, 4096, torch.float64, "nn")),
    Row("f64-medium", 0.7, torch.matmul, partial(factors, 1024, torch.float64, "nt")),
    Row("c128", 0.7, torch.matmul, partial(factors, 2048, torch.complex128, "nt")),
]
