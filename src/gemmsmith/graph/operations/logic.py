"""Comparisons, tests for special values, and operations on booleans and bits."""

from __future__ import annotations

import math
import operator

import numpy as np

from gemmsmith import ir
from gemmsmith.graph.operations.declaration import Lowering, Operation
from gemmsmith.ir import Value, select

EQUAL = Operation(
    np.equal,
    operator.eq,
    torch="eq Tensor.__eq__",
    dtypes="comparison",
    on_complex=lambda a, b, c, d: (a == c) & (b == d),
)
NOT_EQUAL = Operation(
    np.not_equal,
    operator.ne,
    torch="ne not_equal",
    dtypes="comparison",
    on_complex=lambda a, b, c, d: (a != c) | (b != d),
)
LESS = Operation(np.less, operator.lt, torch="lt less", dtypes="comparison")
LESS_EQUAL = Operation(np.less_equal, operator.le, torch="le less_equal", dtypes="comparison")
GREATER = Operation(np.greater, operator.gt, torch="gt greater", dtypes="comparison")
GREATER_EQUAL = Operation(
    np.greater_equal, operator.ge, torch="ge greater_equal", dtypes="comparison"
)

ISNAN = Operation(
    np.isnan,
    lambda x: x != x,
    torch="isnan",
    dtypes="predicate",
    lower_integers=lambda x: ir.constant(False, ir.BOOL),
    on_complex=lambda a, b: np.isnan(a) | np.isnan(b),
)
ISINF = Operation(
    np.isinf,
    lambda x: ir.absolute(x) == math.inf,
    torch="isinf",
    dtypes="predicate",
    lower_integers=lambda x: ir.constant(False, ir.BOOL),
    on_complex=lambda a, b: np.isinf(a) | np.isinf(b),
)
ISFINITE = Operation(
    np.isfinite,
    lambda x: ir.absolute(x) < math.inf,
    torch="isfinite",
    dtypes="predicate",
    lower_integers=lambda x: ir.constant(True, ir.BOOL),
    on_complex=lambda a, b: np.isfinite(a) & np.isfinite(b),
)
SIGNBIT = Operation(
    np.signbit, lambda x: x.view(x.type.signed) < 0, torch="signbit", dtypes="predicate"
)

LOGICAL_AND = Operation(np.logical_and, operator.and_, torch="logical_and", dtypes="logical")
LOGICAL_OR = Operation(np.logical_or, operator.or_, torch="logical_or", dtypes="logical")
LOGICAL_XOR = Operation(np.logical_xor, operator.xor, torch="logical_xor", dtypes="logical")
LOGICAL_NOT = Operation(np.logical_not, operator.invert, torch="logical_not", dtypes="logical")

BITWISE_AND = Operation(np.bitwise_and, operator.and_, torch="bitwise_and Tensor.__and__")
BITWISE_OR = Operation(np.bitwise_or, operator.or_, torch="bitwise_or Tensor.__or__")
BITWISE_XOR = Operation(np.bitwise_xor, operator.xor, torch="bitwise_xor Tensor.__xor__")
INVERT = Operation(np.invert, operator.invert, torch="bitwise_not")


def _shift(shift: Lowering) -> Lowering:
    """NumPy shifts every bit out when the distance is too large or negative."""

    def shifted(x: Value, y: Value) -> Value:
        emptied = shift(shift(x, x.type.bits - 1), 1)
        return select(y.view(y.type.unsigned) < x.type.bits, shift(x, y), emptied)

    return shifted


LEFT_SHIFT = Operation(
    np.left_shift, _shift(operator.lshift), torch="bitwise_left_shift Tensor.__lshift__"
)
RIGHT_SHIFT = Operation(
    np.right_shift, _shift(operator.rshift), torch="bitwise_right_shift Tensor.__rshift__"
)
