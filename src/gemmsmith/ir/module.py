"""The module and the function being generated.

Operators and control flow append to the innermost open function, so that generators need not
pass a builder around.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from llvmlite import ir as llvm

from gemmsmith.ir.types import Type


class Machine(NamedTuple):
    """What LLVM compiles for. `traits` tells generators what is cheap there.

    "half": converts float16 in hardware. "masked stores": stores part of a vector quickly.
    "masked loads": loads part of one quickly, if its lanes have 32 bits or more.
    "bfloat16": rounds to that in hardware, as a GPU does.
    "aligned elements": needs every element at a multiple of its size.
    "lookup": picks among 16 floats by index. The name of an instruction: it has that.
    """

    triple: str
    cpu: str
    features: str = ""
    traits: tuple[str, ...] = ()

    @property
    def family(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")


class Module:
    """A set of functions that are compiled together."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.ll = llvm.Module("gemmsmith")
        self.ll.triple = machine.triple
        self.subroutines: dict[Hashable, Any] = {}

    def declare(self, name: str, result: Type | None, parameters: Sequence[Type]) -> Any:
        """The function of that name, which is left to the linker unless it is given a body."""
        if name not in self.ll.globals:
            llvm.Function(self.ll, signature(result, parameters), name)
        return self.ll.globals[name]

    def __str__(self) -> str:
        return str(self.ll)


def signature(result: Type | None, parameters: Sequence[Type]) -> Any:
    return llvm.FunctionType(
        result.ll if result else llvm.VoidType(), [parameter.ll for parameter in parameters]
    )


class Function:
    """A function under construction. Its prologue runs once, ahead of the body."""

    def __init__(self, module: Module, ll: Any, result: Type | None) -> None:
        self.module = module
        self.ll = ll
        self.result = result
        self.prologue = llvm.IRBuilder(ll.append_basic_block("prologue"))
        self.builder = llvm.IRBuilder(ll.append_basic_block("body"))
        self.hoisted: dict[Hashable, Any] = {}
        self.substitutes: Mapping[tuple[str, Type], Callable[..., Any]] = {}


_open: ContextVar[Function] = ContextVar("function")


@contextmanager
def building(function: Function) -> Iterator[None]:
    """Send generated code to `function`, and close it afterwards."""
    body = function.builder.block
    token = _open.set(function)
    try:
        yield
    finally:
        _open.reset(token)
    function.prologue.branch(body)
    if function.result is None:
        function.builder.ret_void()
    else:
        function.builder.unreachable()


@contextmanager
def in_prologue() -> Iterator[None]:
    function = current()
    body, function.builder = function.builder, function.prologue
    try:
        yield
    finally:
        function.builder = body


@contextmanager
def substituting(substitutes: Mapping[tuple[str, Type], Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile these generate "fdiv" or "sqrt" for a type of element, in any formula."""
    function = current()
    before, function.substitutes = function.substitutes, substitutes
    try:
        yield
    finally:
        function.substitutes = before


def current() -> Function:
    return _open.get()


def builder() -> Any:
    return _open.get().builder


def machine_is(family: str) -> bool:
    return current().module.machine.family == family


def machine_has(trait: str) -> bool:
    return trait in current().module.machine.traits


def has_c_library() -> bool:
    return not machine_is("nvptx64")
