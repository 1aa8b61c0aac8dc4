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
    rebuilt: Record
    if isinstance(record, tuple):
        fields = [map_leaves(field, change) for field in record]
        rebuilt = tuple(fields) if kind is tuple else kind(*fields)  # type: ignore[assignment]
    elif hasattr(kind, "__dataclass_fields__"):
        rebuilt = kind(**{name: map_leaves(getattr(record, name), change) for name in _names(kind)})
    else:
        rebuilt = change(record)
    return rebuilt


@cache
def _names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]
