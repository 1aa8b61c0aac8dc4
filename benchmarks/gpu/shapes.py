"""Race seeded random products against cuBLAS, to find the shapes that the cost model misjudges."""

import argparse
import math
import random
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

import gemmsmith as gs
from benchmarks.gpu import timing
from benchmarks.gpu.answers import check
from benchmarks.gpu.rows import factors


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    layout: str

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k} {self.layout}"


def shapes(seed: int) -> Iterator[Shape]:
    """Sizes are multiples of 8 or 64, which cuBLAS likes. A quarter have few rows."""
    rng = random.Random(seed)

    def size(least: int, most: int, unit: int) -> int:
        return round(least * math.pow(most / least, rng.random()) / unit) * unit

    while True:
        for unit, layout in (64, "nt"), (64, rng.choice(["nn", "tn"])), (8, "nt"):
            yield Shape(
                size(256, 12000, unit), size(256, 12000, unit), size(128, 8000, unit), layout
            )
        yield Shape(size(1, 256, 1), size(2048, 30000, 256), size(1024, 14000, 256), "nt")


def ratio(shape: Shape, tunes: bool) -> float:
    a, b = factors(*shape)
    ours = gs.fuse(torch.matmul)
    if tunes:
        ours.tune(a, b)
    check(str(shape), ours(a, b), a.float() @ b.float())
    calls = {"ours": partial(ours, a, b), "cuBLAS": partial(torch.matmul, a, b)}
    times = timing.medians(calls, partial(timing.on_device, repeats=4), rounds=2, pause=0.01)
    return times["cuBLAS"] / times["ours"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.shapes", description=__doc__)
    parser.add_argument("--count", type=int, default=120, help="how many shapes (120)")
    parser.add_argument("--seed", type=int, default=0, help="(0)")
    parser.add_argument("--tune", action="store_true", help="time the tilings first")
    options = parser.parse_args()
    ratios = {x: ratio(x, options.tune) for x in islice(shapes(options.seed), options.count)}
    for shape in sorted(ratios, key=ratios.__getitem__):
        print(f"{ratios[shape]:.2f}  {shape}")
    mean, median = statistics.geometric_mean(ratios.values()), statistics.median(ratios.values())
    print(f"Geometric mean {mean:.2f}, median {median:.2f}, least {min(ratios.values()):.2f}.")


if __name__ == "__main__":
    main()
