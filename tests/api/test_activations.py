import numpy as np
import pytest
from scipy import special

import gemmsmith as gs
from tests.support import assert_identical

DEFINITIONS = [
    (gs.relu, lambda x: np.maximum(x, 0)),
    (gs.leaky_relu, lambda x: np.where(x < 0, 0.01 * x, x)),
    (lambda x: gs.leaky_relu(x, 3), lambda x: np.where(x < 0, 3 * x, x)),
    (gs.gelu, lambda x: x * special.ndtr(x)),
    (
        lambda x: gs.gelu(x, "tanh"),
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    (gs.silu, lambda x: x * special.expit(x)),
    (gs.sigmoid, special.expit),
    (gs.hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    (gs.softplus, lambda x: np.log1p(np.exp(x))),
    (gs.erf, special.erf),
    (special.erf, special.erf),
    (special.expit, special.expit),
]


@gs.fuse
def every_activation(x):
    return [activation(x) for activation, _ in DEFINITIONS]


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_definitions(dtype, error):
    x = np.linspace(-9, 9, 145, dtype=dtype)
    for results in (every_activation(x), every_activation.reference(x)):
        for result, (_, definition) in zip(results, DEFINITIONS, strict=True):
            assert result.dtype == dtype
            np.testing.assert_allclose(result, definition(x.astype(float)), error, error)


def test_kernels_and_the_reference_agree_on_special_values():
    x = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 0])
    for result, expected in zip(every_activation(x), every_activation.reference(x), strict=True):
        np.testing.assert_allclose(result, expected, 1e-6)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize(
    ("activation", "values", "expected"),
    [
        (lambda x: gs.gelu(x, "tanh"), [12, -50, 1e20, np.inf], [12, 0, 1e20, np.inf]),
        (gs.sigmoid, [-20, -1000], [2.0611536e-9, 0]),
        (gs.relu, [np.nan, -1], [np.nan, 0]),
    ],
    ids=["gelu", "sigmoid", "relu"],
)
def test_extremes_after_a_product(rows, activation, values, expected):
    fused = gs.fuse(lambda x, w: activation(x @ w))
    result = fused(np.ones((rows, 1), np.float32), np.float32([values]))
    np.testing.assert_allclose(result, np.tile(expected, (rows, 1)), 1e-6)


def test_plain_values():
    assert_identical(gs.relu([[-1, 2]]), np.array([[0, 2]]))
    assert_identical(gs.relu(np.array([True, False])), np.array([True, False]))
    assert_identical(gs.sigmoid(np.zeros(3, np.int8)), np.full(3, 0.5, np.float32))
    assert_identical(gs.sigmoid(0.0), np.float64(0.5))
    assert_identical(gs.gelu(np.ones((0, 3))), np.ones((0, 3)))


def test_an_unknown_approximation():
    with pytest.raises(ValueError, match="'fast'"):
        gs.gelu(np.ones(3), approximate="fast")
