"""Evaluating the fitted polynomials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from gemmsmith.ir.operations import multiply_add
from gemmsmith.ir.values import Value, constant

Table: TypeAlias = Mapping[int, Sequence[float]]
"""For each width of float, a polynomial's coefficients from the constant term up."""


def polynomial(x: Value, table: Table, *, skip: int = 0) -> Value:
    """P(x), or with `skip` what is left without that many leading terms, divided by x^skip.

    Horner's rule has the fewest instructions, and neighbouring vectors hide its latency.
    """
    *lower, highest = table[x.type.bits][skip:]
    total = constant(highest, x.type)
    for coefficient in reversed(lower):
        total = multiply_add(total, x, coefficient)
    return total


def odd_polynomial(x: Value, table: Table) -> Value:
    """x P(x^2), where P(0) = 1. Adding x last keeps the earlier roundings small beside it."""
    square = x * x
    # Adding zero turns a product of -0 into +0, so that the result has the sign of a zero x.
    excess = multiply_add(square, polynomial(square, table, skip=1), 0.0)
    return multiply_add(x, excess, x)
