"""Remembers which choice was fastest for a problem. None of them can change its bits."""

from __future__ import annotations

import json

from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.plan.hopper import Choice
from gemmsmith.jit import store

_known: dict[str, Choice] = {}


def recall(problem: object) -> Choice | None:
    """`repr(problem)` must tell the problem and the target."""
    description = f"GPU tuning {problem!r}"
    if description in _known or not (stored := store.read(description)):
        return _known.get(description)
    (rows, columns, consumers, is_pingpong, (down, across)), is_transposed = json.loads(stored)
    return Choice(Tiling(rows, columns, consumers, is_pingpong, (down, across)), is_transposed)


def keep(problem: object, choice: Choice) -> None:
    description = f"GPU tuning {problem!r}"
    _known[description] = choice
    store.write(description, json.dumps(choice).encode())
