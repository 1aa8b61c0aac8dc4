"""Flags that take several values, and the sweep over every combination of them."""

from __future__ import annotations

import itertools
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

MOST_CASES = 10_000  # hours of timing: more is a range that lacks its step

Settings: TypeAlias = dict[str, Any]
"""One value for each flag, by its name."""


class Flag(NamedTuple):
    """One dimension of a sweep. `expand` gives the values that one item of a list stands for."""

    name: str
    expand: Callable[[str], Iterable[Any]]
    default: str
    help: str

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")

    def parse(self, text: str) -> list[Any]:
        every = (value for item in text.split(",") for value in self.expand(item.strip()))
        values = list(itertools.islice(every, MOST_CASES + 1))
        if len(values) > MOST_CASES:
            raise ArgumentTypeError(f"{text!r} has more than {MOST_CASES:,} values; add a step")
        return list(dict.fromkeys(values))


def one_of(names: Collection[str]) -> Callable[[str], list[str]]:
    def expand(item: str) -> list[str]:
        if item not in names:
            raise ArgumentTypeError(f"{item!r} is not one of {', '.join(names)}")
        return [item]

    return expand


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    if int(text).bit_length() > 63:
        raise ArgumentTypeError(f"{text} is too large")
    return int(text)


def counts(item: str) -> Iterable[int]:
    """`8`, or a range that includes its end: `1:4`, `64:256:64`, or `64:4096:x2` to double."""
    match item.split(":"):
        case [only]:
            return [count(only)]
        case [first, last] | [first, last, _] if count(first) > count(last):
            raise ArgumentTypeError(f"the range {item!r} ends before it starts")
        case [first, last]:
            return range(count(first), count(last) + 1)
        case [_, _, step] if step.startswith("x") and count(step[1:]) == 1:
            raise ArgumentTypeError(f"the range {item!r} never ends; use x2 or more")
        case [first, last, step] if step.startswith("x"):
            return _multiples(count(first), count(last), count(step[1:]))
        case [first, last, step]:
            return range(count(first), count(last) + 1, count(step))
    raise ArgumentTypeError(f"{item!r} is not FIRST:LAST, FIRST:LAST:STEP or FIRST:LAST:xFACTOR")


def counts_or_auto(item: str) -> Iterable[int | str]:
    return [item] if item == "auto" else counts(item)


def _multiples(value: int, last: int, factor: int) -> Iterator[int]:
    while value <= last:
        yield value
        value *= factor


def describe(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def varying(sweep: Sequence[Settings]) -> list[str]:
    """The names that tell a sweep's cases apart."""
    return [name for name, first in sweep[0].items() if any(x[name] != first for x in sweep)]
