"""Takes nested results apart, and puts them together again around other arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from gemmsmith.graph.holders import blank, entries, refill, tables_of

_MOST_DEPTH = 32


class Tree(NamedTuple):
    """A container without its arrays. For each of its tables, it has the names and their forms."""

    kind: Any
    tables: tuple[tuple[tuple[Any, Form], ...], ...]


class Fixed(NamedTuple):
    """A value that is no array. Its `spelling` tells 1 from 1.0, and 0.0 from -0.0."""

    value: Any
    spelling: str


Form = Tree | Fixed | int
"""An array's form is its position among the leaves."""


def _tables(value: Any) -> Sequence[Any] | None:
    kind = type(value)
    if issubclass(kind, tuple):
        return [list(value)]
    is_record = is_dataclass(kind) or issubclass(kind, list | dict | SimpleNamespace)
    return tables_of(value) if is_record else None


def form_of(value: Any, leaf: Callable[[Any], Form], depth: int = 0) -> Form:
    """`leaf` gives the form of all but tuples, lists, dictionaries, dataclasses and namespaces."""
    if depth > _MOST_DEPTH or (tables := _tables(value)) is None:
        return leaf(value)
    forms = (
        tuple((name, form_of(item, leaf, depth + 1)) for name, item in entries(table).items())
        for table in tables
    )
    return Tree(type(value), tuple(forms))


def built(form: Form, leaves: Sequence[Any]) -> Any:
    if isinstance(form, int):
        return leaves[form]
    if isinstance(form, Fixed):
        return form.value
    kind, tables = form
    if issubclass(kind, tuple):
        return getattr(kind, "_make", kind)([built(item, leaves) for _, item in tables[0]])
    made = blank(kind)
    for table, own in zip(tables_of(made) or (), tables, strict=True):
        refill(table, dict(own), lambda item: built(item, leaves))
    return made


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied once to each distinct leaf."""
    places: dict[int, int] = {}
    leaves: list[Any] = []

    def leaf(item: Any) -> int:
        if places.setdefault(id(item), len(leaves)) == len(leaves):
            leaves.append(change(item))
        return places[id(item)]

    return built(form_of(value, leaf), leaves)
