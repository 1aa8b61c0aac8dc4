"""What a "checked" node asks of its argument's values before the next kernel may run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class InBounds:
    """Indices into an axis. If it `wraps`, negative ones count from its end."""

    length: int
    wraps: bool = True

    def run(self, indices: Any) -> None:
        for index in (indices.max(), indices.min()):
            if not (-self.length if self.wraps else 0) <= int(index) < self.length:
                raise IndexError(
                    f"index {index} is out of bounds for an axis of length {self.length}"
                )


@dataclass(frozen=True)
class Places(InBounds):
    """Indices whose readers stay inside their arrays, even where no check is made."""


@dataclass(frozen=True)
class NonZero:
    """The divisors of an integer division in PyTorch."""

    def run(self, divisors: Any) -> None:
        if not divisors.all():
            raise RuntimeError("ZeroDivisionError: an integer tensor is divided by zero")


Check: TypeAlias = InBounds | NonZero
