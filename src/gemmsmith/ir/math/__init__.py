"""Generators of the elementary functions, for float32 and float64 with any count of lanes.

Each is within 4 ULP over its whole range, with or without fused multiply-add, and treats NaN,
infinities and signed zeros as C does. The GELUs may instead be within 1e-6 (float32) or 1e-15
(float64), and `logaddexp` cancels where NumPy's does. No lane affects another.
"""

from gemmsmith.ir.math import approximate
from gemmsmith.ir.math.activations import gelu, gelu_tanh, sigmoid, silu, softplus
from gemmsmith.ir.math.error_function import erf
from gemmsmith.ir.math.exponential import exp, exp2, exp_nonpositive, expm1, precise_exp
from gemmsmith.ir.math.huge import mend_fmod
from gemmsmith.ir.math.hyperbolic import arccosh, arcsinh, arctanh, cosh, sinh, tanh
from gemmsmith.ir.math.inverse_trigonometric import arccos, arcsin, arctan, arctan2
from gemmsmith.ir.math.logarithm import log, log1p, log2, log10, logaddexp
from gemmsmith.ir.math.powers import cbrt, hypot, power
from gemmsmith.ir.math.trigonometric import cos, sin, tan

__all__ = [
    "approximate",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "cbrt",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "exp_nonpositive",
    "expm1",
    "gelu",
    "gelu_tanh",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "mend_fmod",
    "power",
    "precise_exp",
    "sigmoid",
    "silu",
    "sin",
    "sinh",
    "softplus",
    "tan",
    "tanh",
]
