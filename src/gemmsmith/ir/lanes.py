"""Operations that move values between the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from gemmsmith.ir.module import builder
from gemmsmith.ir.operations import lowest_bit
from gemmsmith.ir.types import I32, I64, Type
from gemmsmith.ir.values import Int, Value, as_value, constant, constants, lane_order


def lane_numbers(lanes: int, element: Type = I32) -> Value:
    return constants(range(lanes), element)


def first_lanes(count: Int, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return lane_numbers(lanes) < as_value(count).to(I32)


def shuffle(x: Value, y: Value, lanes: Iterable[int]) -> Value:
    """Pick from the lanes of `x` followed by those of `y`."""
    picked = tuple(lanes)
    if len(picked) == 1:
        return x[picked[0]] if picked[0] < x.type.lanes else y[picked[0] - x.type.lanes]
    shuffled = builder().shuffle_vector(x.ll, y.ll, lane_order(picked))
    return Value(shuffled, x.type.vector(len(picked)))


def part(x: Value, start: int, lanes: int) -> Value:
    return x if lanes == x.type.lanes else shuffle(x, x, range(start, start + lanes))


def join(parts: Sequence[Value]) -> Value:
    """Scalars, or a power of two of equal vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].type.lanes == 1:
        joined = constant(0, parts[0].type.vector(len(parts)))
        for lane, scalar in enumerate(parts):
            inserted = builder().insert_element(joined.ll, scalar.ll, constant(lane, I32).ll)
            joined = Value(inserted, joined.type)
        return joined
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.type.lanes))


def fold(x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine the halves of a vector until this many lanes are left."""
    while x.type.lanes > lanes:
        half = x.type.lanes // 2
        x = combine(part(x, 0, half), part(x, half, half))
    return x


def lane_bits(mask: Value) -> Value:
    """An I64 with a bit for each lane of a mask."""
    return mask.view(Type("u", mask.type.lanes)).to(I64)


def any_lane(mask: Value) -> Value:
    return mask if mask.type.lanes == 1 else mask.view(Type("u", mask.type.lanes)) != 0


def first_lane(mask: Value) -> Value:
    return lowest_bit(lane_bits(mask))


def transpose_squares(vectors: Sequence[Value]) -> list[Value]:
    """Transpose each square that n vectors form side by side, n lanes at a time.

    With squares of 128 bits, every step is one cheap shuffle on every instruction set.
    """
    side, lanes = len(vectors), vectors[0].type.lanes
    half = side // 2

    def interleave(x: Value, y: Value, start: int) -> Value:
        chosen = [square + start + i for square in range(0, lanes, side) for i in range(half)]
        return shuffle(x, y, [lane + other for lane in chosen for other in (0, lanes)])

    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [interleave(x, y, start) for x, y in pairs for start in (0, half)]
    return list(vectors)
