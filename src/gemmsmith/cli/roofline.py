"""The roofline picture: each result's speed, under the most that its arithmetic intensity allows.

matplotlib is optional, so it is imported only when a picture is asked for.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gemmsmith import platforms
from gemmsmith.cli.errors import CommandError
from gemmsmith.cli.flags import describe, varying
from gemmsmith.cli.limits import peak_dtype
from gemmsmith.cli.results import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUFFIXES = (".png", ".svg", ".pdf")
_MOST_SERIES = 10  # matplotlib's colours repeat after that
_MOST_LABELS = 16
_MARGIN = 2.5  # as a factor, since the axes are logarithmic


def check(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise CommandError(f"--plot: {path} does not end in one of {', '.join(SUFFIXES)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise CommandError("--plot needs matplotlib: pip install 'gemmsmith[plot]'") from None


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    _draw_roofs(axes, results)
    _draw_results(axes, results)

    sweep = [result.settings for result in results]
    shared = {name: x for name, x in sweep[0].items() if name not in varying(sweep)}
    figure.suptitle(f"Roofline on {platforms.cpu_model()}")
    axes.set_title(describe(shared), fontsize="small", color="0.35", wrap=True)
    axes.set(xlabel="Arithmetic intensity, FLOP per byte", ylabel="GFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=150)


def _intensity(result: Result) -> float:
    return result.work.flops / result.work.bytes_moved


def _draw_roofs(axes: Axes, results: Sequence[Result]) -> None:
    """One roof for each peak and number of cores that the results are judged by."""
    roofs = {}
    for result in results:
        limits, dtype = result.limits, peak_dtype(result.work.dtype)
        peak, bandwidth = limits.flops[dtype] / 1e9, limits.read_bytes / 1e9
        cores = f"{limits.cores} core{'s' * (limits.cores != 1)}"
        roofs[f"{dtype}, {cores}: {peak:.0f} GFLOP/s, {bandwidth:.0f} GB/s"] = peak, bandwidth

    shown = [*map(_intensity, results), *(peak / bandwidth for peak, bandwidth in roofs.values())]
    left, right = min(shown) / _MARGIN, max(shown) * _MARGIN
    styles = ["solid", "dashed", "dashdot", "dotted"]
    for number, (label, (peak, bandwidth)) in enumerate(roofs.items()):
        x = np.array([left, peak / bandwidth, right])
        style = styles[number % len(styles)]
        axes.plot(x, np.minimum(x * bandwidth, peak), color="0.25", linestyle=style, label=label)
    axes.set_xlim(left, right)


def _draw_results(axes: Axes, results: Sequence[Result]) -> None:
    """Settings that are names choose a point's colour, and those that are numbers its label."""
    sweep = [result.settings for result in results]
    numbers = [name for name in varying(sweep) if all(isinstance(x[name], int) for x in sweep)]
    numbers = [name for name in numbers if name != "threads"]
    names = [name for name in varying(sweep) if name not in numbers]

    series: dict[str, list[Result]] = {}
    for result in results:
        label = describe({name: result.settings[name] for name in names})
        series.setdefault(label or "gemmsmith", []).append(result)
    if len(series) > _MOST_SERIES:
        series = {"gemmsmith": list(results)}

    for number, (label, members) in enumerate(series.items()):
        x, colour = [_intensity(result) for result in members], f"C{number}"
        theirs = [result.gflops / result.ratio_to_numpy for result in members]
        axes.scatter(x, [result.gflops for result in members], color=colour, label=label, zorder=3)
        axes.scatter(x, theirs, color=colour, marker="x", linewidths=1, alpha=0.6)
    axes.scatter([], [], color="0.4", marker="x", linewidths=1, label="NumPy, in the same colours")

    for result in results if len(results) <= _MOST_LABELS else ():
        label = describe({name: result.settings[name] for name in numbers})
        point = _intensity(result), result.gflops
        axes.annotate(label, point, (5, -9), textcoords="offset points", fontsize="x-small")
