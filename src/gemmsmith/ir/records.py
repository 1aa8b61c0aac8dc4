"""Walking the nested tuples and frozen dataclasses that describe a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Record = TypeVar("Record")


def map_leaves(record: Record, change: Callable[[Any], Any]) -> Record:
    """A copy of `record` with `change` applied to everything that is not itself a record."""
    kind: Any = type(record)
    rebuilt: Record
    if isinstance(record, tuple):
        fields = [map_leaves(field, change) for field in record]
        rebuilt = tuple(fields) if kind is tuple else kind(*fields)  # type: ignore[assignment]
    elif hasattr(kind, "__dataclass_fields__"):
        names = kind.__match_args__
        rebuilt = kind(*[map_leaves(getattr(record, name), change) for name in names])
    else:
        rebuilt = change(record)
    return rebuilt
