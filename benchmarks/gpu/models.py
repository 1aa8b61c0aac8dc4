"""Whole models under the back end, beside eager PyTorch and Inductor, in bfloat16."""

import argparse
import copy
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.gpu import timing
from benchmarks.gpu.answers import WrongAnswer
from benchmarks.networks import BERT_BASE, LLAMA_1B, Bert, Llama, Sizes
from benchmarks.report import MIB, Report, verdict
from gemmsmith.interop.torch.backend import compile_graph

BACK_ENDS = {"gemmsmith": compile_graph, "Inductor": "inductor"}

WORSE_THAN_PEERS = 1.5
"""So many times their greatest error is a wrong answer."""


class Model(NamedTuple):
    target: float
    kind: Any
    sizes: Sizes
    tokens: tuple[int, int]
    trains: bool = False


ROWS = {
    "bert": Model(1.1, Bert, BERT_BASE, (64, 512)),
    "llama-prompt": Model(1.05, Llama, LLAMA_1B, (4, 2048)),
    "llama-training": Model(1.05, Llama, LLAMA_1B, (4, 2048), trains=True),
}


def step(function: Any, model: torch.nn.Module, inputs: Sequence[Any], trains: bool) -> Any:
    with torch.set_grad_enabled(trains):
        result = function(*inputs)
    return torch.autograd.grad(result, list(model.parameters())) if trains else [result]


def error(found: Sequence[torch.Tensor], answer: Sequence[torch.Tensor]) -> float:
    """The norm of all the differences, over that of the answer."""
    differences = torch.stack([(x - y).norm() for x, y in zip(found, answer, strict=True)])
    return float(differences.norm() / torch.stack([x.norm() for x in answer]).norm())


def first_call(call: timing.Call) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_bytes(call: timing.Call) -> int:
    """Beyond the weights and the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def race(name: str, rounds: int, back_ends: Sequence[str], device: str = "cuda") -> list[list[str]]:
    row = ROWS[name]
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(device):
        model = row.kind(row.sizes).bfloat16()
        inputs = [torch.randint(row.sizes.words, row.tokens) for _ in range(1 + row.trains)]
    wide = copy.deepcopy(model).float()
    answer = step(wide, wide, inputs, row.trains)
    functions = {x: torch.compile(model, backend=BACK_ENDS[x], dynamic=False) for x in back_ends}
    functions["eager"] = model
    calls = {x: partial(step, f, model, inputs, row.trains) for x, f in functions.items()}
    waits = {x: first_call(call) for x, call in calls.items()}
    errors = {x: error(call(), answer) for x, call in calls.items()}
    peers = [x for x in calls if x != "gemmsmith"]
    if not errors["gemmsmith"] <= WORSE_THAN_PEERS * max(errors[x] for x in peers):
        raise WrongAnswer(f"the errors of {name} are {errors}")
    timer = partial(timing.on_device, repeats=2, head_start=2_000_000)
    times = timing.medians(calls, timer, rounds, pause=0.05)
    best = min(times[x] for x in peers)
    targets = {"gemmsmith": [f"{row.target:.2f}", verdict(best / times["gemmsmith"] >= row.target)]}
    return [
        [
            *(name, x, f"{1e6 * times[x]:.0f}", f"{best / times[x]:.2f}"),
            *targets.get(x, ["", ""]),
            *(f"{waits[x]:.1f}", f"{peak_bytes(call) / MIB:.0f}", f"{errors[x]:.1e}"),
        ]
        for x, call in calls.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.models", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"(all): {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=4, help="bursts for each contender (4)")
    parser.add_argument("--no-compile", action="store_true", help="leave out Inductor as a peer")
    parser.add_argument("--markdown", action="store_true", help="print tables for the docs")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"no row is called {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.", flush=True)
    torch.compile(torch.sin)(torch.ones(8, device="cuda"))  # so that no contender starts Inductor
    back_ends = ["gemmsmith"] if options.no_compile else list(BACK_ENDS)
    headings = ["Row", "Contender", "us", "Ratio", "Target", "Met", "First call, s", "Peak, MiB"]
    for name in options.names or ROWS:
        lines = race(name, options.rounds, back_ends)
        Report(options.markdown, verbose=False).table([*headings, "Error"], lines)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
