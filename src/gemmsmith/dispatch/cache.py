"""The call cache."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

MOST_ENTRIES = 4096


class CallCache(dict[object, Any]):
    """All that one function remembers of its calls. The oldest entry goes first, but not its code.

    A call is found by the description of its arguments, and by its graph. A quicker description,
    such as that of plain tensors, finds a shortcut to the same call.
    """

    def keep(self, key: object, value: Any) -> Any:
        if len(self) >= MOST_ENTRIES:
            with suppress(KeyError, RuntimeError):  # another thread is making room too
                del self[next(iter(self))]
        self[key] = value
        return value
