"""Race gemmsmith against its peers on a GPU. A wrong result is a failure, but not a miss."""

import argparse
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import gemmsmith as gs
from benchmarks.gpu import (
    blackwell,
    blocks,
    chains,
    doubles,
    experts,
    products,
    reductions,
    scans,
    startup,
    timing,
)
from benchmarks.gpu.answers import check, widened
from benchmarks.gpu.rows import GROUPS, Function, Row, normal
from benchmarks.report import Report, verdict

GROUPS |= products.GROUPS
GROUPS["scan"] = scans.ROWS
GROUPS["doubles"] = doubles.ROWS
GROUPS["reduce"] = reductions.ROWS
GROUPS["blocks"] = [*blocks.ROWS, *experts.ROWS]
GROUPS["chains"] = chains.ROWS
if torch.cuda.is_available() and torch.cuda.get_device_capability() == (10, 0):
    GROUPS["tcgen05"] = blackwell.ROWS
NAMES = [*GROUPS, "startup", *(row.name for rows in GROUPS.values() for row in rows)]


def gradients(result: Any, seed: torch.Tensor, *operands: Any, is_kept: bool = False) -> Any:
    trained, seed = [x for x in operands if x.requires_grad], seed.to(result.dtype)
    return result.detach(), *torch.autograd.grad(result, trained, seed, retain_graph=is_kept)


def with_gradients(function: Function, seed: torch.Tensor, *operands: Any) -> Any:
    return gradients(function(*operands), seed, *operands)


def graphed(call: timing.Call) -> timing.Call:
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    return lambda _operands=call: graph.replay() or results  # a graph keeps no array alive


def checked_calls(row: Row, is_wanted: Callable[[str], bool]) -> dict[str, timing.Call]:
    """A library that has no kernel for the row is left out, with a remark."""
    torch.manual_seed(0)
    operands = [x.requires_grad_(row.trains and x.is_floating_point()) for x in row.operands()]
    wide = [widened(x).requires_grad_(x.requires_grad) for x in operands]
    answer = (row.answer or row.function)(*wide)
    if row.trains:
        answer = gradients(answer, seed := normal(*answer.shape), *wide)

    def checked(name: str, function: Function) -> timing.Call:
        if row.skips_forward:
            function = partial(gradients, function(*operands), seed, is_kept=True)
        elif row.trains:
            function = partial(with_gradients, function, seed)
        call = partial(function, *operands)
        timed = graphed(call) if row.is_graphed else call
        for _ in range(2):  # the second takes any shortcuts
            check(f"{row.name}, {name}", timed(), answer)
        return timed

    ours = row.prepared(*operands) if row.prepared else gs.fuse(row.ours or row.function)
    calls = {"gemmsmith": checked("gemmsmith", ours), "eager": checked("eager", row.function)}
    for name in filter(is_wanted, row.peers):
        try:
            calls[name] = checked(name, row.peers[name](*operands))
        except RuntimeError as error:
            print(f"Left out of {row.name}: {name}: {error}", file=sys.stderr)
    return calls


def race(row: Row, rounds: int, is_wanted: Callable[[str], bool]) -> dict[str, float]:
    calls = checked_calls(row, is_wanted)
    options = {"head_start": 2_000_000} if row.trains else {}
    timer = timing.on_host if row.is_on_host else partial(timing.on_device, **options)
    return timing.medians(calls, partial(timer, repeats=8), rounds, pause=0.05)


def cells(row: Row, times: dict[str, float]) -> Sequence[str]:
    peer = min((name for name in times if name != "gemmsmith"), key=times.__getitem__)
    ours, theirs = 1e6 * times["gemmsmith"], 1e6 * times[peer]
    figures = f"{theirs:.1f}", f"{theirs / ours:.2f}", f"{row.target:.2f}"
    return row.name, f"{ours:.1f}", peer, *figures, verdict(theirs / ours >= row.target)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"(all): {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=6, help="bursts for each contender (6)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--peers", metavar="A,B", help="beside eager, only the peers whose names start like these"
    )
    parser.add_argument("--markdown", action="store_true", help="print tables for the docs")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no group or row is called {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    wanted, report = set(options.names or NAMES), Report(options.markdown, verbose=False)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.", flush=True)
    rows = [row for group in GROUPS for row in GROUPS[group] if {group, row.name} & wanted]
    starts, lines = tuple((options.peers or "").lower().split(",")), []

    def is_wanted(peer: str) -> bool:
        return peer.lower().startswith(starts) and not (options.no_compile and "compile" in peer)

    for row in rows:
        try:
            times = race(row, options.rounds, is_wanted)
        except Exception:  # the other rows may still run
            traceback.print_exc()
            continue
        each = ", ".join(f"{name} {1e6 * seconds:.1f}" for name, seconds in times.items())
        print(f"{row.name}, in us: {each}", file=sys.stderr, flush=True)
        lines.append(cells(row, times))
    report.table(["Row", "Ours, us", "Fastest peer", "Peer, us", "Ratio", "Target", "Met"], lines)
    if "startup" in wanted:
        report.startup(startup.measure())
    if len(lines) < len(rows):
        sys.exit(f"{len(rows) - len(lines)} of {len(rows)} rows failed")


if __name__ == "__main__":
    main()
