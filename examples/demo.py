"""A dense layer and its activation as one kernel: beside PyTorch on a GPU, or else beside NumPy."""

import math
import shutil
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import gemmsmith as gs

COLUMNS, DEPTH = 3072, 768


@gs.fuse
def layer(x: Any, w: Any, bias: Any) -> Any:
    return gs.gelu(x @ w + bias, approximate="tanh")


def numpy_layer(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
    z = x @ w + bias
    return 0.5 * z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.2)  # lets the other library's threads fall asleep
    return 1e3 * min(timeit.repeat(call, number=1, repeat=20))


def report(work: str, peer: str, error: float, bound: float, theirs: float, ours: float) -> None:
    print(f"gelu(x @ w + bias), {work}")
    print(f"largest difference from {peer}: {error:.1e}")
    print(f"{peer:9} {theirs:7.3f} ms")
    print(f"gemmsmith {ours:7.3f} ms ({theirs / ours:.2f}x)")
    if not error < bound:
        raise SystemExit(f"gemmsmith and {peer} disagree")


def on_cpu(rows: int = 512) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, DEPTH), np.float32)
    w = rng.standard_normal((DEPTH, COLUMNS), np.float32) / math.sqrt(DEPTH)
    bias = rng.standard_normal(COLUMNS, np.float32)
    packed = gs.pack(w)  # laid out once, for every later call

    error = np.abs(layer(x, packed, bias) - numpy_layer(x, w, bias)).max()
    ours = milliseconds(lambda: layer(x, packed, bias))
    theirs = milliseconds(lambda: numpy_layer(x, w, bias))
    report(f"{rows} x {COLUMNS} x {DEPTH}, float32", "NumPy", error, 1e-4, theirs, ours)


def on_gpu(rows: int = 16384) -> None:
    import torch

    def torch_layer(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(torch.addmm(bias, x, w), approximate="tanh")

    def each_of_ten(function: Callable[..., object]) -> float:
        def burst() -> None:
            for _ in range(10):
                function(*operands)
            torch.cuda.synchronize()

        return milliseconds(burst) / 10

    torch.manual_seed(0)
    drawn = torch.randn(rows, DEPTH), torch.randn(DEPTH, COLUMNS) / DEPTH**0.5, torch.randn(COLUMNS)
    operands = [x.to("cuda", torch.bfloat16) for x in drawn]

    error = (layer(*operands) - torch_layer(*(x.float() for x in operands))).abs().max().item()
    work = f"{rows} x {COLUMNS} x {DEPTH}, bfloat16, {torch.cuda.get_device_name()}"
    report(work, "PyTorch", error, 0.04, each_of_ten(torch_layer), each_of_ten(layer))


if __name__ == "__main__":
    on_gpu() if shutil.which("nvidia-smi") else on_cpu()
