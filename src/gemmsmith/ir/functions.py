"""Defining and calling generated functions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec

from gemmsmith.ir.memory import Pointer
from gemmsmith.ir.module import (
    Function,
    Module,
    builder,
    building,
    current,
    in_prologue,
    machine_is,
    signature,
)
from gemmsmith.ir.records import Record, map_leaves
from gemmsmith.ir.types import PTR, Type
from gemmsmith.ir.values import Number, Value, as_value

Parameters = ParamSpec("Parameters")


@contextmanager
def function(
    module: Module, name: str, parameters: Sequence[Type], result: Type | None = None
) -> Iterator[list[Value]]:
    """Define a C function, yielding its parameters."""
    ll = module.declare(name, result, parameters)
    ll.attributes.add("nounwind")
    with building(Function(module, ll, result)):
        yield [Value(argument, type) for argument, type in zip(ll.args, parameters, strict=True)]


def address_of(name: str) -> Pointer:
    """The address of a function of this module that is already defined."""
    return Pointer(Value(current().module.ll.globals[name], PTR))


def call_address(callee: Pointer, result: Type | None, *arguments: Number) -> Value:
    """Call the C function at an address."""
    values = [as_value(argument) for argument in arguments]
    typed = _Callee(callee.address.ll, signature(result, [value.type for value in values]))
    return Value(builder().call(typed, [value.ll for value in values]), result or Type("v", 0))


class _Callee:
    """An opaque pointer with the signature that llvmlite wants from whatever it calls."""

    def __init__(self, pointer: Any, function_type: Any) -> None:
        self.function_type = function_type
        self.get_reference = pointer.get_reference


def context() -> Pointer:
    """The first parameter of the open function, which subroutines inherit."""
    return Pointer(Value(current().ll.args[0], PTR))


class Ambient(Value):
    """A value that any function can read from its `context`. It does so once, if it uses it."""

    __slots__ = ("name", "read")

    def __init__(self, name: Hashable, type: Type, read: Callable[[Pointer], Value]) -> None:
        super().__init__(None, type)
        self.name = name
        self.read = read

    @property
    def ll(self) -> Any:
        hoisted = current().hoisted
        if self.name not in hoisted:
            with in_prologue():
                hoisted[self.name] = self.read(context()).ll
        return hoisted[self.name]


def opaque(record: Record) -> Record:
    """Read ambient values now, so that calls which differ only in them share a subroutine."""
    return map_leaves(record, lambda x: Value(x.ll, x.type) if isinstance(x, Ambient) else x)


def subroutine(generate: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Make a generator's code a function of its own, with its own registers.

    Run-time values among the arguments, however deep in records, become its parameters. Calls
    that agree on everything else share one copy of the code. On a GPU each has its own, inline,
    since a call would serialise the tensor cores.
    """

    @wraps(generate)
    def generate_call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        if machine_is("nvptx64"):
            generate(*args, **kwargs)
            return
        passed = [context().address]

        def note(leaf: Any) -> object:
            value = leaf.address if isinstance(leaf, Pointer) else leaf
            if isinstance(value, Ambient):
                return Ambient, value.name
            if isinstance(value, Value):
                passed.append(value)
                return Value, value.type
            return type(leaf), leaf

        arguments = (args, tuple(kwargs.items()))
        key = generate, map_leaves(arguments, note)
        module = current().module
        if key not in module.subroutines:
            name = f"{generate.__name__}.{len(module.ll.globals)}"
            with function(module, name, [value.type for value in passed]) as received:
                positional, named = _receive(arguments, iter(received[1:]))
                generate(*positional, **dict(named))
            module.subroutines[key] = callee = module.ll.globals[name]
            callee.linkage = "internal"
            callee.attributes.add("noinline")
        builder().call(module.subroutines[key], [value.ll for value in passed])

    return generate_call


def _receive(arguments: Any, parameters: Iterator[Value]) -> Any:
    """`arguments` as the subroutine sees them."""

    def substitute(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return Pointer(substitute(leaf.address))
        is_passed = isinstance(leaf, Value) and not isinstance(leaf, Ambient)
        return next(parameters) if is_passed else leaf

    return map_leaves(arguments, substitute)
