"""`gemmsmith profile`: verifies and times an operation for every combination of its flags."""

from __future__ import annotations

import argparse
import itertools
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from gemmsmith import platforms
from gemmsmith.cli import flags, limits, machine, results, roofline
from gemmsmith.cli.conv import CONV
from gemmsmith.cli.errors import CommandError, complain
from gemmsmith.cli.flags import Flag, Settings
from gemmsmith.cli.gemm import GEMM
from gemmsmith.cli.interference import QUIET_CORES, Interference
from gemmsmith.cli.operation import Case, Operation
from gemmsmith.cli.progress import progress_bar
from gemmsmith.cli.results import Result
from gemmsmith.cli.scan import CUMSUM, SEGMENT_SUM
from gemmsmith.cli.table import Csv, Table
from gemmsmith.cpu import hardware, targets
from gemmsmith.cpu.threads.protocol import MOST_THREADS

OPERATIONS = {operation.name: operation for operation in [GEMM, CONV, CUMSUM, SEGMENT_SUM]}

_THREADS = Flag("threads", flags.counts_or_auto, "auto", "threads for gemmsmith and for NumPy")
_DESCRIPTION = """Verify and time every combination of the flags. A LIST has commas between its
items. Among numbers, an item may be a range that includes its end: 1:4, 64:256:64, or 64:4096:x2
to double."""
_GIB = 2**30


def add_operation_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--operation", choices=OPERATIONS, default=GEMM.name, help="what to profile (%(default)s)"
    )


def add_flags(parser: argparse.ArgumentParser, operation: str) -> None:
    parser.description = _DESCRIPTION
    add_operation_flag(parser)
    for flag in (*OPERATIONS[operation].flags, _THREADS):
        help = f"{flag.help} ({flag.default})"
        parser.add_argument(
            flag.option, type=flag.parse, default=flag.default, metavar="LIST", help=help
        )
    parser.add_argument(
        "--rounds", type=flags.count, default=3, metavar="N", help="bursts to take the best of (3)"
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the results as CSV")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a roofline picture")


def run(options: argparse.Namespace) -> int:
    """Every mistake that can be found without running anything is found first."""
    machine.check_environment()
    operation = OPERATIONS[options.operation]
    sweep = _sweep(operation, options)
    cases = [operation.case(**{x.name: each[x.name] for x in operation.flags}) for each in sweep]
    _check_memory(sweep, cases)
    _check_outputs(options.csv, options.plot)

    others = Interference()
    with ExitStack() as stack:
        file = options.csv and stack.enter_context(options.csv.open("w", newline=""))
        found = _measure(sweep, cases, options.rounds, file and Csv(file, sweep))
    if (busy := others.cores()) > QUIET_CORES:
        complain(f"other processes kept {busy:.1f} cores busy, so these times may be unreliable")
    if options.plot:
        roofline.draw(found, options.plot)

    wrong = [result for result in found if result.fault]
    for result in wrong:
        complain(f"wrong result for {flags.describe(result.settings)}: {result.fault}")
    return 1 if wrong else 0


def _sweep(operation: Operation, options: argparse.Namespace) -> list[Settings]:
    threads = [hardware.default_threads() if x == "auto" else x for x in options.threads]
    lists = {
        "operation": [operation.name],
        **{flag.name: getattr(options, flag.name) for flag in operation.flags},
        "threads": list(dict.fromkeys(min(x, MOST_THREADS) for x in threads)),
    }
    if (size := math.prod(map(len, lists.values()))) > flags.MOST_CASES:
        raise CommandError(f"the flags make {size:,} cases; the most is {flags.MOST_CASES:,}")
    return [dict(zip(lists, each, strict=True)) for each in itertools.product(*lists.values())]


def _check_memory(sweep: Sequence[Settings], cases: Sequence[Case]) -> None:
    available = platforms.available_bytes()
    for settings, case in zip(sweep, cases, strict=True):
        if case.peak_bytes > available:
            sizes = flags.describe({name: x for name, x in settings.items() if type(x) is int})
            raise CommandError(
                f"{sizes} needs about {case.peak_bytes / _GIB:,.1f} GiB of memory to run and "
                f"verify, but {available / _GIB:,.1f} GiB is available"
            )


def _check_outputs(csv: Path | None, plot: Path | None) -> None:
    """Leaves the files as they were."""
    if plot:
        roofline.check(plot)
    if csv and plot and os.path.realpath(csv) == os.path.realpath(plot):
        raise CommandError(f"--csv and --plot both name {csv}")
    for path in filter(None, [csv, plot]):
        existed = os.path.lexists(path)
        try:
            path.open("a").close()
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror}") from error
        if not existed:
            path.unlink()


def _measure(
    sweep: Sequence[Settings], cases: Sequence[Case], rounds: int, csv: Csv | None
) -> list[Result]:
    cores = {x["threads"]: min(x["threads"], platforms.usable_cores()) for x in sweep}
    table, found, measured = Table(sweep), [], {}
    print(f"{platforms.cpu_model()}, using {targets.host().name}", flush=True)

    with progress_bar() as bar:
        for count in bar.track(sorted(set(cores.values())), description="Measuring limits"):
            measured[count] = limits.measure(count, rounds)
            print(measured[count], flush=True)

    table.start()
    with progress_bar() as bar:
        for settings, case in zip(bar.track(sweep, description="Profiling"), cases, strict=True):
            ceiling = measured[cores[settings["threads"]]]
            result = results.measure(settings, case.prepare(), ceiling, rounds)
            found.append(result)
            if csv:
                csv.add(result)
            table.add(result)
    return found
