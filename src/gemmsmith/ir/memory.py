"""Pointers. Offsets are in bytes, and on a CPU no load or store assumes any alignment."""

from __future__ import annotations

from typing import Any

from llvmlite import ir as llvm

from gemmsmith.ir.control import Variable, branch, when
from gemmsmith.ir.lanes import first_lanes, join, lane_numbers, part, shuffle
from gemmsmith.ir.module import builder, in_prologue, machine_has
from gemmsmith.ir.operations import call, lesser, select
from gemmsmith.ir.types import I8, I32, I64, PTR, Type
from gemmsmith.ir.values import Int, Number, Value, as_value, constant, constants

CACHE_LINE = 64


class Pointer:
    """An address at run time."""

    __slots__ = ("address",)

    def __init__(self, address: Value) -> None:
        self.address = address

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        moved = builder().gep(self.address.ll, [as_value(offset).ll], source_etype=I8.ll)
        return Pointer(Value(moved, PTR))

    def __sub__(self, other: Pointer) -> Value:
        return self._number - other._number

    @property
    def _number(self) -> Value:
        return Value(builder().ptrtoint(self.address.ll, I64.ll), I64)

    @property
    def is_null(self) -> Value:
        return self.address == Value(llvm.Constant(PTR.ll, None), PTR)

    def load(self, type: Type, count: Int | None = None) -> Value:
        """Read a value. With `count`, touch only that many lanes and give zeros in the rest."""
        if count is None or type.lanes == 1:
            return Value(
                builder().load(self.address.ll, align=self._align(type), typ=type.ll), type
            )
        return self._load_where(first_lanes(count, type.lanes), type)

    def _align(self, type: Type) -> int:
        return _least_alignment(type)

    def _load_where(self, mask: Value, type: Type) -> Value:
        name = f"llvm.masked.load.{type.suffix}.p0"
        return call(name, type, self.address, _promise(type), mask, constant(0, type))

    def _store_where(self, mask: Value, value: Value) -> None:
        name = f"llvm.masked.store.{value.type.suffix}.p0"
        call(name, None, value, self.address, constant(1, I32), mask)

    def store(self, number: Number, count: Int | None = None) -> None:
        """Write a value, or with `count` only that many of its lanes."""
        value = as_value(number)
        if count is None or value.type.lanes == 1:
            builder().store(value.ll, self.address.ll, align=self._align(value.type))
        elif isinstance(count, int) and count == 1:
            self.store(value[0])  # LLVM would write a narrowed lane at its former width
        elif machine_has("masked stores"):
            self._store_where(first_lanes(count, value.type.lanes), value)
        else:
            self._store_by_halves(value, as_value(count))

    def stream(self, value: Value) -> None:
        """`store`, past the caches if the address allows. That saves reading the line first."""
        self._stream(value, sorted({16, min(value.type.itemsize * value.type.lanes, CACHE_LINE)}))

    def _stream(self, value: Value, alignments: list[int]) -> None:
        """In pieces as wide as the last of the alignments that the address has."""
        if not alignments:
            self.store(value)
            return
        code, (*others, widest) = builder(), alignments
        with branch(self._number & (widest - 1) == 0) as (aligned, otherwise):
            with aligned:
                stored = code.store(value.ll, self.address.ll, align=widest)
                stored.set_metadata(
                    "nontemporal", code.module.add_metadata([llvm.Constant(I32.ll, 1)])
                )
            with otherwise:
                self._stream(value, others)

    def _store_by_halves(self, value: Value, count: Value) -> None:
        """One plain store for each bit of `count`. AVX2's masked store is microcoded on AMD."""
        with when(count == value.type.lanes):
            self.store(value)
        position = Variable(self.address)
        while value.type.lanes > 1:
            half = value.type.lanes // 2
            low, wanted = part(value, 0, half), (count & half) != 0
            with when(wanted):
                Pointer(position.value).store(low)
                position.value = (Pointer(position.value) + half * low.type.itemsize).address
            value = select(wanted, part(value, half, half), low)

    def gather(self, type: Type, stride: Int, count: Int | None = None) -> Value:
        """`load`, for lanes that lie `stride` bytes apart."""
        if type.lanes == 1:
            return self.load(type)
        if isinstance(stride, int) and stride == type.itemsize:
            return self.load(type, count)
        if count is None and isinstance(stride, int) and stride == -type.itemsize:
            return _reversed((self + (type.lanes - 1) * stride).load(type))
        if count is None and isinstance(stride, int) and stride == 2 * type.itemsize:
            # The second load starts a lane early, so that it ends on the last element wanted.
            lanes, later = type.lanes, self + (type.lanes - 1) * type.itemsize
            picks = [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
            return shuffle(self.load(type), later.load(type), picks)
        if count is None:  # most CPUs take longer over their own gather instruction
            return join([(self + lane * stride).load(type.scalar) for lane in range(type.lanes)])
        return self.gather_where(first_lanes(count, type.lanes), type, stride)

    def gather_where(self, mask: Value, type: Type, stride: Int) -> Value:
        """Touches only the lanes of the mask, and gives zeros in the rest."""
        lanes = type.lanes
        if isinstance(stride, int) and stride == type.itemsize:
            return self._load_where(mask, type)
        if isinstance(stride, int) and stride == -type.itemsize:
            return _reversed((self + (lanes - 1) * stride)._load_where(_reversed(mask), type))
        if isinstance(stride, int) and stride == 2 * type.itemsize:
            spaced = [i // 2 + lanes * (i % 2) for i in range(2 * lanes)]
            both = self._load_where(
                shuffle(mask, constant(0, mask.type), spaced), type.vector(2 * lanes)
            )
            return shuffle(both, both, range(0, 2 * lanes, 2))
        addresses = self._lanes(lanes, stride)
        name = f"llvm.masked.gather.{type.suffix}.{addresses.type.suffix}"
        return call(name, type, addresses, _promise(type), mask, constant(0, type))

    def scatter(self, value: Value, stride: Int, count: Int | None = None) -> None:
        """`store`, for lanes that lie `stride` bytes apart."""
        lanes = value.type.lanes
        is_backwards = isinstance(stride, int) and stride == -value.type.itemsize
        is_spaced = isinstance(stride, int) and stride == 2 * value.type.itemsize
        if lanes == 1:
            self.store(value)
        elif is_backwards and count is None:
            (self + (lanes - 1) * stride).store(_reversed(value))
        elif is_backwards and count is not None and machine_has("masked stores"):
            mask = _reversed(first_lanes(count, lanes))
            (self + (lanes - 1) * stride)._store_where(mask, _reversed(value))
        elif is_spaced and machine_has("masked stores"):
            numbers = constants([lanes if i % 2 else i // 2 for i in range(2 * lanes)], I32)
            mask = numbers < as_value(lanes if count is None else lesser(count, lanes)).to(I32)
            self._store_where(mask, shuffle(value, value, [i // 2 for i in range(2 * lanes)]))
        elif count is None:
            for lane in range(value.type.lanes):
                (self + lane * stride).store(value[lane])
        else:
            addresses, mask = self._lanes(lanes, stride), first_lanes(count, lanes)
            name = f"llvm.masked.scatter.{value.type.suffix}.{addresses.type.suffix}"
            call(name, None, value, addresses, _promise(value.type), mask)

    def _lanes(self, lanes: int, stride: Int) -> Value:
        numbers, type = self._number + lane_numbers(lanes, I64) * stride, PTR.vector(lanes)
        return Value(builder().inttoptr(numbers.ll, type.ll), type)

    def load_pointer(self) -> Pointer:
        return Pointer(self.load(PTR))

    def prefetch(self, *, level: int = 1) -> None:
        """Ask for this line in the cache of that level. Any address is safe."""
        read, locality, data = (constant(flag, I32) for flag in (0, 4 - level, 1))
        call("llvm.prefetch.p0", None, self.address, read, locality, data)


class AlignedPointer(Pointer):
    """An address that is a multiple of the size of the vector that is there, or of 16."""

    def _align(self, type: Type) -> int:
        return min(type.itemsize * type.lanes, 16)


def _least_alignment(type: Type) -> int:
    return type.itemsize if machine_has("aligned elements") else 1


def _promise(type: Type) -> Value:
    return constant(_least_alignment(type), I32)


def _reversed(x: Value) -> Value:
    return shuffle(x, x, reversed(range(x.type.lanes)))


def stack(size: Int) -> Pointer:
    """Bytes on the stack, which last until the function returns."""
    if isinstance(size, Value):
        return _aligned(builder().alloca(I8.ll, size.ll))
    with in_prologue():
        return _aligned(builder().alloca(I8.ll, size))


def _aligned(slot: Any) -> Pointer:
    slot.align = CACHE_LINE
    slot.type = PTR.ll  # llvmlite would remember the element type, and refuse to store others
    return Pointer(Value(slot, PTR))


def null() -> Pointer:
    return Pointer(Value(llvm.Constant(PTR.ll, None), PTR))
