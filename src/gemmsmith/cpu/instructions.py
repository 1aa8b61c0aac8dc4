"""The instructions that multiply several steps of K at once, each with a portable emulation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import BF16, F32, I8, I16, I32, Type, Value
from gemmsmith.kernel.formats import FORMATS, WORD_BITS, Format


@dataclass(frozen=True)
class DotProduct:
    """Adds to each 32-bit accumulator the products of the steps in one word of `x` and one of `y`.

    With two `rows`, `x` and `y` hold two words for each of two rows and two columns, and the
    accumulators are a 2 x 2 matrix. It is exact only if one operand has at most `span` values.
    """

    name: str
    x: Format
    y: Format
    rows: int = 1
    span: int = 1 << 16
    is_fused: bool = True  # otherwise it takes a second instruction to accumulate

    @property
    def depth(self) -> int:
        return self.rows * WORD_BITS // self.x.bits

    @property
    def accumulator(self) -> Type:
        return I32 if self.x.whole else F32

    def __call__(self, x: Value, y: Value, acc: Value) -> Value:
        """The instruction itself if the machine has it, and otherwise its emulation."""
        return (_EMITTERS[self.name] if ir.machine_has(self.name) else self.emulate)(x, y, acc)

    def emulate(self, x: Value, y: Value, acc: Value) -> Value:
        lanes = range(acc.type.lanes)
        rows = lanes if self.rows == 1 else [lane // 2 for lane in lanes]
        columns = lanes if self.rows == 1 else [lane % 2 for lane in lanes]
        a, b = (_Steps(*pair, self.depth) for pair in ((x, self.x), (y, self.y)))
        for step in reversed(range(self.depth)):
            products = a.pick(step, rows, self.accumulator), b.pick(step, columns, self.accumulator)
            acc = ir.multiply_add(*products, acc)
        return acc


class _Steps(NamedTuple):
    words: Value
    format: Format
    depth: int

    def pick(self, step: int, owners: range | list[int], element: Type) -> Value:
        codes = self.words.view(self.format.stored)
        picked = ir.shuffle(codes, codes, [owner * self.depth + step for owner in owners])
        return self.format.decode_as(picked, element)


def _bits(value: Value) -> int:
    return value.type.bits * value.type.lanes


def _accumulating(name: str, element: Type, x: Value, y: Value, acc: Value) -> Value:
    operands = x.view(element), y.view(element)
    return ir.call(name.format(bits=_bits(acc)), acc.type, acc, *operands)


def _pmaddwd(x: Value, y: Value, acc: Value) -> Value:
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[_bits(acc)]
    return acc + ir.call(f"llvm.x86.{name}", acc.type, x.view(I16), y.view(I16))


def _pmaddubsw(x: Value, y: Value, acc: Value) -> Value:
    name = {256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[_bits(acc)]
    pairs = ir.call(f"llvm.x86.{name}", I16.vector(2 * acc.type.lanes), x.view(I8), y.view(I8))
    return _pmaddwd(pairs, ir.constant(1, pairs.type), acc)


_EMITTERS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "pmaddwd": _pmaddwd,
    "pmaddubsw": _pmaddubsw,
    # LLVM 22 spells these two with narrower lanes, and still takes the earlier spelling.
    "vpdpbusd": partial(_accumulating, "llvm.x86.avx512.vpdpbusd.{bits}", I32),
    "vpdpwssd": partial(_accumulating, "llvm.x86.avx512.vpdpwssd.{bits}", I32),
    "vdpbf16ps": partial(_accumulating, "llvm.x86.avx512bf16.dpbf16ps.{bits}", BF16),
    "bfdot": partial(_accumulating, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", BF16),
    "bfmmla": partial(_accumulating, "llvm.aarch64.neon.bfmmla", BF16),
    **{
        name: partial(_accumulating, f"llvm.aarch64.neon.{name}.v4i32.v16i8", I8)
        for name in ("sdot", "udot", "smmla", "ummla")
    },
}

_S8, _U8, _S16, _BF16 = (FORMATS[name] for name in ("int8", "uint8", "int16", "bfloat16"))

PMADDWD = DotProduct("pmaddwd", _S16, _S16, is_fused=False)
PMADDUBSW = DotProduct("pmaddubsw", _U8, _S8, span=16, is_fused=False)  # it saturates at 16 bits
VPDPBUSD = DotProduct("vpdpbusd", _U8, _S8)
VPDPWSSD = DotProduct("vpdpwssd", _S16, _S16)
VDPBF16PS = DotProduct("vdpbf16ps", _BF16, _BF16)
SDOT = DotProduct("sdot", _S8, _S8)
UDOT = DotProduct("udot", _U8, _U8)
SMMLA = DotProduct("smmla", _S8, _S8, rows=2)
UMMLA = DotProduct("ummla", _U8, _U8, rows=2)
BFDOT = DotProduct("bfdot", _BF16, _BF16)
BFMMLA = DotProduct("bfmmla", _BF16, _BF16, rows=2)
