"""Separates what a kernel is compiled for from what it is told at each launch.

A planner describes a kernel as one record, and wraps in `Runtime` the numbers that may change
from call to call. `lift` takes those out. What is left, the template, is all that a generator
sees and is the key of the kernel cache, so a cached kernel cannot depend on anything else.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from gemmsmith import ir
from gemmsmith.graph.tapes import Varying, fixed

Record = TypeVar("Record")


class Runtime(int):
    """A number that is passed at launch. Planners can still compute with it."""

    __slots__ = ()

    def __new__(cls, number: Any) -> Runtime:
        if type(number) is Varying:
            return Varying(number.tape, number.name, int(number.value), is_runtime=True)  # type: ignore[return-value]
        return int.__new__(cls, number)


class Slot:
    """In a template, stands where a `Runtime` number stood."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def __hash__(self) -> int:
        return self.index

    def __eq__(self, other: object) -> bool:
        return type(other) is Slot and other.index == self.index

    def __repr__(self) -> str:
        return "?"


def lift(record: Record) -> tuple[Record, list[int]]:
    """The record's template, and the numbers for its slots."""
    words: list[Any] = []

    def take_out(leaf: Any) -> Any:
        if not (type(leaf) is Runtime or (type(leaf) is Varying and leaf.is_runtime)):
            return fixed(leaf)
        words.append(int(leaf) if type(leaf) is Runtime else leaf)
        return Slot(len(words) - 1)

    return ir.map_leaves(record, take_out), words


def bind(template: Record, word: Callable[[Slot], ir.Value]) -> Record:
    """The record as a generator sees it, with a run-time value for each slot."""
    return ir.map_leaves(template, lambda leaf: word(leaf) if type(leaf) is Slot else leaf)
