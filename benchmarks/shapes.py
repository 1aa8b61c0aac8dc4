"""What a new shape costs on the host: a call's time, less that of the same call made again.

python -m benchmarks.shapes [--device cuda]
"""

import argparse
import gc
import statistics
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F

import gemmsmith as gs

Make = Callable[..., torch.Tensor]


def attention(q: Any, k: Any, v: Any) -> Any:
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def appending(q: Any, k: Any, v: Any, new: Any) -> Any:
    k, v = torch.cat([k, new], -2), torch.cat([v, new], -2)
    return attention(q, k, v), k, v


def layer(x: Any, up: Any, down: Any) -> Any:
    return F.linear(F.gelu(F.linear(x, up)), down) + x


CASES: dict[str, tuple[Callable[..., Any], Callable[[int], list[tuple[int, ...]]]]] = {
    "attention to a growing cache": (attention, lambda n: [(2, 1, 64), *[(2, n, 64)] * 2]),
    "the same, appending to it": (appending, lambda n: [(2, 1, 64), *[(2, n, 64)] * 2, (2, 1, 64)]),
    "scores alone": (lambda q, k: q @ k.mT, lambda n: [(2, 1, 64), (2, n, 64)]),
    "an MLP of ever more rows": (layer, lambda n: [(n, 64), (64, 64), (64, 64)]),
}


def costs(case: str, sizes: range, make: Make) -> Iterator[tuple[float, float]]:
    """For each size, the seconds of a first call and of a second."""
    function, shapes = CASES[case]
    fused = gs.fuse(function)
    for size in sizes:
        args = [make(shape) for shape in shapes(size)]
        start = perf_counter()
        fused(*args)
        middle = perf_counter()
        fused(*args)
        yield middle - start, perf_counter() - middle


def report(sizes: range, make: Make) -> None:
    print(f"Microseconds for sizes {sizes[0]} to {sizes[-1]}. The mean includes every fresh plan.")
    print(f"{'':<30}{'repeated':>10}{'new, median':>13}{'new, mean':>11}")
    for case in CASES:
        list(costs(case, sizes, make))  # another function compiles the kernels
        gc.collect()  # and leaves garbage
        times = list(costs(case, sizes, make))
        extra = [1e6 * (new - again) for new, again in times]
        repeated = 1e6 * statistics.median(again for _, again in times)
        median, mean = statistics.median(extra), statistics.mean(extra)
        print(f"{case:<30}{repeated:>10.0f}{median:>+13.0f}{mean:>+11.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", type=int, nargs=2, default=(512, 1536), metavar="N")
    options = parser.parse_args()
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    report(range(*options.sizes), lambda x: torch.zeros(x, dtype=dtype, device=options.device))


if __name__ == "__main__":
    main()
