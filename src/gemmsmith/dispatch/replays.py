"""Copies a recorded object for new sizes, by a function that is generated from its tape."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from types import FunctionType
from typing import Any

from gemmsmith.graph.nodes import Node, in_order, node
from gemmsmith.graph.tapes import Tape, Varying
from gemmsmith.kernel.parameters import Runtime

_SOURCE = "<gemmsmith replay>"


class Replay:
    """`make` takes the tape's inputs, and gives the copy, or None if a condition fails.

    It enters containers, dataclasses and instances of the `opened` classes. Whatever has no
    `Varying` is shared with the original. An attribute that leads to one of the `late` classes,
    which a launch never reads, is copied only when it is first read.
    """

    def __init__(
        self, tape: Tape, original: Any, opened: tuple[type, ...], late: tuple[type, ...]
    ) -> None:
        self._tape, self._opened, self._late = tape, opened, late
        self._varies: dict[int, bool] = {}
        self._spellings: dict[int, str] = {}
        self._reads: set[str] = set()
        self._statements: list[str] = []
        result = self._spelling(original)
        lines = [f"late = {tape.spelling(_Specialiser)}({tape.spelling(self)}, {self._inputs})"]
        self.make = self._function([*self._needed_lines(), *lines, *self._statements], result)

    @cached_property
    def values(self) -> Callable[..., dict[str, Any]]:
        """Gives every variable of the tape."""
        lines = (x for x in self._tape.lines.values() if x.target)
        return self._function([f"{x.target} = {x.text}" for x in lines], "locals()")

    def fixes(self, position: int, value: int) -> bool:
        return f"{self._tape.inputs[position]} == {value}" in self._tape.lines

    @property
    def _inputs(self) -> str:
        return ", ".join(self._tape.inputs)

    def _function(self, lines: list[str], result: str) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in (*lines, f"return {result}"))
        names = dict(self._tape.names)
        exec(compile(f"def make({self._inputs}):\n{body}", _SOURCE, "exec"), names)
        return names.pop("make")  # type: ignore[no-any-return]

    def _needed_lines(self) -> list[str]:
        needed, lines = set(self._reads), []
        for target, text, reads, may_raise in reversed(self._tape.lines.values()):
            if target is None or target in needed or may_raise:
                needed.update(reads)
                lines.append(f"{target} = {text}" if target else f"if not ({text}): return None")
        return lines[::-1]

    def parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, tuple | list | set | frozenset):
            return value  # type: ignore[no-any-return]
        if kind is dict:
            return [*value, *value.values()]
        if kind is slice:
            return value.start, value.stop, value.step
        if kind is FunctionType:
            return [cell.cell_contents for cell in value.__closure__ or ()]
        is_open = dataclasses.is_dataclass(kind) or issubclass(kind, self._opened)
        return vars(value).values() if is_open and hasattr(value, "__dict__") else ()

    def varies(self, value: Any) -> bool:
        if type(value) is Varying:
            return True
        if made := self._tape.made.get(id(value)):
            return any(map(self.varies, made[2]))
        if id(value) not in self._varies:
            for each in in_order([value], self._is_settled) if type(value) is Node else [value]:
                if not self._is_settled(each):
                    self._varies[id(each)] = False  # for any cycle
                    self._varies[id(each)] = any([self.varies(x) for x in self.parts(each)])  # noqa: C419
        return self._varies[id(value)]

    def _is_settled(self, value: Any) -> bool:
        return id(value) in self._varies

    def _is_late(self, value: Any) -> bool:
        if issubclass(type(value), self._late):
            return self.varies(value)
        is_container = issubclass(type(value), tuple | list | dict)
        return is_container and any(map(self._is_late, self.parts(value)))

    def _spelling(self, value: Any) -> str:
        """Python for the copy. A list or a dictionary is always new, since it may be written."""
        kind, spelling = type(value), self._tape.spelling
        if kind is Varying:
            self._reads.add(value.name)
            return value.name  # type: ignore[no-any-return]
        if not (self.varies(value) or (kind in (list, dict) and not value)):
            return spelling(value)
        if id(value) not in self._spellings:
            text = self._construction(value)
            self._spellings[id(value)] = name = f"o{len(self._spellings)}"
            self._statements.append(f"{name} = {text}")
        return self._spellings[id(value)]

    def _construction(self, value: Any) -> str:
        kind: Any = type(value)
        spelling = self._tape.spelling
        if made := self._tape.made.get(id(value)):
            return f"{spelling(made[1])}({self._listed(made[2])})"
        if kind in (tuple, list, slice):
            return {tuple: "({})", list: "[{}]", slice: "slice({})"}[kind].format(
                self._listed(self.parts(value))
            )
        if issubclass(kind, tuple):
            return f"tuple.__new__({spelling(kind)}, ({self._listed(value)}))"
        if kind is dict:
            return self._dictionary(value)
        if kind in (set, frozenset, FunctionType):
            raise NotImplementedError(f"a {kind.__name__} cannot be made again for new sizes")
        late = {name: x for name, x in vars(value).items() if self._is_late(x)}
        own = self._dictionary({name: x for name, x in vars(value).items() if name not in late})
        if not late:
            return f"{spelling(_instance)}({spelling(kind)}, {own})"
        lazy = spelling(_with_late(kind, tuple(late)))
        return f"{spelling(_instance)}({lazy}, {own}, (late, {spelling(value)}))"

    def _listed(self, values: Iterable[Any]) -> str:
        return "".join(f"{self._spelling(x)}, " for x in values)

    def _dictionary(self, items: dict[Any, Any]) -> str:
        pairs = (f"{self._spelling(name)}: {self._spelling(x)}" for name, x in items.items())
        return f"{{{', '.join(pairs)}}}"


def _instance(kind: type, attributes: dict[str, Any], source: Any = None) -> Any:
    made: Any = object.__new__(kind)
    if source:
        attributes["_source"] = source
    object.__setattr__(made, "__dict__", attributes)
    return made


@cache
def _with_late(kind: type, names: tuple[str, ...]) -> type:
    def late(name: str) -> Any:
        return cached_property(lambda self: self._source[0].copy(vars(self._source[1])[name]))

    return type(
        kind.__name__, (kind,), {"__module__": kind.__module__} | {x: late(x) for x in names}
    )


class _Specialiser:
    """Copies any part of the original for one set of sizes, without generated code."""

    __slots__ = ("_copies", "_inputs", "_replay", "_values")

    def __init__(self, replay: Replay, *inputs: int) -> None:
        self._replay, self._inputs = replay, inputs
        self._values: dict[str, Any] = {}
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if type(value) is Varying:
            self._values = self._values or self._replay.values(*self._inputs)
            return (Runtime if value.is_runtime else lambda x: x)(self._values[value.name])
        if not self._replay.varies(value):
            return value
        for each in in_order([value], self._is_done) if type(value) is Node else [value]:
            if not self._is_done(each):
                self._copies.setdefault(id(each), self._made(each))
        return self._copies[id(value)]

    def _is_done(self, value: Any) -> bool:
        return id(value) in self._copies or not self._replay.varies(value)

    def _made(self, value: Any) -> Any:
        kind = type(value)
        if made := self._replay._tape.made.get(id(value)):
            return made[1](*map(self.copy, made[2]))
        parts = list(map(self.copy, self._replay.parts(value)))
        if kind is Node:
            return (Node if value.op == "input" else node)(*parts)
        if kind is dict:
            return dict(zip(parts, parts[len(value) :], strict=False))
        if kind is slice:
            return slice(*parts)
        if issubclass(kind, tuple | list | set | frozenset):
            return getattr(kind, "_make", kind)(parts)
        if kind is FunctionType:
            raise NotImplementedError("a function cannot be made again for new sizes")
        made = copy.copy(value)
        vars(made).update(zip(vars(value), parts, strict=True))
        return made
