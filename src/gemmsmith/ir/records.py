"""Walking the nested tuples and frozen dataclasses that describe a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

Record = TypeVar("Record")


def map_leaves(record: Record, change: Callable[[Any], Any]) -> Record:
    """A copy of `record` with `change` applied to everything that is not itself a record."""
    kind: Any = type(record)
    if issubclass(kind, tuple):
        fields = [map_leaves(field, change) for field in record]  # type: ignore[attr-defined]
        return tuple(fields) if kind is tuple else kind(*fields)  # type: ignore[return-value]
    if (names := _names(kind)) is None:
        return change(record)  # type: ignore[no-any-return]
    return kind(**{x: map_leaves(getattr(record, x), change) for x in names})  # type: ignore[no-any-return]


@cache
def _names(kind: Any) -> list[str] | None:
    return [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
