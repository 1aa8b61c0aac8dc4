"""The true value of each transcendental function, and the distance from it.

It is the declared reference, run in a wider type, unless that has too few digits for float64.
"""

import mpmath
import numpy as np
import pytest
import scipy.special

from gemmsmith import ir
from gemmsmith.graph.operations import OPERATIONS


def _in_mpmath(function, x):
    """`function` of long doubles that hold float64 values, for what NumPy and SciPy lack."""
    with mpmath.workprec(80):
        # Both users have long been flat by 40, and mpmath is slow far out.
        values = [function(float(value)) for value in np.clip(x, -40, 40)]
        return np.array([np.longdouble(mpmath.nstr(value, 22)) for value in values])


def erf(x):
    if x.dtype == np.float64:
        return scipy.special.erf(x)
    return np.copysign(_in_mpmath(mpmath.erf, x), x)


def _gated(x, gate):
    return np.where(x == -np.inf, -0.0, x * gate)


def gelu(x):
    return _gated(x, scipy.special.ndtr(x) if x.dtype == np.float64 else _in_mpmath(mpmath.ncdf, x))


def gelu_tanh(x):
    pi, cubic = 4 * np.arctan(x.dtype.type(1)), x.dtype.type("0.044715")
    return _gated(x, 1 / (1 + np.exp(-2 * np.sqrt(2 / pi) * (x + cubic * x**3))))


_DECLARED = {name: x for name, x in OPERATIONS.items() if x.cost == "transcendental"}
LOWERINGS = {name: x.lower for name, x in _DECLARED.items()}
LOWERINGS["exp_nonpositive"] = ir.math.exp_nonpositive
REFERENCES = {name: x.reference for name, x in _DECLARED.items()}
REFERENCES.update(erf=erf, exp_nonpositive=np.exp, gelu=gelu, gelu_tanh=gelu_tanh)
BINARY = [name for name, x in _DECLARED.items() if x.arity == 2]


def true_value(name, *inputs):
    wider = np.float64 if inputs[0].dtype == np.float32 else np.longdouble
    if np.finfo(wider).nmant <= np.finfo(inputs[0].dtype).nmant:
        pytest.skip("long double is no wider than float64 here")
    with np.errstate(all="ignore"):
        true = REFERENCES[name](*[x.astype(wider) for x in inputs])
    assert true.dtype == wider, f"{name} needs a more precise entry in REFERENCES"
    return true


def ulp(true, dtype):
    """The gap between the floats of `dtype` on either side of `true`."""
    info = np.finfo(dtype)
    _, exponent = np.frexp(np.clip(np.abs(true), info.smallest_normal, info.max))
    return np.ldexp(np.ones_like(true), exponent - 1 - info.nmant)


def ulp_error(found, true, unit):
    """The error in multiples of `unit`: infinite for a wrong sign, or a NaN on one side only."""
    with np.errstate(all="ignore"):
        # An infinity stands for the power of two just past the largest float.
        overflow = np.ldexp(true.dtype.type(1), np.finfo(found.dtype).maxexp)
        near, far = (np.clip(x.astype(true.dtype), -overflow, overflow) for x in (found, true))
        error = np.abs(near - far) / unit
    is_wrong = np.isnan(error) | (np.signbit(found) != np.signbit(true))
    is_wrong |= np.isinf(true) & np.isfinite(found)
    return np.where(np.isnan(found) & np.isnan(true), 0, np.where(is_wrong, np.inf, error))
