"""Race gemmsmith against its peers on a GPU. A wrong result is a failure, but not a miss."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import gemmsmith as gs
from benchmarks.gpu import doubles, products, reductions, scans, startup, timing
from benchmarks.gpu.answers import check, widened
from benchmarks.gpu.rows import GROUPS, Function, Row, normal
from benchmarks.report import Report, verdict

GROUPS |= products.GROUPS
GROUPS["scan"] = scans.ROWS
GROUPS["doubles"] = doubles.ROWS

GROUPS["reduce"] = reductions.ROWS
NAMES = [*GROUPS, "startup", *(row.name for rows in GROUPS.values() for row in rows)]


def with_gradients(function: Function, seed: torch.Tensor, *operands: Any) -> Any:
    result = function(*operands)
    return result.detach(), *torch.autograd.grad(result, operands, seed.to(result.dtype))


def graphed(call: timing.Call) -> timing.Call:
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    return lambda: graph.replay() or results


def race(row: Row, rounds: int, compiles: bool) -> dict[str, float]:
    torch.manual_seed(0)
    operands = [x.requires_grad_(row.trains) for x in row.operands()]
    ours = row.prepared(*operands) if row.prepared else gs.fuse(row.ours or row.function)
    functions = {"gemmsmith": ours, "eager": row.function}
    peers = {name: make for name, make in row.peers.items() if compiles or "compile" not in name}
    functions |= {name: make(*operands) for name, make in peers.items()}
    if row.trains:
        seed = normal(*row.function(*operands).shape)
        functions = {name: partial(with_gradients, f, seed) for name, f in functions.items()}
    answer = (row.answer or functions["eager"])(
        *(widened(x).requires_grad_(row.trains) for x in operands)
    )
    calls: dict[str, timing.Call] = {}
    for name, function in functions.items():
        call = partial(function, *operands)
        calls[name] = graphed(call) if row.is_graphed else call
        for _ in range(2):  # the second takes any shortcuts
            check(f"{row.name}, {name}", calls[name](), answer)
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
    parser.add_argument("--markdown", action="store_true", help="print tables for the docs")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no group or row is called {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    wanted, report = set(options.names or NAMES), Report(options.markdown, verbose=False)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.", flush=True)
    rows = [row for group in GROUPS for row in GROUPS[group] if {group, row.name} & wanted]
    lines = [cells(row, race(row, options.rounds, not options.no_compile)) for row in rows]
    report.table(["Row", "Ours, us", "Fastest peer", "Peer, us", "Ratio", "Target", "Met"], lines)
    if "startup" in wanted:
        report.startup(startup.measure())


if __name__ == "__main__":
    main()
