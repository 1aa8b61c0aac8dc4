"""Structures of 64-bit fields that generated code shares with Python and between threads."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from gemmsmith.ir.memory import Pointer, stack
from gemmsmith.ir.module import builder
from gemmsmith.ir.types import BOOL, I64
from gemmsmith.ir.values import Int, Value, as_value

WORD = 8


class Cell:
    """One field of one structure. The atomic operations are sequentially consistent."""

    def __init__(self, at: Pointer) -> None:
        self.at = at

    def get(self) -> Value:
        return self.at.load(I64)

    def pointer(self) -> Pointer:
        return self.at.load_pointer()

    def set(self, value: Int | Pointer) -> None:
        self.at.store(value.address if isinstance(value, Pointer) else value)

    def atomic_get(self) -> Value:
        return Value(builder().load_atomic(self.at.address.ll, "seq_cst", WORD, typ=I64.ll), I64)

    def exchange(self, new: Int) -> Value:
        """Store atomically, and give what was there."""
        return self._update("xchg", new)

    def increase(self, amount: Int) -> Value:
        """Add atomically, and give what was there."""
        return self._update("add", amount)

    def replace(self, expected: Int, new: Int) -> Value:
        """Store atomically if the field holds `expected`, and tell whether it did."""
        old, wanted = as_value(expected).ll, as_value(new).ll
        outcome = builder().cmpxchg(self.at.address.ll, old, wanted, "seq_cst")
        return Value(builder().extract_value(outcome, 1), BOOL)

    def _update(self, operation: str, operand: Int) -> Value:
        old = builder().atomic_rmw(operation, self.at.address.ll, as_value(operand).ll, "seq_cst")
        return Value(old, I64)


class Field:
    """Declares the next word of a `Struct`."""

    def __set_name__(self, owner: type[Struct], name: str) -> None:
        self.offset = WORD * len(owner.names)
        owner.names = (*owner.names, name)

    def __get__(self, struct: Struct, owner: Any) -> Cell:
        return Cell(struct.at + self.offset)


class Struct:
    """A view of the structure at an address. Subclasses list their fields."""

    names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, at: Pointer) -> None:
        self.at = at

    @classmethod
    def size(cls) -> int:
        return WORD * len(cls.names)

    @classmethod
    def laid_out(cls, **fields: int) -> list[int]:
        """The structure as Python lays it out. Fields that are left out are zero."""
        return [fields.get(name, 0) for name in cls.names]

    @classmethod
    def on_stack(cls, **fields: Int | Pointer) -> Self:
        """A new structure in generated code. Fields that are left out are zero."""
        struct = cls(stack(cls.size()))
        for name in cls.names:
            getattr(struct, name).set(fields.get(name, 0))
        return struct
