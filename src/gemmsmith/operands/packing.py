"""What the arrays inside a `Packed` share, on the host and on a GPU."""

from __future__ import annotations

from typing import ClassVar


class PackedArray:
    stands_for: ClassVar[type]  # `Packed`, which is what a traced function sees
    is_packed = True
