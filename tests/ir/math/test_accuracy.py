"""Every function against its true value, with and without fused multiply-add."""

from functools import cache

import numpy as np
import pytest

from tests.ir.math import samples
from tests.ir.math.references import BINARY, LOWERINGS, true_value, ulp, ulp_error
from tests.ir.running import BASELINE, HOST, elementwise

BOUND = 4
GELU_BOUND = {np.float32: 1e-6, np.float64: 1e-15}

every_function = pytest.mark.parametrize("name", LOWERINGS)
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
both_machines = pytest.mark.parametrize("machine", [HOST, BASELINE], ids=["host", "baseline"])


@cache
def compiled(name, dtype, machine=HOST, lanes=8):
    return elementwise(LOWERINGS[name], dtype, 1 + (name in BINARY), lanes, machine)


def inputs_for(name, dtype, count, seed=0):
    if name in BINARY:
        return samples.binary(dtype, count, seed)
    x = samples.unary(dtype, count, seed)
    return [x[~(x > 0)] if name == "exp_nonpositive" else x]


def errors(name, inputs, found, true):
    """The error of each result, on the scale where `BOUND` is what the function promises."""
    dtype = found.dtype.type
    unit = ulp(true, dtype)
    if name.startswith("gelu"):
        unit = np.maximum(unit, GELU_BOUND[dtype] / BOUND)
    elif name == "logaddexp":
        # A negative maximum cancels against the logarithm, in NumPy's formula too.
        with np.errstate(invalid="ignore"):
            larger = np.maximum(*inputs).astype(true.dtype)
            added = np.where((larger < 0) & np.isfinite(larger), true - larger, 0)
        unit = np.maximum(unit, ulp(added, dtype))
    elif name == "exp_nonpositive":
        true = np.where((found == 0) & (true < np.finfo(dtype).smallest_normal), 0, true)
    return ulp_error(found, true, unit)


def assert_accurate(name, *inputs):
    true = true_value(name, *inputs)
    for machine in (HOST, BASELINE):
        found = compiled(name, inputs[0].dtype.type, machine)(*inputs)
        error = errors(name, inputs, found, true)
        worst = error.argmax()
        assert error[worst] <= BOUND, ([x[worst] for x in inputs], found[worst], true[worst])


@every_function
@both_dtypes
def test_the_whole_range(name, dtype):
    needs_mpmath = dtype is np.float64 and name in ("erf", "gelu")
    assert_accurate(name, *inputs_for(name, dtype, 2_000 if needs_mpmath else 40_000))


@every_function
@both_dtypes
@both_machines
def test_zeros_and_infinities_are_exact(name, dtype, machine):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    x = x[~(x > 0)] if name == "exp_nonpositive" else x
    inputs = [grid.ravel() for grid in np.meshgrid(x, x)] if name in BINARY else [x]
    true, found = true_value(name, *inputs), compiled(name, dtype, machine)(*inputs)
    is_exact = (true == np.rint(true)) | np.isnan(true)
    np.testing.assert_array_equal(found[is_exact], true[is_exact])


@every_function
@both_dtypes
def test_a_lane_depends_on_nothing_else(name, dtype):
    inputs = inputs_for(name, dtype, 500)
    order = np.random.default_rng(0).permutation(inputs[0].size)
    alone = compiled(name, dtype, lanes=1)(*inputs)[order]
    for lanes in (8, 16):
        together = compiled(name, dtype, lanes=lanes)(*[x[order] for x in inputs])
        np.testing.assert_array_equal(together, alone)
        assert (np.signbit(together) == np.signbit(alone))[~np.isnan(alone)].all()


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@both_dtypes
def test_angles_closest_to_a_quarter_turn(name, dtype):
    """Of all the multiples that are reduced in line, those where the most bits cancel."""
    x = (np.arange(1, 700_000) * 2 * np.arctan(np.longdouble(1))).astype(dtype)
    closeness = np.abs(np.sin(2 * x.astype(np.float64)))
    hardest = np.concatenate([np.argsort(closeness)[:5000], np.argsort(closeness / x)[:5000]])
    assert_accurate(name, x[hardest])


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
@both_dtypes
@both_machines
def test_gelu_keeps_its_relative_accuracy_near_zero(name, dtype, machine):
    x = np.geomspace(np.finfo(dtype).smallest_normal * 4, 1e-6, 500)
    x = np.concatenate([x, -x, np.geomspace(1e-6, 1, 500), -np.geomspace(1e-6, 0.5, 500)])
    x = x.astype(dtype)
    found, true = compiled(name, dtype, machine)(x), true_value(name, x)
    assert np.abs(found / true - 1).max() <= 16 * np.finfo(dtype).eps


@both_dtypes
@both_machines
def test_activations_saturate(dtype, machine):
    x = np.array([12, -50, 1e20, np.inf, -1e20, -np.inf], dtype)
    for name in ("gelu", "gelu_tanh"):
        np.testing.assert_array_equal(compiled(name, dtype, machine)(x), np.maximum(x, 0))
    found = compiled("sigmoid", dtype, machine)([-20, -1000])
    np.testing.assert_allclose(found, [2.0612e-9, 0], rtol=1e-4)


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid", "sin", "cos"])
@both_dtypes
@both_machines
def test_bounded_functions_stay_within_one(name, dtype, machine):
    assert np.abs(compiled(name, dtype, machine)(np.linspace(-45, 45, 200_001))).max() <= 1


@both_dtypes
@both_machines
def test_whole_results_are_exact(dtype, machine):
    def check(name, expected, *inputs):
        np.testing.assert_array_equal(compiled(name, dtype, machine)(*inputs), expected, name)

    info, n = np.finfo(dtype), np.arange(-200, 201)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", np.ldexp(1.0, exponents), exponents)
    check("log2", exponents, np.ldexp(1.0, exponents))
    check("log10", np.arange(11), 10 ** np.arange(11))
    check("cbrt", n, n**3)
    check("hypot", 5 * np.abs(n), 3 * n, 4 * n)
    for exponent in range(4):
        check("power", n**exponent, n, exponent)
    check("power", np.abs(n), n**2, 0.5)
