"""How an operand's tile lies in a stage of shared memory."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.ir import Value

STAGE_DEPTH_BYTES = 64
CHUNK = 16
"""The bytes of the widest copy, and of a row of `ldmatrix`. Swizzling keeps them together."""

_ALL_BANKS = 128


class StageLayout(NamedTuple):
    """`size` rows of A, or columns of B, in lines that run along K or across it."""

    size: int
    itemsize: int
    is_along_k: bool

    @property
    def depth(self) -> int:
        return STAGE_DEPTH_BYTES // self.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * STAGE_DEPTH_BYTES

    @property
    def shape(self) -> tuple[int, int]:
        """How many lines there are, and how long."""
        return (self.size, self.depth) if self.is_along_k else (self.depth, self.size)

    def offset(self, row: Value, k: Value) -> Value:
        """Chunks change places within their line, so that eight lines' lie in different banks."""
        line, position = (row, k) if self.is_along_k else (k, row)
        length = self.shape[1] * self.itemsize
        plain = line * length + position * self.itemsize
        turn = plain >> (max(length, _ALL_BANKS).bit_length() - 1)
        return plain ^ (turn & (min(length, _ALL_BANKS) // CHUNK - 1)) * CHUNK
