"""The instructions that each thread computes from its own registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from gemmsmith.cuda.simulator.parser import Statement, unknown
from gemmsmith.cuda.simulator.registers import Array, Registers, dtype_of

_U32 = np.dtype(np.uint32)
_BOOL = np.dtype(np.bool_)
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_UNKNOWN_FLAGS = {"rz", "rm", "rp", "sat", "ftz", "approx", "full", "cc", "relu", "satfinite"}


def prepare(statement: Statement) -> Callable[[Registers], None]:
    name, *flags = statement.opcode
    types = [dtype for dtype in map(dtype_of, flags) if dtype is not None]
    known = {"approx", "ftz"} if name in _SPECIAL else {"full"} if name == "div" else set()
    if name not in _OPERATIONS or _UNKNOWN_FLAGS.intersection(flags) - known:
        raise unknown(statement)
    (result, *operands), (operation, special) = statement.operands, _OPERATIONS[name]
    kinds = [special.get(i, types[-1]) for i in range(len(operands))]
    if name == "mad" and "wide" in flags:
        kinds[2] = _doubled(types[-1])
    compute = partial(operation, flags)

    def run(registers: Registers) -> None:
        registers.write(result, compute(*map(registers.read, operands, kinds)))

    def run_on_pairs(registers: Registers) -> None:
        whole = np.dtype(f"u{2 * types[0].itemsize}")
        if name == "cvt":
            halves = [compute(registers.read(x, types[-1])) for x in reversed(operands)]
            registers.write(result, np.stack(halves, axis=1).view(whole)[:, 0])
            return
        both = compute(*(registers.read(x, whole).view(types[0]) for x in operands))
        if name == "setp":
            registers.write(str(result).split("|"), both.view(np.uint16))
        else:
            registers.write(result, both.view(whole))

    return run_on_pairs if any(flag.endswith("x2") for flag in flags) else run


def _doubled(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _multiply(flags: Sequence[str], x: Array, y: Array) -> Any:
    if "wide" in flags:
        return x.astype(_doubled(x.dtype)) * y
    if "hi" in flags:
        return ((x.astype(object) * y.astype(object)) >> 8 * x.itemsize).astype(x.dtype)
    return x * y


def _fused(flags: Sequence[str], x: Array, y: Array, z: Array) -> Any:
    """For float64, the product and the sum are each split into a rounded part and its error."""
    if x.itemsize < 8:
        return (x.astype(np.float64) * y + z).astype(x.dtype)
    (a, b), (c, d) = ((high, v - high) for v in (x, y) for high in [_leading_half(v)])
    product = x * y
    total = product + z
    moved = total - product
    errors = (a * c - product + a * d + b * c + b * d) + ((product - (total - moved)) + (z - moved))
    return np.where(np.isfinite(errors) & (errors != 0), total + errors, total)


def _leading_half(x: Array) -> Any:
    scaled = x * (2.0**27 + 1)
    return scaled - (scaled - x)


def _remainder(flags: Sequence[str], x: Array, y: Array) -> Any:
    return np.fmod(x, np.where((y == 0) | (y + 1 == 0) & (y < 0), 1, y))


def _divide(flags: Sequence[str], x: Array, y: Array) -> Any:
    return (x - _remainder(flags, x, y)) // y if x.dtype.kind in "iu" else x / y


def _compare(flags: Sequence[str], x: Array, y: Array, *other: Array) -> Any:
    test = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(flags[0], flags[0])
    has_nan = (x != x) | (y != y)
    if test in ("nan", "num"):
        truth = has_nan == (test == "nan")
    else:
        truth = np.where(has_nan, test.endswith("u"), getattr(operator, test[:2])(x, y))
    return getattr(np, f"logical_{flags[1]}")(truth, *other) if other else truth


def _convert(flags: Sequence[str], x: Array) -> Any:
    """A float saturates on its way to an integer, and NaN gives 0."""
    target = next(dtype for dtype in map(dtype_of, flags) if dtype is not None)
    if flags[0] not in _ROUNDINGS:
        return x.astype(target)
    whole = _ROUNDINGS[flags[0]](x)
    if target.kind not in "iu":
        return whole.astype(target)
    limits = np.iinfo(target)
    inside = np.clip(np.nan_to_num(whole.astype(np.float64)), limits.min, None).astype(target)
    return np.where(whole >= float(limits.max), target.type(limits.max), inside)


def _shift(flags: Sequence[str], x: Array, distance: Array, by: Callable[..., Any]) -> Any:
    return by(x, np.minimum(distance, 8 * x.itemsize).astype(x.dtype))


def _funnel(flags: Sequence[str], low: Array, high: Array, distance: Array) -> Any:
    both = high.astype(np.uint64) << 32 | low
    distance = np.minimum(distance, 32) if "clamp" in flags else distance & 31
    return (both << distance >> 32 if "l" in flags else both >> distance).astype(_U32)


def _extract(flags: Sequence[str], x: Array, start: Array, length: Array) -> Any:
    bits = 8 * x.itemsize
    stop = np.minimum((start & 255) + (length & 255), bits)
    on_top = x << (bits - stop).astype(x.dtype)
    return on_top >> np.minimum(bits - stop + (start & 255), bits).astype(x.dtype)


def _insert(flags: Sequence[str], field: Array, x: Array, start: Array, length: Array) -> Any:
    place = start.astype(x.dtype)
    mask = ((np.ones_like(x) << length.astype(x.dtype)) - 1) << place
    return x & ~mask | field << place & mask


def _permute(flags: Sequence[str], low: Array, high: Array, choices: Array) -> Any:
    """Each four bits choose a byte, or with their highest set, its sign."""
    source = np.stack([low, high], axis=1).view(np.uint8)
    picks = choices[:, None] >> np.arange(0, 16, 4, dtype=_U32)
    chosen = np.take_along_axis(source, picks & 7, axis=1)
    return np.where(picks & 8, (chosen >> 7) * 255, chosen).view(_U32)[:, 0]


def _by_table(flags: Sequence[str], x: Array, y: Array, z: Array, table: Array) -> Any:
    terms = (
        (x if i & 4 else ~x) & (y if i & 2 else ~y) & (z if i & 1 else ~z) & -(table >> i & 1)
        for i in range(8)
    )
    return reduce(operator.or_, terms)


def _extreme(flags: Sequence[str], x: Array, y: Array, name: str) -> Any:
    return getattr(np, f"{name}imum" if "NaN" in flags else f"f{name}")(x, y)


def _special(flags: Sequence[str], x: Array, function: Callable[..., Any]) -> Any:
    """As accurate as NumPy's function, even for the `approx` instructions."""

    def flushed(values: Array) -> Any:
        is_lost = "ftz" in flags and abs(values) < np.finfo(values.dtype).smallest_normal
        return np.where(is_lost, values * 0, values)

    return flushed(function(flushed(x)))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda flags, *operands: function(*operands)


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.absolute,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_SPECIAL: dict[str, Callable[..., Any]] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
}
_OPERATIONS: dict[str, tuple[Callable[..., Any], dict[int, np.dtype[Any]]]] = {
    **{name: (_plain(function), {}) for name, function in _UFUNCS.items()},
    **{name: (partial(_special, function=function), {}) for name, function in _SPECIAL.items()},
    "mov": (_plain(np.asarray), {}),
    "copysign": (_plain(lambda sign, magnitude: np.copysign(magnitude, sign)), {}),
    "selp": (_plain(lambda x, y, condition: np.where(condition, x, y)), {2: _BOOL}),
    "mul": (_multiply, {}),
    "mad": (lambda flags, x, y, z: _multiply(flags, x, y) + z, {}),
    "fma": (_fused, {}),
    "div": (_divide, {}),
    "rem": (_remainder, {}),
    "min": (partial(_extreme, name="min"), {}),
    "max": (partial(_extreme, name="max"), {}),
    "setp": (_compare, {2: _BOOL}),
    "cvt": (_convert, {}),
    "shl": (partial(_shift, by=np.left_shift), {1: _U32}),
    "shr": (partial(_shift, by=np.right_shift), {1: _U32}),
    "shf": (_funnel, {}),
    "bfe": (_extract, {1: _U32, 2: _U32}),
    "bfi": (_insert, {2: _U32, 3: _U32}),
    "prmt": (_permute, {}),
    "lop3": (_by_table, {}),
}
"""Each takes its flags and its operands. Those have the instruction's type, unless listed."""
