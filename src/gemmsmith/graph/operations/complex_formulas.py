"""Functions of `a + bi` and `c + di` in real arithmetic, with NumPy's answers at the extremes."""

from __future__ import annotations

from typing import Any

import numpy as np


def divide(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
    """Smith's method: scaling by the divisor's larger part keeps the squares from overflowing."""
    wide = abs(c) >= abs(d)
    larger, smaller = np.where(wide, c, d), np.where(wide, d, c)
    ratio = smaller / larger
    size = larger + smaller * ratio
    real = np.where(wide, a + b * ratio, a * ratio + b) / size
    imag = np.where(wide, b - a * ratio, b * ratio - a) / size
    by_zero = (c == 0) & (d == 0)
    return np.where(by_zero, a / abs(c), real), np.where(by_zero, b / abs(c), imag)


def reciprocal(c: Any, d: Any) -> tuple[Any, Any]:
    """NumPy's is NaN in both parts at zero, unlike its `1 / z`."""
    return divide(np.where((c == 0) & (d == 0), c, 1), np.zeros_like(c), c, d)


def exp(a: Any, b: Any) -> tuple[Any, Any]:
    """The modulus is applied in two halves, since it may overflow where the result does not."""
    half, vanishes = np.exp(a / 2), a == -np.inf
    real, imag = half * np.cos(b) * half, np.where(b == 0, b, half * np.sin(b) * half)
    real = np.where(vanishes, 0, np.where((a == np.inf) & ~np.isfinite(b), np.inf, real))
    return real, np.where(vanishes, 0, imag)


def _scale(a: Any, b: Any) -> Any:
    """An even power of two that keeps the modulus from overflowing or being subnormal."""
    size = np.fmax(abs(a), abs(b))
    return np.where(size > 2.0**60, 0.25, np.where(size < 2.0**-60, 2.0**64, np.ones_like(size)))


def log(a: Any, b: Any) -> tuple[Any, Any]:
    """Near the unit circle, rounding the modulus would lose the logarithm's leading digits."""
    scale, larger, smaller = _scale(a, b), np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    near = np.log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2
    far = np.log(np.hypot(a * scale, b * scale)) - np.log(scale)
    return np.where((larger > 0.6) & (larger < 2), near, far), np.arctan2(b, a)


def sqrt(a: Any, b: Any) -> tuple[Any, Any]:
    scale = _scale(a, b)
    root = np.sqrt((abs(a) * scale + np.hypot(a * scale, b * scale)) / 2) / np.sqrt(scale)
    larger = np.where(np.isinf(b), np.inf, root)
    smaller = np.where(np.isinf(b), np.inf, np.where(larger == 0, 0, abs(b) / (2 * larger)))
    return np.where(a < 0, smaller, larger), np.copysign(np.where(a < 0, larger, smaller), b)
