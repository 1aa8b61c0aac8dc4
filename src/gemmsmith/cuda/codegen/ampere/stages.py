"""How an operand's tile lies in a stage of shared memory."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from gemmsmith.ir import Value

STAGE_DEPTH_BYTES = 64
CHUNK = 16
"""The bytes of the widest copy, and of a row of `ldmatrix`. Swizzling keeps them together."""

_ALL_BANKS = 128

Place = TypeVar("Place", Value, int)


class StageLayout(NamedTuple):
    """`size` rows of A, or columns of B, in lines that run along K or across it.

    Swizzling moves pieces of `chunk` bytes: what the lanes that are served together read of a line.
    """

    size: int
    itemsize: int
    is_along_k: bool
    depth_bytes: int = STAGE_DEPTH_BYTES
    chunk: int = CHUNK

    @property
    def depth(self) -> int:
        return self.depth_bytes // self.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.depth_bytes

    @property
    def shape(self) -> tuple[int, int]:
        """How many lines there are, and how long."""
        return (self.size, self.depth) if self.is_along_k else (self.depth, self.size)

    def offset(self, row: Place, k: Place) -> Place:
        """Chunks change places within their line, so that neighbouring lines' fill the banks."""
        line, position = (row, k) if self.is_along_k else (k, row)
        length = self.shape[1] * self.itemsize
        plain = line * length + position * self.itemsize
        turn = plain >> (max(length, _ALL_BANKS).bit_length() - 1)
        return plain ^ (turn & (min(length, _ALL_BANKS) // self.chunk - 1)) * self.chunk

    def moved(self, base: Value, offset: Value, rows: int, k: int) -> Value:
        """The address of the place so far on from the one at `offset`, in a stage at `base`.

        The distance must have no bit in common with that place. Most of it is then a constant in
        the instruction, so a thread needs few registers for many addresses.
        """
        high, low = divmod(self.offset(rows, k), _ALL_BANKS)
        return base + (offset ^ low) + high * _ALL_BANKS
