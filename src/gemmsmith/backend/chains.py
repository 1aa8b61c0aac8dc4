"""A chain in words, as every back end's plans print it."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.kernel.chains import ChainProblem, Stage


def headline(problem: ChainProblem) -> str:
    batch = f"{problem.matrices} of " if problem.matrices > 1 else ""
    depths = " and ".join(str(term.depth) for term in problem.firsts) or "0"
    widths = " and ".join(str(second.width) for second in problem.seconds)
    middle = f"{batch}{problem.rows} x {problem.keys}"
    return f"chain, {middle}, from depth {depths} to width {widths}, summed in {problem.dtype}"


def details(problem: ChainProblem) -> Iterator[tuple[str, str]]:
    online = ["exp with a running maximum"] * problem.is_online
    yield "middle", ", ".join([*_names(problem.whole), *online]) or "nothing"
    if problem.ranges:
        yield "mask", f"skips tiles; those on its edge run {', '.join(_names(problem.middle))}"
    if problem.is_repeated:
        yield "fills", "are finite, so a second launch redoes any rows that see nothing else"
    if problem.split_keys:
        yield "keys", f"in {problem.shape[0]} splits of {problem.split_keys}"
    stages = (stage for stage in problem.epilogues if stage.instructions)
    yield "epilogue", "; ".join(", ".join([*_names(stage), "store"]) for stage in stages)


def _names(stage: Stage) -> list[str]:
    moves = ("accumulator", "constant", "load", "store", "cast")
    return [step.op for step in stage.instructions if step.op not in moves]
