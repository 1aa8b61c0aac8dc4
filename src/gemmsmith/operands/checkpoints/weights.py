"""What every reader gives: a weight's codes, a byte each, and their scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.kernel.formats import SCHEMES
from gemmsmith.operands import wrapping
from gemmsmith.operands.arrays import Array, kept
from gemmsmith.operands.schemes import E8M0, UINT8, Block, Blocks, Parts


class Weight(NamedTuple):
    """Its arrays all have the same rank. Scales in uint8 are exponents.

    With act-order, each row has the scales of the block that `groups` gives it.
    """

    format: str
    block: Block
    codes: Array
    scales: Array
    zeros: Array | None = None
    global_scale: float = 1.0
    groups: Array | None = None

    @property
    def mT(self) -> Weight:
        plain = self.ungrouped()
        return plain._each(lambda x: x.mT)._replace(block=plain.block[::-1])

    def ungrouped(self) -> Weight:
        """With its rows where they are, which under act-order takes scales for each."""
        if (groups := self.groups) is None:
            return self
        spread = self._each(lambda x: x[..., groups, :], self.codes)
        return spread._replace(block=(1, self.block[1]), groups=None)

    def in_order(self) -> tuple[Weight, Array | None]:
        """With the rows of each group together, and if that moved any, where each came from."""
        if self.groups is None or self.block[0] is None:
            return self.ungrouped(), None
        order = np.argsort(self.groups, kind="stable")
        if not np.array_equal(self.groups[order], np.arange(len(order)) // self.block[0]):
            return self.ungrouped(), None
        return self._replace(codes=self.codes[..., order, :], groups=None), order

    def stored(self) -> tuple[str, Blocks, int | None, Parts]:
        """What a `Quantized` is made of."""
        format, block, codes, scales, zeros, overall, _ = self.ungrouped()
        blocks, paired = Blocks(codes.shape, block), None
        if SCHEMES[format].element.bits == 4:
            codes, scales = wrapping.with_unsigned_scales(SCHEMES[format], blocks, codes, scales)
            codes, paired = wrapping.paired_in_memory(codes)
        parts = Parts(kept(codes), kept(scales), kept(zeros), wrapping.global_scale_of(overall))
        return format, blocks, paired, parts

    def _each(self, change: Callable[[Array], Array], codes: Array | None = None) -> Weight:
        return self._replace(
            codes=change(self.codes) if codes is None else codes,
            scales=change(self.scales),
            zeros=None if self.zeros is None else change(self.zeros),
        )

    def _by_lines(self, axis: int) -> Weight:
        """With scales of its own for each line along this axis, and no global scale."""
        self = self.ungrouped()
        if self.global_scale != 1:
            scales = E8M0.reference(self.scales) if self.scales.dtype == UINT8 else self.scales
            scales = scales.astype(np.float32) * np.float32(self.global_scale)
            self = self._replace(scales=scales, global_scale=1.0)
        if axis < -2:
            return self
        length, (down, across) = self.codes.shape[axis], self.block
        lines = np.arange(length) // (self.block[axis] or length)
        spread = self._each(lambda x: x.take(lines, axis), self.codes)
        return spread._replace(block=(1, across) if axis == -2 else (down, 1))


def rearranged(
    change: Callable[[list[Array]], Array], weights: Sequence[Weight], axis: int
) -> Weight:
    """Joins or cuts along one axis, counted from the last."""
    first, *_ = weights = [weight._by_lines(axis) for weight in weights]
    if len(forms := {f"{x.format} in blocks of {x.block}" for x in weights}) > 1:
        raise ValueError(f"one weight cannot be made of {' and '.join(sorted(forms))}")
    return first._replace(
        codes=change([x.codes for x in weights]),
        scales=change([x.scales for x in weights]),
        zeros=None if first.zeros is None else change([x.zeros for x in weights]),  # type: ignore[misc]
    )


def whole_numbers(
    bits: int, block: Block, codes: Array, scales: Array, zeros: Array | None
) -> Weight:
    """From unsigned codes. Zero points that are all in the middle of the range are not kept."""
    middle, width = 1 << (bits - 1), 4 if bits <= 4 else 8
    if zeros is None or (zeros == middle).all():
        return Weight(f"int{width}", block, (codes - middle).view(np.int8), scales)
    return Weight(f"uint{width}", block, codes, scales, zeros)


def with_groups(weight: Weight, groups: Array) -> Weight:
    """`groups` has the number of each row's block."""
    if groups.min() < 0 or groups.max() >= weight.scales.shape[-2]:
        raise ValueError(
            f"the groups' numbers run from {groups.min()} to {groups.max()}, "
            f"but there are scales for {weight.scales.shape[-2]}"
        )
    rows = len(groups)
    is_plain = np.array_equal(groups, np.arange(rows) // (weight.block[0] or rows))
    return weight if is_plain else weight._replace(groups=groups)


def fields(words: Array, bits: int, count: int) -> Array:
    """So many numbers out of each row of words, which are filled from their lowest bit on."""
    data = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(UINT8)
    if 8 % bits:
        stream = np.unpackbits(data, -1, count * bits, "little").reshape(*data.shape[:-1], -1, bits)
        return np.packbits(stream, -1, "little")[..., 0]
    each = 8 // bits
    values = np.empty((*data.shape[:-1], data.shape[-1] * each), UINT8)
    for place in range(each):
        values[..., place::each] = data >> place * bits & (1 << bits) - 1
    return values[..., :count]
