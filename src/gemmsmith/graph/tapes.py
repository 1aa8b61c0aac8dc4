"""Records the arithmetic that tracing and planning do on sizes, so that new sizes can repeat it.

A `Varying` stands for a number and passes for one. Each operation on it adds a line to its tape,
and each comparison adds a condition. Whatever else reads its value, such as `range` or `int`, adds
the condition that it is unchanged. So any code may be recorded, and sizes that meet the conditions
would take the same path through it. The functions here let a planner keep its conditions few.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gemmsmith import ir

Value = TypeVar("Value")

_EXACT_SIZES, _FINE_SIZES = 32, 256


class Line(NamedTuple):
    """It assigns to a variable, or with no `target` is a condition."""

    target: str | None
    text: str
    reads: tuple[str, ...]
    may_raise: bool = False


class Tape:
    """Its lines are Python, over its `inputs` and the objects in `names`."""

    def __init__(self) -> None:
        self.inputs: list[str] = []
        self.lines: dict[str, Line] = {}
        self.names: dict[str, Any] = {}
        self.made: dict[int, tuple[Any, Callable[..., Any], tuple[Any, ...]]] = {}
        self.is_open = False
        self.has_leaked = False  # a cache may have kept some numbers, which were fixed first

    def __enter__(self) -> Tape:
        self.is_open, self._token = True, _open.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        _open.reset(self._token)

    def input(self, value: int) -> Any:
        self.inputs.append(f"n{len(self.inputs)}")
        return Varying(self, self.inputs[-1], value)

    def spelling(self, value: Any) -> str:
        if type(value) is Varying:
            return value.name if value.tape is self else self.spelling(value.fixed())
        if type(value) is int:
            return f"({value})" if value < 0 else str(value)
        self.names[name := f"c{id(value)}"] = value
        return name

    def computed(self, form: str, function: Any, *args: Any, may_raise: bool = True) -> Any:
        """What raises now is taken to raise only for these numbers."""
        try:
            value = function(*map(value_of, args))
        except Exception:
            for arg in args:
                fixed(arg)
            raise
        if not self.is_open:
            return self.afterwards(value)
        line = self._line(f"v{len(self.lines)}", form, args)._replace(may_raise=may_raise)
        return Varying(self, self.lines.setdefault(line.text, line).target or "", value)

    def require(self, form: str, *args: Any) -> None:
        if self.is_open:
            line = self._line(None, form, args)
            self.lines.setdefault(line.text, line)

    def afterwards(self, value: Value) -> Value:
        if not self.has_leaked:
            raise RuntimeError("a size was kept from the recording of another call")
        return value

    def _line(self, target: str | None, form: str, args: Sequence[Any]) -> Line:
        reads = tuple(x.name for x in args if type(x) is Varying)
        return Line(target, form.format(*map(self.spelling, args)), reads)


_open: ContextVar[Tape | None] = ContextVar("tape", default=None)


class Varying:
    """An integer, a float or some bytes, which follow from a tape's inputs."""

    __slots__ = ("is_runtime", "name", "tape", "value")

    def __init__(self, tape: Tape, name: str, value: Any, is_runtime: bool = False) -> None:
        self.tape, self.name, self.value, self.is_runtime = tape, name, value, is_runtime

    __class__ = property(lambda self: type(self.value))  # for `isinstance`
    real = property(lambda self: self)

    def fixed(self) -> Any:
        self.tape.require("{} == {}", self, self.value)
        return self.value if self.tape.is_open else self.tape.afterwards(self.value)

    def __bool__(self) -> bool:
        self.tape.require("bool({})" if self.value else "not {}", self)
        return bool(self.value)

    def __hash__(self) -> int:
        """Where it can only meet others of its tape, they all collide, and are then compared."""
        if _finds_only_equals(sys._getframe(1)):
            return id(self.tape)
        self.tape.has_leaked = True
        return hash(self.fixed())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(x, "_joined") or hasattr(x, "viewed") for x in inputs):  # it is traced
            return NotImplemented
        return getattr(ufunc, method)(*map(fixed, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name == "bit_length":
            return lambda: derived(int.bit_length, self)
        getattr(self.value, name)
        return getattr(self.fixed(), name)


def _finds_only_equals(frame: FrameType) -> bool:
    """Whether this is our own code, with no fixed table in which it could be looking up a size."""
    while frame.f_back and frame.f_code.co_name == "__hash__":
        frame = frame.f_back
    code, names = frame.f_code, frame.f_globals
    if not str(names.get("__name__")).startswith("gemmsmith."):
        return names.get("__name__") == "weakref"  # which interns the nodes
    tables: tuple[Any, ...] = (*code.co_consts, *map(names.get, code.co_names))
    keys = (next(iter(x), None) for x in tables if type(x) in (dict, set, frozenset))
    return not any(type(key) in (int, tuple) for key in keys)


def _arithmetic(symbol: str, function: Any, neutral: int | None, is_reflected: bool) -> Any:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float) or isinstance(other, np.generic):
            return NotImplemented
        if type(other) is int and other == neutral and not self.is_runtime:
            return self
        left, right = (other, self) if is_reflected else (self, other)
        is_whole = type(self.value) is type(value_of(other)) is int
        is_safe = is_whole and (symbol in "+-*&|^" or (symbol != "/" and type(right) is int))
        form = f"{{}} {symbol} {{}}"
        result = self.tape.computed(form, function, left, right, may_raise=not is_safe)
        if symbol == "**":  # signs decide whether it is an integer, a float or complex
            self.tape.require("type({}) is {}", result, type(value_of(result)))
        return result

    return method


def _comparison(symbol: str, function: Any) -> Any:
    def method(self: Varying, other: Any) -> Any:
        is_same = type(other) is Varying and (other.name, other.tape) == (self.name, self.tape)
        if not isinstance(other, int | float | bytes | np.number):
            return NotImplemented
        result = bool(function(self.value, value_of(other)))
        if not is_same:
            self.tape.require(f"{'' if result else 'not '}{{}} {symbol} {{}}", self, other)
        return result

    return method


def _unary(function: Any) -> Any:
    return lambda self, *args: derived(function, self, *args)


def _reading(function: Any) -> Any:
    return lambda self, *args: function(self.fixed(), *args)


for _name, _symbol, _right, _left in (
    *(("add", "+", 0, 0), ("sub", "-", 0, None), ("mul", "*", 1, 1), ("pow", "**", None, None)),
    *(("floordiv", "//", None, None), ("truediv", "/", None, None), ("mod", "%", None, None)),
    *(("and", "&", None, None), ("or", "|", 0, 0), ("xor", "^", 0, 0)),
    *(("lshift", "<<", 0, None), ("rshift", ">>", 0, None)),
):
    _function = getattr(operator, f"__{_name}__")
    setattr(Varying, f"__{_name}__", _arithmetic(_symbol, _function, _right, False))
    setattr(Varying, f"__r{_name}__", _arithmetic(_symbol, _function, _left, True))
for _name, _symbol in zip("eq ne lt le gt ge".split(), "== != < <= > >=".split(), strict=True):  # noqa: SIM905
    setattr(Varying, f"__{_name}__", _comparison(_symbol, getattr(operator, _name)))
for _function in (operator.neg, operator.pos, operator.invert, abs, round, math.ceil, math.floor):
    setattr(Varying, f"__{_function.__name__}__", _unary(_function))
for _function in (operator.index, int, float, complex, bytes, str, repr, format):
    setattr(Varying, f"__{_function.__name__}__", _reading(_function))


def value_of(x: Any) -> Any:
    return x.value if type(x) is Varying else x


def fixed(x: Value) -> Value:
    """The plain value of a number that may be `Varying`."""
    return x.fixed() if type(x) is Varying else x  # type: ignore[attr-defined]


def index(x: Any) -> int:
    """`operator.index`, which would fix a `Varying`."""
    return x if type(x) is Varying and type(x.value) is int else operator.index(x)  # type: ignore[return-value]


def derived(function: Callable[..., Value], *args: Any) -> Value:
    """The result of a quick and pure function, which varies if its arguments do."""
    tape = next((x.tape for x in args if type(x) is Varying), None)
    if tape is None:
        return function(*args)
    form = f"{tape.spelling(function)}({', '.join(['{}'] * len(args))})"
    return tape.computed(form, function, *args)  # type: ignore[no-any-return]


def decided(function: Callable[..., Value], *args: Any) -> Value:
    """The result of a pure function. New sizes call it again, and must get the same."""
    return fixed(derived(function, *args))


def coarsely(size: int) -> int:
    """A large size, rounded up to a few bits. For estimates that may change a result's bits."""
    return decided(_coarse, size)


def _coarse(size: int) -> int:
    shift = (size - 1).bit_length() - (3 if size <= _FINE_SIZES else 2)
    return size if size <= _EXACT_SIZES else -(-size >> shift) << shift


def roughly(record: Value) -> Value:
    """Its present numbers, which stand for any from half to twice as large.

    For estimates that choose among ways that are all right at any size, and give the same bits.
    """

    def present(x: Any) -> Any:
        if type(x) is Varying and type(x.value) is not bytes:
            low, high = sorted((x.value // 2, 2 * x.value))
            x.tape.require("{} <= {} <= {}", low, x, high)
        return value_of(x)

    return record if _open.get() is None else ir.map_leaves(record, present)


def again(function: Callable[..., Value], *args: Any) -> Value:
    """Call what needs real numbers and makes an object of them. New sizes call it again."""
    if (tape := _open.get()) is None:
        return function(*args)
    result = function(*map(_present, args))
    if result is not None:
        tape.made[id(result)] = result, function, args
    return result


def _present(value: Any) -> Any:
    if type(value) is list:
        return list(map(_present, value))
    return ir.map_leaves(value, value_of)
