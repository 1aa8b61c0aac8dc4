"""Draws the manual's pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_RATIO = "Fastest peer's time over gemmsmith's"


def draw_rows(path: Path, ratios: Mapping[str, float]) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.bar(list(ratios), list(ratios.values()))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(ylabel=_RATIO, xmargin=0.01)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    _save(figure, path)


def draw_sweep(
    path: Path, points: Sequence[tuple[int, str]], ratios: Sequence[float], floor: float
) -> None:
    """Each point is a product's floating-point operations and its dtype."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for dtype in sorted({dtype for _, dtype in points}):
        own = [(x, y) for (x, kind), y in zip(points, ratios, strict=True) if kind == dtype]
        axes.scatter(*zip(*own, strict=True), s=12, label=dtype)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axhline(floor, color="grey", linewidth=0.8, linestyle="--")
    axes.set(xscale="log", yscale="log", xlabel="Floating-point operations", ylabel=_RATIO)
    ticks = [0.7, 1, 1.5, 2, 3, 5, 8]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.legend()
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gemmsmith"}):
        figure.savefig(path, metadata={"Date": None})
