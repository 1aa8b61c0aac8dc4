"""Results as a table in the terminal, and as CSV. Each row is written as soon as it is known."""

from __future__ import annotations

import csv
from collections.abc import Callable, Sequence
from typing import NamedTuple, TextIO

from gemmsmith.cli.flags import Settings, describe, varying
from gemmsmith.cli.results import Result


class Figure(NamedTuple):
    heading: str
    field: str
    value: Callable[[Result], float]
    show: Callable[[float], str]


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


FIGURES = [
    Figure("Time, ms", "ms", lambda result: result.seconds * 1e3, _three_digits),
    Figure("GFLOP/s", "gflop_per_s", lambda result: result.gflops, _three_digits),
    Figure("GB/s", "gb_per_s", lambda result: result.gigabytes_per_second, _three_digits),
    Figure("Of limit", "share_of_limit", lambda result: result.share_of_limit, "{:.0%}".format),
    Figure("vs NumPy", "ratio_to_numpy", lambda result: result.ratio_to_numpy, "{:.2f}x".format),
]
_FIGURE_WIDTH = 8


class Table:
    """The settings that every case shares go in a title, and only the others get a column."""

    def __init__(self, sweep: Sequence[Settings]) -> None:
        self._names = varying(sweep)
        self._shared = {name: x for name, x in sweep[0].items() if name not in self._names}
        self._widths = [
            *(max(len(name), *(len(str(x[name])) for x in sweep)) for name in self._names),
            *[_FIGURE_WIDTH] * (len(FIGURES) + 1),
        ]

    def start(self) -> None:
        print(f"\n{describe(self._shared)}\n")
        self._print([*self._names, *(figure.heading for figure in FIGURES), "Verified"])

    def add(self, result: Result) -> None:
        settings = [str(result.settings[name]) for name in self._names]
        figures = [figure.show(figure.value(result)) for figure in FIGURES]
        self._print([*settings, *figures, "NO" if result.fault else "yes"])

    def _print(self, cells: Sequence[str]) -> None:
        print("  ".join(map(str.rjust, cells, self._widths)), flush=True)


class Csv:
    def __init__(self, file: TextIO, sweep: Sequence[Settings]) -> None:
        self._file = file
        self._write([*sweep[0], *(figure.field for figure in FIGURES), "verified"])

    def add(self, result: Result) -> None:
        figures = [f"{figure.value(result):.6g}" for figure in FIGURES]
        self._write([*result.settings.values(), *figures, "false" if result.fault else "true"])

    def _write(self, cells: Sequence[object]) -> None:
        csv.writer(self._file, lineterminator="\n").writerow(cells)
        self._file.flush()
