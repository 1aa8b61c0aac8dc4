"""Compiles small generated functions and runs them on arrays."""

import ctypes

import numpy as np

from gemmsmith import ir
from gemmsmith.jit import compiler, loader

# The host's best instructions, and the architecture's baseline (on x86: no FMA, no rounding).
_FEATURES = ",".join(f"+{name}" for name in sorted(compiler.host_features()))
HOST = ir.Machine(compiler.host_triple(), "generic", _FEATURES)
BASELINE = ir.Machine(compiler.host_triple(), "generic")


def procedure(generate, arrays, machine=HOST):
    """`generate(*pointers)` as a Python function of that many arrays."""
    module = ir.Module(machine)
    with ir.function(module, "main", [ir.PTR] * arrays) as parameters:
        generate(*map(ir.Pointer, parameters))
    address = loader.load(compiler.object_code(module), ["main"])["main"]
    native = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arrays)(address)
    return lambda *operands: native(*[operand.ctypes.data for operand in operands])


def elementwise(generate, dtype, arity=1, lanes=8, machine=HOST):
    """`generate(*values)` as a Python function of 1-D arrays, giving an array of their dtype."""
    type = ir.Type.of(np.dtype(dtype)).vector(lanes)

    def body(size, out, *inputs):
        with ir.blocks(ir.Span(0, size.load(ir.I64)), lanes) as span:
            offset = span.start * type.itemsize
            values = [(pointer + offset).load(type, span.size) for pointer in inputs]
            (out + offset).store(generate(*values), span.size)

    native = procedure(body, arity + 2, machine)

    def run(*inputs):
        arrays = [np.ascontiguousarray(x, dtype) for x in np.broadcast_arrays(*inputs)]
        out = np.empty_like(arrays[0])
        native(np.array([out.size]), out, *arrays)
        return out

    return run
