"""Fit the polynomials of `gemmsmith.ir.math`, and write them to its `coefficients.py`.

Run it with no arguments. Each fit minimises the largest weighted error. The weights turn an error
in the polynomial into the error that it causes in the finished function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mpmath import mp  # type: ignore[import-untyped]

Real: TypeAlias = Any  # an mpmath number
Samples: TypeAlias = Any  # an array of them

OUTPUT = Path(__file__).parents[1] / "src/gemmsmith/ir/math/coefficients.py"
PRECISION = {32: 24, 64: 53}
SAMPLES = 400  # an even count, so that none falls on the middle of an interval
mp.dps = 60


class Fit(NamedTuple):
    """A polynomial to find. It starts with the `fixed` coefficients."""

    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[float, float]
    degree: int
    fixed: tuple[Real, ...] = ()


def rounded(number: Real, bits: int) -> float:
    with mp.workprec(bits):
        return float(+number)


def pieces(number: Real, *widths: int) -> list[float]:
    """Floats with these counts of significant bits, whose sum is close to `number`."""
    found = []
    for width in widths:
        found.append(rounded(number, width))
        number -= found[-1]
    return found


def orthonormal(columns: list[Samples]) -> list[Samples]:
    """Gram-Schmidt: the first n results span the same space as the first n columns."""
    basis: list[Samples] = []
    for column in columns:
        for earlier in basis:
            column = column - earlier * (earlier @ column)
        basis.append(column / mp.sqrt(column @ column))
    return basis


def minimax(basis: list[Samples], target: Samples) -> list[Real]:
    """The multiples of an orthonormal basis whose sum strays least from `target`.

    Least squares takes out all but a small residual, so that float64 is enough for Lawson's
    iteration, which keeps moving weight to the samples with the largest errors.
    """
    start = [column @ target for column in basis]
    residual = (target - np.array(start) @ np.array(basis)).astype(float)
    matrix, emphasis = np.array(basis, float).T, np.ones(len(target))
    for _ in range(200):
        root = np.sqrt(emphasis)
        step = np.linalg.lstsq(matrix * root[:, None], residual * root)[0]
        emphasis *= np.abs(matrix @ step - residual)
        emphasis = emphasis / emphasis.max() + 1e-9
    return [first + float(second) for first, second in zip(start, step, strict=True)]


def solve(fit: Fit, precision: int) -> tuple[list[float], float]:
    """The coefficients from the constant up, and the largest weighted error.

    They are rounded one at a time, so that the later ones make up for the earlier ones' rounding.
    """
    low, high = fit.interval
    angles = [mp.pi * (i + 0.5) / SAMPLES for i in range(SAMPLES)]
    points = np.array([low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles])
    weights = np.array([abs(fit.weight(x)) for x in points])
    columns = [weights * points**power for power in range(fit.degree + 1)]
    basis = orthonormal(columns[::-1])
    residual = weights * np.array([fit.function(x) for x in points])
    found = [rounded(mp.mpf(number), precision) for number in fit.fixed]
    for power, column in enumerate(columns):
        if power == len(found):
            # Only the last vector of the basis has any of this power in it.
            found.append(rounded(minimax(basis, residual)[-1] / (basis[-1] @ column), precision))
        residual = residual - column * found[power]
        basis.pop()
    return found, float(max(abs(residual)))


def relative(
    function: Callable[[Real], Real], interval: tuple[float, float], degree: int, *fixed: float
) -> Fit:
    return Fit(function, lambda x: 1 / function(x), interval, degree, fixed)


def odd(function: Callable[[Real], Real], limit: float, degree: int, *fixed: float) -> Fit:
    """P with function(x) = x P(x^2) for |x| up to `limit`."""
    return relative(lambda z: function(mp.sqrt(z)) / mp.sqrt(z), (0, limit**2), degree, *fixed)


def gelu_tail(tail: Callable[[Real], Real], limit: float, degree: int, root: int) -> Fit:
    """P with tail(a) = P(a)^root. GELU's error is absolute, but relative near 0."""
    return Fit(
        lambda a: mp.root(tail(a), root),
        lambda a: root * max(a, 1) * tail(a) / mp.root(tail(a), root),
        (0, limit),
        degree,
        (mp.root(0.5, root),),
    )


def normal_tail(a: Real) -> Real:
    return mp.ncdf(-a)


def tanh_tail(a: Real) -> Real:
    return 1 / (1 + mp.exp(2 * mp.sqrt(2 / mp.pi) * (a + mp.mpf("0.044715") * a**3)))


def log_tail(z: Real) -> Real:
    s = mp.sqrt(z)
    return (2 * mp.atanh(s) / s - 2 - 2 * z / 3) / z**2


# The reduced arguments' limits, with room for a quotient that was rounded the wrong way.
EXP = 0.3467
LOG = 0.1716
TRIG = 0.7855

POLYNOMIALS: dict[str, tuple[str, dict[int, Fit]]] = {
    "EXP": (
        "exp(r) = P(r) for |r| <= log(2) / 2",
        {32: relative(mp.exp, (-EXP, EXP), 5, 1), 64: relative(mp.exp, (-EXP, EXP), 11, 1)},
    ),
    "EXPM1": (
        "The same with a smaller error, which is relative to exp(r) - 1",
        {
            bits: Fit(mp.exp, lambda r: 1 / mp.expm1(r), (-EXP, EXP), degree, (1, 1))
            for bits, degree in ((32, 6), (64, 11))
        },
    ),
    "LOG": (
        "log((1 + s) / (1 - s)) = s P(s^2) for |s| <= 3 - sqrt(8)",
        {
            bits: odd(lambda s: 2 * mp.atanh(s), LOG, degree, 2)
            for bits, degree in ((32, 3), (64, 7))
        },
    ),
    "LOG_TAIL": (
        "The same logarithm = 2 s + 2/3 s^3 + s^5 P(s^2)",
        {64: Fit(log_tail, lambda z: z**2 / 2, (0, LOG**2), 7)},
    ),
    "TANH": (
        "tanh(r) = r P(r^2) for |r| <= log(2) / 4",
        {32: odd(mp.tanh, EXP / 2, 2, 1), 64: odd(mp.tanh, EXP / 2, 6, 1)},
    ),
    "SINH": (
        "sinh(x) = x P(x^2) for |x| <= 1",
        {32: odd(mp.sinh, 1, 3, 1), 64: odd(mp.sinh, 1, 7, 1)},
    ),
    "SIN": (
        "sin(r) = r P(r^2) for |r| <= pi / 4",
        {32: odd(mp.sin, TRIG, 3, 1), 64: odd(mp.sin, TRIG, 6, 1)},
    ),
    "COS": (
        "cos(r) = P(r^2) for |r| <= pi / 4",
        {
            bits: relative(lambda z: mp.cos(mp.sqrt(z)), (0, TRIG**2), degree, 1, -0.5)
            for bits, degree in ((32, 4), (64, 7))
        },
    ),
    "ARCSIN": (
        "arcsin(x) = x P(x^2) for |x| <= 1/2",
        {32: odd(mp.asin, 0.5, 5, 1), 64: odd(mp.asin, 0.5, 12, 1)},
    ),
    "ARCTAN": (
        "arctan(x) = x P(x^2) for |x| <= 1",
        {32: odd(mp.atan, 1, 8, 1), 64: odd(mp.atan, 1, 20, 1)},
    ),
    "ERF": (
        "erf(x) = x + x P(x^2) for |x| <= 1",
        {
            bits: Fit(
                lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
                lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
                (0, 1),
                degree,
            )
            for bits, degree in ((32, 6), (64, 11))
        },
    ),
    "LOG_ERFC": (
        "1 - erf(1 + t) = exp(P(t)) for t from 0 to 3 (float32) or 5 (float64)",
        {
            bits: Fit(lambda t: mp.log(mp.erfc(1 + t)), lambda t: mp.erfc(1 + t), (0, end), degree)
            for bits, end, degree in ((32, 3, 5), (64, 5, 15))
        },
    ),
    "GELU": (
        "gelu(-a) = -a P(a)^8 for a from 0 to 5.5 (float32) or 8.5 (float64)",
        {32: gelu_tail(normal_tail, 5.5, 7, 8), 64: gelu_tail(normal_tail, 8.5, 23, 8)},
    ),
    "GELU_TANH": (
        "gelu_tanh(-a) = -a P(a)^8 for a from 0 to 5.5",
        {32: gelu_tail(tanh_tail, 5.5, 8, 8)},
    ),
}

CONSTANTS: dict[str, tuple[str, dict[int, list[float]]]] = {
    "LN_2": (
        "log(2). Any exponent times the first piece is exact",
        {32: pieces(mp.log(2), 16, 24), 64: pieces(mp.log(2), 42, 53)},
    ),
    "LOG10_2": (
        "log10(2), likewise",
        {32: pieces(mp.log10(2), 16, 24), 64: pieces(mp.log10(2), 42, 53)},
    ),
    "HALF_PI": (
        "pi / 2, always in float64. A 20-bit number times any piece but the last is exact",
        {32: pieces(mp.pi / 2, 33, 53), 64: pieces(mp.pi / 2, 33, 33, 33, 53)},
    ),
}


def entry(bits: int, numbers: list[float], comment: str = "") -> Iterator[str]:
    yield f"    {bits}: ({comment}"
    yield from (f"        {float(number)!r},".replace("e+", "e") for number in numbers)
    yield "    ),"


def source() -> Iterator[str]:
    yield '"""Written by tools/fit_coefficients.py: change that script, not this file.'
    yield ""
    yield "Each table is keyed by the width of the float. Polynomials start at the constant term."
    yield '"""'
    for name, (meaning, splits) in CONSTANTS.items():
        yield f"\n# {meaning}.\n{name} = {{"
        for bits, numbers in splits.items():
            yield from entry(bits, numbers)
        yield "}"
    for name, (meaning, fits) in POLYNOMIALS.items():
        yield f"\n# {meaning}.\n{name} = {{"
        for bits, fit in fits.items():
            numbers, error = solve(fit, PRECISION[bits])
            yield from entry(bits, numbers, f"  # error {error:.1e}")
        yield "}"


if __name__ == "__main__":
    OUTPUT.write_text("\n".join(source()) + "\n")
