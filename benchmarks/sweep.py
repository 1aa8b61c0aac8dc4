"""Race seeded random products against NumPy and PyTorch, to find the shapes that are slow."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array
from benchmarks.race import TOLERANCES
from gemmsmith.cli.alignment import aligned
from gemmsmith.cli.timing import PAUSE_SECONDS, Entry, burst

LARGEST = 8192
LEAST_RATIO, MEAN_RATIO = 0.9, 1.2

_BURST_SECONDS = 0.01
_TOGETHER = 20
"""A contender runs this many problems in its turn, so that they share one pause."""


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    layout: str  # "t" for an operand that is transposed
    dtype: str

    def operands(self) -> list[Array]:
        rng, (m, n, k, layout, dtype) = np.random.default_rng(0), self

        def matrix(rows: int, columns: int, how: str) -> Array:
            values = aligned(rng.random(rows * columns, dtype) - 0.5)
            return values.reshape(rows, columns, order="F" if how == "t" else "C")

        return [matrix(m, k, layout[0]), matrix(k, n, layout[1])]

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k} {self.layout} {self.dtype}"


class Result(NamedTuple):
    problem: Problem
    seconds: dict[str, float]

    @property
    def ratio(self) -> float:
        return min(self.seconds["numpy"], self.seconds["torch"]) / self.seconds["gemmsmith"]

    def __str__(self) -> str:
        times = ", ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in self.seconds.items())
        return f"{self.ratio:.2f}  {self.problem}: {times} us"


def problems(count: int, seed: int) -> Iterator[Problem]:
    """Sizes are log-uniform. In every fourth problem, they are powers of two or next to one."""
    rng = np.random.default_rng(seed)
    for i in range(count):
        sizes = 2 ** rng.uniform(0, np.log2(LARGEST + 1), 3)
        if i % 4 == 3:
            sizes = np.clip(2 ** np.round(np.log2(sizes)) + rng.integers(-1, 2, 3), 1, LARGEST)
        layout, dtype = rng.choice(["nn", "nt", "tn", "tt"]), rng.choice(["float32", "float64"])
        yield Problem(*map(int, sizes), str(layout), str(dtype))


def entries(problem: Problem) -> dict[str, Entry]:
    torch, (a, b) = peers.import_torch(), problem.operands()
    error = np.abs(gs.matmul(a, b) - a @ b).max() / np.sqrt(problem.k)
    if not error <= TOLERANCES[a.dtype]:
        raise SystemExit(f"{problem}: the result is off by {error:.1e}")
    return {
        "gemmsmith": Entry(partial(gs.matmul, a, b)),
        "numpy": Entry(partial(np.matmul, a, b)),
        "torch": Entry(partial(torch.mm, *map(torch.from_numpy, (a, b))), torch.inference_mode),
    }


def race(group: Sequence[Problem], rounds: int) -> list[Result]:
    fields = [entries(problem) for problem in group]
    results = [Result(problem, dict.fromkeys(fields[0], np.inf)) for problem in group]
    for _ in range(rounds):
        for name in fields[0]:
            time.sleep(PAUSE_SECONDS)
            for field, (_, best) in zip(fields, results, strict=True):
                best[name] = min(best[name], once := burst(field[name], 1))
                if once < _BURST_SECONDS:
                    count = max(round(_BURST_SECONDS / best[name]), 2)
                    best[name] = min(best[name], burst(field[name], count))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--count", type=int, default=400, help="how many problems (400)")
    parser.add_argument("--seed", type=int, default=0, help="which problems (0)")
    parser.add_argument("--rounds", type=int, default=5, help="bursts for each contender (5)")
    parser.add_argument("--picture", type=Path, help="a file for a chart of the ratios")
    options = parser.parse_args()

    chosen, results = list(problems(options.count, options.seed)), []
    for start in range(0, len(chosen), _TOGETHER):
        results += race(chosen[start : start + _TOGETHER], options.rounds)
        print(f"{len(results)} of {len(chosen)}", end="\r", file=sys.stderr)
    results.sort(key=lambda result: result.ratio, reverse=True)
    ratios = [result.ratio for result in results]
    print(*results, sep="\n")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, for a target of {MEAN_RATIO}.")
    print(f"{sum(ratio < LEAST_RATIO for ratio in ratios)} are below {LEAST_RATIO}.")
    if options.picture:
        from benchmarks.charts import draw_sweep

        points = [(2 * p.m * p.n * p.k, p.dtype) for p, _ in results]
        draw_sweep(options.picture, points, ratios, LEAST_RATIO)


if __name__ == "__main__":
    main()
