"""The atom: a warpgroup multiplies 64 rows of A by up to 256 columns of B, from shared memory.

`wgmma` is asynchronous. ptxas serialises it if anything touches the accumulator before `wait`.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.config import (
    ITEMSIZE,
    LINE_BYTES,
    SLAB_ROWS,
    STAGE_DEPTH,
    Pass,
    StagedOperand,
)
from gemmsmith.ir import F32, U32, U64, Value, Variable, gpu

_DEPTH = 16
_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_SWIZZLES = {128: 1, 64: 2, 32: 3}
"""A descriptor's code for lines of so many bytes."""


def name(product: Pass) -> str:
    columns, type = sum(b.size for b in product.bs), _TYPES[product.format.name]
    return f"wgmma.mma_async.sync.aligned.m{SLAB_ROWS}n{columns}k{_DEPTH}.f32.{type}.{type}"


class Accumulator:
    """A warpgroup's accumulators for one pass."""

    def __init__(self, product: Pass, slabs: int) -> None:
        self._product, count = product, sum(b.size for b in product.bs) // 2
        self._slabs = [[Variable(ir.constant(0, F32)) for _ in range(count)] for _ in range(slabs)]

    def multiply(self, a: Value, b: Value, adds: bool) -> None:
        """Start on one stage, given the addresses of this warpgroup's A and of B."""
        left, right = self._product.a, self._product.bs[0]
        a, b = _descriptor(left, a), _descriptor(right, b)
        transposes = f"{int(not left.is_along_k)}, {int(not right.is_along_k)}"
        operands = f"{gpu.registers(len(self._slabs[0]))}, $, $, %d, 1, 1, {transposes}"
        opcode = name(self._product)
        gpu.instruction("wgmma.fence.sync.aligned")
        for k in range(0, STAGE_DEPTH, _DEPTH):
            for number, slab in enumerate(self._slabs):
                own = a + ((number * SLAB_ROWS * LINE_BYTES + _offset(left, k)) >> 4)
                inputs = own, b + (_offset(right, k) >> 4)
                if adds or k:
                    gpu.update(opcode, operands % 1, slab, *inputs)
                    continue
                results = gpu.instruction(opcode, operands % 0, [F32] * len(slab), *inputs)
                for register, value in zip(slab, results, strict=True):
                    register.value = value
        gpu.instruction("wgmma.commit_group.sync.aligned")

    def wait(self, pending: int) -> None:
        """Wait until only so many of the latest stages are still being multiplied."""
        gpu.instruction("wgmma.wait_group.sync.aligned", str(pending))
        for slab in () if pending else self._slabs:
            gpu.update("", "", slab)  # so that LLVM reads them only from here on

    def fragment(self, slab: int, term: int, i: int, j: int) -> Value:
        """Fragment (i, j) of the product with this pass's B number `term`."""
        first = term * self._product.bs[0].size // 2 + 4 * j + 2 * i
        return ir.join([register.value for register in self._slabs[slab][first : first + 2]])


def _descriptor(operand: StagedOperand, address: Value) -> Value:
    """An operand's start, its strides between boxes and groups of 8 lines, and its swizzle.

    All are in units of 16 bytes.
    """
    line = operand.line_length * ITEMSIZE
    box = 16 if operand.is_along_k else operand.lines * line
    fields = (box >> 4) << 16 | (8 * line >> 4) << 32 | _SWIZZLES[line] << 62
    return ((address.view(U32) & 0x3FFFF) >> 4).to(U64) | fields


def _offset(operand: StagedOperand, k: int) -> int:
    return k * ITEMSIZE * (1 if operand.is_along_k else operand.line_length)
