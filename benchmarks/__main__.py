"""Race gemmsmith against its peers, and show each row's share of this machine's limits."""

import argparse
import sys
from pathlib import Path

from benchmarks import (
    chains,
    conv,
    distances,
    fused,
    layers,
    modes,
    narrow,
    peers,
    plain,
    quantized,
    reduce,
    scan,
    startup,
)
from benchmarks.race import Disqualified, race
from benchmarks.report import Report
from gemmsmith.cli import limits

GROUPS = {
    "plain": plain.ROWS,
    "fused": fused.ROWS,
    "reduce": reduce.ROWS,
    "modes": modes.ROWS,
    "narrow": narrow.ROWS + quantized.ROWS,
    "conv": conv.ROWS,
    "scan": scan.ROWS,
    "blocks": [*layers.ROWS, *distances.ROWS],
    "chains": chains.ROWS,
}
NAMES = [*GROUPS, "startup", "limits", *(row.name for rows in GROUPS.values() for row in rows)]


def peer_list(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    for name in names:
        if name not in peers.NAMES:
            raise argparse.ArgumentTypeError(f"no peer is called {name!r}")
    return names


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"groups and rows (all): {', '.join(NAMES)}"
    )
    parser.add_argument(
        "--peers",
        type=peer_list,
        default=peers.NAMES,
        help=f"'none', or some of {','.join(peers.NAMES)} (all)",
    )
    parser.add_argument("--rounds", type=int, default=9, help="bursts for each contender (9)")
    parser.add_argument("--verbose", action="store_true", help="show each contender's time")
    parser.add_argument("--markdown", action="store_true", help="print tables for the docs")
    parser.add_argument("--picture", type=Path, help="a file for a chart of the ratios")
    options = parser.parse_intermixed_args()
    for name in options.names:
        if name not in NAMES:
            parser.error(f"no group or row is called {name!r}: choose from {', '.join(NAMES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main() -> int:
    """A wrong result or a contender that cannot run is a failure. A missed target is not."""
    options = parse_options()
    wanted = set(options.names or NAMES)
    rows = [row for group in GROUPS for row in GROUPS[group] if {group, row.name} & wanted]
    report = Report(markdown=options.markdown, verbose=options.verbose)
    report.machine(options.peers)

    outcomes, failures = [], []
    for row in rows:
        try:
            outcome = race(row, options.peers, options.rounds)
        except Disqualified as reason:
            failures.append(str(reason))
        else:
            report.progress(outcome)
            outcomes.append(outcome)
            failures += outcome.failures

    if outcomes or "limits" in wanted:
        measured = limits.measure(peers.CORES, options.rounds)
        report.limits(measured)
        report.races(outcomes, measured)
    if options.picture:
        from benchmarks.charts import draw_rows

        draw_rows(options.picture, {x.row.name: x.ratio for x in outcomes if x.peer_seconds})
    if "startup" in wanted:
        report.startup(startup.measure(options.rounds))
    report.failures(failures)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
