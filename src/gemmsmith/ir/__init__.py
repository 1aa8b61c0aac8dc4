"""A small typed layer over llvmlite, in which a generator reads like the code that it makes."""

from importlib import import_module
from typing import TYPE_CHECKING

from gemmsmith.ir.control import (
    Span,
    Variable,
    blocks,
    branch,
    first_where,
    leave,
    loop,
    rarely,
    repeat,
    when,
)
from gemmsmith.ir.functions import (
    Ambient,
    address_of,
    call_address,
    context,
    function,
    opaque,
    subroutine,
)
from gemmsmith.ir.lanes import (
    any_lane,
    first_lane,
    first_lanes,
    fold,
    join,
    lane_bits,
    lane_numbers,
    part,
    shuffle,
    transpose_squares,
)
from gemmsmith.ir.memory import CACHE_LINE, AlignedPointer, Pointer, null, stack
from gemmsmith.ir.module import Machine, Module, machine_has, machine_is
from gemmsmith.ir.operations import (
    absolute,
    call,
    ceil,
    copysign,
    fenced,
    floor,
    fused_multiply_add,
    greater,
    lesser,
    lowest_bit,
    multiply_add,
    rint,
    select,
    sqrt,
    trunc,
)
from gemmsmith.ir.records import map_leaves
from gemmsmith.ir.structs import WORD, Cell, Field, Struct
from gemmsmith.ir.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    PTR,
    U8,
    U16,
    U32,
    U64,
    Type,
)
from gemmsmith.ir.values import Int, Number, Value, as_value, constant, constants, unify

__all__ = [
    "BF16",
    "BOOL",
    "CACHE_LINE",
    "F16",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "PTR",
    "U8",
    "U16",
    "U32",
    "U64",
    "WORD",
    "AlignedPointer",
    "Ambient",
    "Cell",
    "Field",
    "Int",
    "Machine",
    "Module",
    "Number",
    "Pointer",
    "Span",
    "Struct",
    "Type",
    "Value",
    "Variable",
    "absolute",
    "address_of",
    "any_lane",
    "as_value",
    "blocks",
    "branch",
    "call",
    "call_address",
    "ceil",
    "constant",
    "constants",
    "context",
    "copysign",
    "fenced",
    "first_lane",
    "first_lanes",
    "first_where",
    "floor",
    "fold",
    "function",
    "fused_multiply_add",
    "greater",
    "join",
    "lane_bits",
    "lane_numbers",
    "leave",
    "lesser",
    "loop",
    "lowest_bit",
    "machine_has",
    "machine_is",
    "map_leaves",
    "multiply_add",
    "null",
    "opaque",
    "part",
    "rarely",
    "repeat",
    "rint",
    "select",
    "shuffle",
    "sqrt",
    "stack",
    "subroutine",
    "transpose_squares",
    "trunc",
    "unify",
    "when",
]

if TYPE_CHECKING:
    from gemmsmith.ir import math as math
else:

    def __getattr__(name):
        """`ir.math` is imported at its first use, which a warm kernel cache never makes."""
        if name != "math":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.math")
