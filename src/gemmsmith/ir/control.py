"""Control flow as context managers. A Python `for` unrolls; `with loop(...)` runs at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from gemmsmith.ir.module import builder, current, in_prologue
from gemmsmith.ir.operations import lesser, select
from gemmsmith.ir.types import PTR
from gemmsmith.ir.values import Int, Number, Value, as_value, constant, unify


class Variable:
    """A value that loops and branches may replace. It lives in a register."""

    def __init__(self, initial: Number) -> None:
        value = as_value(initial)
        self.type = value.type
        with in_prologue():
            self._slot = builder().alloca(self.type.ll)
        self._slot.type = PTR.ll  # llvmlite's own spelling may be `ptr*`, which LLVM 20 refuses
        self.value = value

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot, typ=self.type.ll), self.type)

    @value.setter
    def value(self, new: Number) -> None:
        value = new if isinstance(new, Value) else constant(new, self.type)
        builder().store(value.splat(self.type.lanes).ll, self._slot)


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    with builder().if_then(as_value(condition).ll):
        yield


@contextmanager
def rarely(condition: Value) -> Iterator[None]:
    """`when`, for code to keep out of the way of the usual path."""
    with builder().if_then(condition.ll, likely=False):
        yield


@contextmanager
def branch(
    condition: Value | bool,
) -> Iterator[tuple[AbstractContextManager[None], AbstractContextManager[None]]]:
    """`with branch(c) as (then, otherwise)`, and inside it `with then` and `with otherwise`."""
    with builder().if_else(as_value(condition).ll) as arms:
        yield arms


@contextmanager
def repeat() -> Iterator[Callable[[Value | bool], None]]:
    """Run the body again and again. It leaves through `leave_if(condition)`, which this yields."""
    code = builder()
    top, end = code.append_basic_block("repeat"), code.append_basic_block("done")

    def leave_if(condition: Value | bool) -> None:
        rest = code.append_basic_block("go")
        code.cbranch(as_value(condition).ll, end, rest)
        code.position_at_end(rest)

    code.branch(top)
    code.position_at_end(top)
    yield leave_if
    code.branch(top)
    code.position_at_end(end)


@contextmanager
def loop(first: Int, stop: Int | None = None, *, step: Int = 1) -> Iterator[Value]:
    """Run the body for each index of `range(first, stop, step)`, with a step above zero."""
    start, end, stride = unify(*((0, first) if stop is None else (first, stop)), step)
    known = [
        x for x in ((0, first, step) if stop is None else (first, stop, step)) if type(x) is int
    ]
    if len(known) == 3 and len(range(*known)) == 1:
        yield start
        return
    code = builder()
    more = start < end
    before = code.block
    body, done = code.append_basic_block("loop"), code.append_basic_block("done")
    code.cbranch(more.ll, body, done)
    code.position_at_end(body)
    index = Value(code.phi(start.type.ll), start.type)
    index.ll.add_incoming(start.ll, before)
    yield index
    following = Value(code.add(index.ll, stride.ll, flags=["nsw"]), start.type)
    index.ll.add_incoming(following.ll, code.block)
    code.cbranch((following < end).ll, body, done)
    code.position_at_end(done)


class Span(NamedTuple):
    """`size` indices from `start`."""

    start: Int
    size: Int

    @property
    def stop(self) -> Int:
        return self.start + self.size


@contextmanager
def blocks(whole: Span, size: Int) -> Iterator[Span]:
    """Run the body for each piece of `whole`. Only the last may be shorter than `size`."""
    if isinstance(whole.size, int) and isinstance(size, int) and 0 < whole.size <= size:
        yield whole
        return
    stop = whole.stop
    with loop(whole.start, stop, step=size) as start:
        yield Span(start, lesser(stop - start, size))


def first_where(count: Int, holds: Callable[[Value], Value | bool]) -> Value:
    """The first index from which on something holds, or `count`, by bisection."""
    low, high = Variable(0), Variable(count)
    with repeat() as leave_if:
        leave_if(low.value >= high.value)
        middle = (low.value + high.value) >> 1
        is_found = holds(middle)
        low.value = select(is_found, low.value, middle + 1)
        high.value = select(is_found, middle, high.value)
    return low.value


def leave(result: Number | None = None) -> None:
    """Return from the function being generated."""
    code, type = builder(), current().result
    if result is None or type is None:
        code.ret_void()
    else:
        code.ret((result if isinstance(result, Value) else constant(result, type)).ll)
    code.position_at_end(code.append_basic_block("unreachable"))
