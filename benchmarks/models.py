"""Whole models, beside eager PyTorch and Inductor. The first run downloads them."""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import gemmsmith as gs
from benchmarks.report import Report, milliseconds
from gemmsmith.cli.timing import Entry, best_times

ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["execmodel"] + topics["compound"]  # from Python's manual, which every machine has
NEW_TOKENS = 16


def optimized(model: Any, weights: str | None = None) -> Any:
    return gs.torch.optimize(copy.deepcopy(model), weights)


def timed(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    return best_times({name: Entry(call) for name, call in calls.items()}, rounds)


def encoder(name: str, rounds: int) -> list[list[str]]:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXT[:4000], return_tensors="pt").input_ids[0, :512].reshape(8, 64)
    models = {
        "eager": model,
        "Inductor": torch.compile(copy.deepcopy(model), options={"freezing": True}),
        "optimize": optimized(model),
        "backend": torch.compile(copy.deepcopy(model), backend="gemmsmith"),
        "optimize and backend": torch.compile(optimized(model), backend="gemmsmith"),
    }
    expected = model(tokens).last_hidden_state
    for each in models.values():
        torch.testing.assert_close(each(tokens).last_hidden_state, expected, rtol=0, atol=1e-4)
    times = timed({label: partial(each, tokens) for label, each in models.items()}, rounds)
    peer = min(times["eager"], times["Inductor"])
    return [[name, label, milliseconds(x), f"{peer / x:.2f}"] for label, x in times.items()]


def decoder(rounds: int, with_inductor: bool) -> list[list[str]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.bfloat16).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    tokens = tokenizer(TEXT[:8000], return_tensors="pt").input_ids[:, :1024]
    models = {"eager": model, "optimize": optimized(model)}
    models |= {f"optimize, {weights}": optimized(model, weights) for weights in ("int8", "int4")}
    quality = {label: math.exp(x(tokens, labels=tokens).loss) for label, x in models.items()}
    if abs(quality["optimize"] / quality["eager"] - 1) > 0.01:
        raise SystemExit(f"the optimised model's perplexity differs: {quality}")
    if with_inductor:
        models["Inductor"] = torch.compile(copy.deepcopy(model), options={"freezing": True})
    prompting = timed(
        {label: partial(x, tokens[:, :128], use_cache=False) for label, x in models.items()}, rounds
    )
    return [
        [
            label,
            milliseconds(prompting[label]),
            f"{weight_bytes(each) / 2**20:.0f}",
            f"{quality[label]:.2f}" if label in quality else "",
        ]
        for label, each in models.items()
    ]


def generation(rounds: int) -> list[list[str]]:
    """`generate`, from a prompt of one token, with each model's default cache."""
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.bfloat16).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(DECODER)(
        "The", return_tensors="pt"
    ).input_ids
    models = {"eager": model, "optimize": optimized(model)}
    models |= {f"optimize, {weights}": optimized(model, weights) for weights in ("int8", "int4")}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    for label, each in models.items():
        check_steps(label, each, prompt, lengths)
    times = timed(
        {label: partial(x.generate, prompt, **lengths) for label, x in models.items()}, rounds
    )
    return [
        [label, milliseconds(x / NEW_TOKENS), f"{times['eager'] / x:.2f}"]
        for label, x in times.items()
    ]


def check_steps(label: str, model: Any, prompt: torch.Tensor, options: dict[str, Any]) -> None:
    """Each step's predictions must be those that the whole text gives at once."""
    found = model.generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    wanted = model(found.sequences[:, :-1]).logits[0].float().log_softmax(-1)
    divergence = (wanted.exp() * (wanted - torch.cat(found.logits).log_softmax(-1))).sum(-1).mean()
    if not divergence < 0.02:
        raise SystemExit(f"{label}: the steps' predictions diverge by {divergence:.3f}")


def weight_bytes(model: Any) -> int:
    return sum(x.nbytes for x in model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("kind", choices=["encoders", "decoder", "generation"])
    parser.add_argument("--rounds", type=int, default=5, help="bursts for each contender (5)")
    parser.add_argument("--no-inductor", action="store_true", help="for the decoder: it is slow")
    options, report = parser.parse_args(), Report(markdown=True, verbose=False)
    report.machine(["torch"])
    with torch.no_grad():
        if options.kind == "generation":
            report.table(["Contender", "ms a token", "Ratio"], generation(options.rounds))
            return
        if options.kind == "decoder":
            headings = ["Contender", "Prompt, ms", "Weights, MiB", "Perplexity"]
            report.table(headings, decoder(options.rounds, not options.no_inductor))
            return
        for name in ENCODERS:
            torch.compiler.reset()
            report.table(["Row", "Contender", "ms", "Ratio"], encoder(name, options.rounds))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
