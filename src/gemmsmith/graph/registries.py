"""Notices when `register` changes what `isinstance` said of an abstract base class."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import Any


class Strangers:
    """The classes that some abstract ones have disowned. Only that answer can ever change.

    Imports often register other classes, which must not cost a trace or a graph of Dynamo's.
    """

    def __init__(self, abstract: Iterable[type]) -> None:
        dump: Any = abc._get_dump  # type: ignore[attr-defined]
        self._pairs = [(stranger, kind) for kind in abstract for stranger in dump(kind)[2]]
        self._token = abc.get_cache_token()

    def remain(self) -> bool:
        if (token := abc.get_cache_token()) != self._token:
            pairs = ((stranger(), kind) for stranger, kind in self._pairs)
            if any(x is not None and issubclass(x, kind) for x, kind in pairs):
                return False
            self._token = token
        return True
