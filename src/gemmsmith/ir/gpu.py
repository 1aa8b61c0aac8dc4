"""What only a GPU's code has: kernels, address spaces, and instructions that are written in PTX."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir as llvm

from gemmsmith.ir.functions import function
from gemmsmith.ir.memory import Pointer
from gemmsmith.ir.module import Module, builder, current, signature
from gemmsmith.ir.types import I8, I32, I64, PTR, Type
from gemmsmith.ir.values import Value

_GLOBAL, _SHARED = 1, 3


@contextmanager
def kernel(module: Module, words: int) -> Iterator[list[Value]]:
    """Define the entry point, whose parameters are all 64-bit words."""
    with function(module, "kernel", [I64] * words) as parameters:
        current().ll.calling_convention = "ptx_kernel"
        yield parameters


def shared_memory(size: int) -> Value:
    """The 32-bit address of the bytes that a block's threads share."""
    array = llvm.ArrayType(I8.ll, size)
    variable = llvm.GlobalVariable(current().module.ll, array, "stages", addrspace=_SHARED)
    variable.linkage, variable.align = "internal", 128
    variable.initializer = llvm.Constant(array, llvm.Undefined)
    variable.type = llvm.PointerType(addrspace=_SHARED)
    return Value(builder().ptrtoint(variable, I32.ll), I32)


def in_shared(address: Value) -> Pointer:
    return _pointer(address, _SHARED)


def in_global(address: Value) -> Pointer:
    return _pointer(address, _GLOBAL)


def _pointer(address: Value, space: int) -> Pointer:
    special = builder().inttoptr(address.ll, llvm.PointerType(addrspace=space))
    return Pointer(Value(builder().addrspacecast(special, PTR.ll), PTR))


def instruction(
    opcode: str, operands: str, results: Sequence[Type] = (), *inputs: Value
) -> list[Value]:
    """One instruction, which stays where it is put. Each `$` is the next result, then input."""
    first, *rest = operands.split("$")
    text = f"{opcode} {first}{''.join(f'${i}{piece}' for i, piece in enumerate(rest))};"
    types = [value.type for value in inputs]
    constraints = [*(f"={_register(x)}" for x in results), *map(_register, types), "~{memory}"]
    type = signature(results[0] if results else None, types)
    if len(results) > 1:
        type = llvm.FunctionType(llvm.LiteralStructType([x.ll for x in results]), type.args)
    done = builder().asm(type, text, ",".join(constraints), [x.ll for x in inputs], True)
    done.attributes.add("convergent")
    if len(results) == 1:
        return [Value(done, results[0])]
    return [Value(builder().extract_value(done, i), result) for i, result in enumerate(results)]


def registers(count: int) -> str:
    """Operands that go together as a vector."""
    return "{" + ", ".join("$" * count) + "}"


def _register(type: Type) -> str:
    return "f" if type.is_float else {32: "r", 64: "l"}[type.bits]
