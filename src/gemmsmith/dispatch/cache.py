"""The call cache."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import Any

MOST_ENTRIES = 4096
MOST_REPLAYED = 64
MOST_FAMILIES = 64
MOST_BYTES = 256 << 20
_FEW_BYTES = MOST_BYTES // MOST_ENTRIES


class CallCache(dict[object, Any]):
    """All that one function remembers of its calls. The oldest entry goes first, but not its code.

    A call is found by the description of its arguments, and by its graph. A quicker description,
    such as that of plain tensors, finds a shortcut to the same call.
    """

    def __init__(self) -> None:
        self._sizes: dict[object, int] = {}
        self._replayed: deque[object] = deque()
        self.families: dict[object, Any] = {}  # of calls that differ only in their sizes

    def keep(self, key: object, value: Any, nbytes: int = 0) -> Any:
        """`nbytes` is for any constant arrays that the value holds."""
        with suppress(KeyError, RuntimeError, StopIteration):  # another thread is making room too
            if len(self) >= MOST_ENTRIES:
                self._forget(next(iter(self)))
            if nbytes > _FEW_BYTES:
                self._sizes.pop(key, None)
                while self._sizes and sum(self._sizes.values()) + nbytes > MOST_BYTES:
                    self._forget(next(iter(self._sizes)))
                self._sizes[key] = nbytes
        self[key] = value
        return value

    def keep_briefly(self, key: object, value: Any) -> Any:
        """For what a recording can soon make again."""
        self._replayed.append(key)
        if len(self._replayed) > MOST_REPLAYED:
            self._forget(self._replayed.popleft())
        return self.keep(key, value)

    def keep_family(self, key: object, family: Any) -> Any:
        self.families = dict([*self.families.items(), (key, family)][-MOST_FAMILIES:])
        return family

    def clear(self) -> None:
        super().clear()
        self._sizes, self.families = {}, {}

    def _forget(self, key: object) -> None:
        self._sizes.pop(key, None)
        self.pop(key, None)
