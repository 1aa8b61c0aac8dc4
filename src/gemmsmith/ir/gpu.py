"""What only a GPU's code has: kernels, address spaces, and instructions that are written in PTX."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir as llvm

from gemmsmith.ir.control import Variable
from gemmsmith.ir.functions import function
from gemmsmith.ir.memory import Pointer
from gemmsmith.ir.module import Module, builder, current, signature
from gemmsmith.ir.types import I8, I32, I64, PTR, Type
from gemmsmith.ir.values import Value

KERNEL = "gemmsmith"
"""The name of every kernel, as profilers show it."""

RECORD_BYTES = 128

_GLOBAL, _SHARED = 1, 3


@contextmanager
def kernel(module: Module, words: int, records: int = 0) -> Iterator[list[Value]]:
    """Define the entry point. It takes records of `RECORD_BYTES` by value, and then 64-bit words.

    This yields the address of each record, and then the words.
    """
    record = I64.vector(RECORD_BYTES // I64.itemsize)  # a vector is aligned to its size
    with function(module, KERNEL, [record] * records + [I64] * words) as parameters:
        current().ll.calling_convention = "ptx_kernel"
        addresses = [pure("cvta.param.u64", f"$, {KERNEL}_param_{i}", I64) for i in range(records)]
        yield [*addresses, *parameters[records:]]


def shared_memory() -> Value:
    """The 32-bit address of the bytes that a block's threads share. The launch says how many."""
    array = llvm.ArrayType(I8.ll, 0)
    variable = llvm.GlobalVariable(current().module.ll, array, "shared", addrspace=_SHARED)
    variable.linkage, variable.align = "external", 1024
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
    opcode: str,
    operands: str = "",
    results: Sequence[Type] = (),
    *inputs: Value,
    guard: Value | None = None,
) -> list[Value]:
    """One instruction, which stays where it is put. Each `$` is the next result, then input.

    Only the threads for which a `guard` holds run it. That takes no branch.
    """
    text = _numbered(opcode, operands)
    if guard is not None:
        text, inputs = f"@${len(results) + len(inputs)} {text}", (*inputs, guard)
    return assembly(text, results, inputs)


def pure(opcode: str, operands: str, result: Type, *inputs: Value) -> Value:
    """An instruction that only computes, so LLVM may move it, share it or drop it."""
    return assembly(_numbered(opcode, operands), [result], inputs, is_pure=True)[0]


def update(opcode: str, operands: str, updated: Sequence[Variable], *inputs: Value) -> None:
    """An instruction whose results replace their own earlier values, in the same registers."""
    text = opcode and _numbered(opcode, operands)
    values = assembly(text, (), inputs, tied=[variable.value for variable in updated])
    for variable, value in zip(updated, values, strict=True):
        variable.value = value


def assembly(
    text: str,
    results: Sequence[Type] = (),
    inputs: Sequence[Value] = (),
    *,
    tied: Sequence[Value] = (),
    is_pure: bool = False,
) -> list[Value]:
    """Any PTX. `$0` and on are the results, or the `tied` values, and then the inputs."""
    outputs, arguments = [*results, *(x.type for x in tied)], [*inputs, *tied]
    constraints = [f"={_register(x)}" for x in outputs] + [_register(x.type) for x in inputs]
    constraints += [str(len(results) + i) for i in range(len(tied))] + ["~{memory}"] * (not is_pure)
    type = signature(outputs[0] if outputs else None, [x.type for x in arguments])
    if len(outputs) > 1:
        type = llvm.FunctionType(llvm.LiteralStructType([x.ll for x in outputs]), type.args)
    done = builder().asm(type, text, ",".join(constraints), [x.ll for x in arguments], not is_pure)
    for attribute in ("readnone", "nounwind") if is_pure else ("convergent",):
        done.attributes.add(attribute)
    if len(outputs) == 1:
        return [Value(done, outputs[0])]
    return [Value(builder().extract_value(done, i), output) for i, output in enumerate(outputs)]


def registers(count: int) -> str:
    """Operands that go together as a vector."""
    return "{" + ", ".join("$" * count) + "}"


def _numbered(opcode: str, operands: str) -> str:
    first, *rest = operands.split("$")
    return f"{opcode} {first}{''.join(f'${i}{piece}' for i, piece in enumerate(rest))};"


def _register(type: Type) -> str:
    if type.is_float:
        return {32: "f", 64: "d"}[type.bits]
    return {1: "b", 16: "h", 32: "r", 64: "l"}[type.bits]
