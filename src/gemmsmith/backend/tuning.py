"""Remembers the winners of `Fused.tune`, in memory and on disk. None can change a result's bits."""

from __future__ import annotations

import json
from typing import Any

from gemmsmith.graph.tapes import roughly
from gemmsmith.jit import store

_known: dict[str, bytes] = {}


def recall(kernel: object) -> Any:
    """The choice as JSON's lists, or None. `repr(kernel)` must tell the problem and the target."""
    description = f"tuned {roughly(kernel)!r}"
    stored = _known.get(description) or store.read(description)
    return json.loads(stored) if stored else None


def keep(kernel: object, choice: tuple[Any, ...]) -> None:
    description = f"tuned {kernel!r}"
    _known[description] = json.dumps(choice).encode()
    store.write(description, _known[description])
