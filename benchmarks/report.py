"""Prints the results, for a terminal or as Markdown. Progress and failures go to stderr."""

import platform
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks import peers
from benchmarks.race import Outcome
from benchmarks.startup import Wait
from gemmsmith.cli.interference import QUIET_CORES
from gemmsmith.cli.limits import Limits
from gemmsmith.cli.machine import version
from gemmsmith.platforms import cpu_model

MIB = 2**20
WORKSPACE_LIMIT = 64 * MIB
TEXT_COLUMNS = {"Row", "Fastest peer", "Contender", "Startup", "Met", "< 64 MiB"}


@dataclass(frozen=True)
class Report:
    markdown: bool
    verbose: bool

    def machine(self, libraries: Collection[str]) -> None:
        names = ["gemmsmith", "llvmlite", "numpy", *(peers.DISTRIBUTIONS[x] for x in libraries)]
        versions = ", ".join(f"{name} {version(name)}" for name in dict.fromkeys(names))
        print(f"{cpu_model()}, {peers.CORES} cores.")
        print(f"Python {platform.python_version()}, {versions}.", flush=True)

    def progress(self, outcome: Outcome) -> None:
        line = f"{outcome.row.name}: {milliseconds(outcome.seconds)} ms"
        if outcome.interference > QUIET_CORES:
            line += f" (unreliable: other processes used {outcome.interference:.1f} cores)"
        print(line, file=sys.stderr)

    def limits(self, limits: Limits) -> None:
        print(f"{limits} (read plus written).")

    def races(self, outcomes: Sequence[Outcome], limits: Limits) -> None:
        if self.verbose:
            times = [line for outcome in outcomes for line in contender_lines(outcome)]
            self.table(["Row", "Contender", "ms", "Ratio"], times)
        race = ["Row", "Ours, ms", "Fastest peer", "Peer, ms", "Ratio", "Target", "Met"]
        use = ["GFLOP/s", "Of limit", "Workspace, MiB", "< 64 MiB"]
        self.table(race + use, [race_cells(x) + use_cells(x, limits) for x in outcomes])

    def startup(self, waits: Sequence[Wait]) -> None:
        lines = [
            [name, milliseconds(seconds), milliseconds(limit), verdict(seconds < limit)]
            for name, seconds, limit in waits
        ]
        self.table(["Startup", "ms", "Limit, ms", "Met"], lines)

    def failures(self, reasons: Sequence[str]) -> None:
        sys.stdout.flush()
        for reason in reasons:
            print(f"Left out: {reason}", file=sys.stderr)

    def table(self, headings: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
        if not lines:
            return
        print()
        if self.markdown:
            rules = ["---" if heading in TEXT_COLUMNS else "--:" for heading in headings]
            for cells in [headings, rules, *lines]:
                print(f"| {' | '.join(cells)} |")
        else:
            columns = [
                Column(x, justify="left" if x in TEXT_COLUMNS else "right") for x in headings
            ]
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
            for cells in lines:
                table.add_row(*cells)
            Console(width=200).print(table)  # a narrow terminal must not cut figures short


def race_cells(outcome: Outcome) -> list[str]:
    row, ours, times = outcome.row, milliseconds(outcome.seconds), outcome.peer_seconds
    target = f"{row.target:.2f}"
    if not times:
        return [row.name, ours, "", "", "", target, ""]
    peer, ratio = min(times, key=times.__getitem__), outcome.ratio
    met = verdict(ratio >= row.target)
    return [row.name, ours, peer, milliseconds(times[peer]), f"{ratio:.2f}", target, met]


def use_cells(outcome: Outcome, limits: Limits) -> list[str]:
    return [
        f"{outcome.work.flops / outcome.seconds / 1e9:.1f}",
        f"{limits.least_seconds(outcome.work) / outcome.seconds:.0%}",
        f"{outcome.workspace_bytes / MIB:.2f}",
        verdict(outcome.workspace_bytes < WORKSPACE_LIMIT),
    ]


def contender_lines(outcome: Outcome) -> list[list[str]]:
    times = {"gemmsmith": outcome.seconds, **outcome.peer_seconds}
    return [
        [outcome.row.name, name, milliseconds(seconds), f"{seconds / outcome.seconds:.2f}"]
        for name, seconds in sorted(times.items(), key=lambda item: item[1])
    ]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def verdict(met: bool) -> str:
    return "yes" if met else "NO"
