"""No contender is timed until its results agree with an answer in a wider type."""

from typing import Any

TOLERANCE = 6e-3
"""Of the error's norm over the answer's: room for a few roundings to bfloat16."""


def check(name: str, found: Any, answer: Any) -> None:
    pairs = (x if isinstance(x, tuple) else [x] for x in (found, answer))
    for one, wanted in zip(*pairs, strict=True):
        if not (error := float(((one - wanted).norm() / wanted.norm()).detach())) < TOLERANCE:
            raise SystemExit(f"{name} is off by {error:.1e}")
