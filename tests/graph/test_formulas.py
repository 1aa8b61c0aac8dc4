"""NumPy's functions that are formulas of its others, sorts of rows, and masks that are constant."""

import numpy as np
import pytest
import torch

import gemmsmith as gs
from tests.graph.checks import assert_like_numpy
from tests.support import slow, whole_numbers

X, Y = whole_numbers(4, 4), whole_numbers(2, 3, 4, seed=1)
MASK = [[True, False, True, True], [False] * 4, [False, True, False, False]]

FORMULAS = {
    "kron": lambda x, y: (
        np.kron(x, y),
        np.kron(y[0], x[0]),
        np.kron(x[0, 0], y),
        np.kron([1, 2], x),
    ),
    "powers": lambda x, y: [np.linalg.matrix_power(x, n) for n in range(6)],
    "diff": lambda x, y: (
        np.diff(y, 2),
        np.diff(x, axis=0, prepend=7, append=y[0]),
        np.diff(x > 0),
    ),
    "splits": lambda x, y: (*np.array_split(y, 3, -1), *np.hsplit(x, 2), *np.vsplit(x, [1])),
    "grids": lambda x, y: (*np.meshgrid(x[0], y[0], y[:, 0, 0]), *np.broadcast_arrays(x[0], y, 2)),
    "sparse grids": lambda x, y: np.meshgrid(x[0], y[0], sparse=True, indexing="ij"),
    "outer": lambda x, y: (np.subtract.outer(x, y[0, 0]), np.less.outer(x[0], y)),
    "vectors": lambda x, y: (np.vecdot(x[:3], y), np.linalg.vecdot(x * 1j, x, axis=0)),
    "matrices": lambda x, y: (np.matvec(x, y), np.vecmat(y, x)) if hasattr(np, "matvec") else x,
    "diagonals": lambda x, y: (np.linalg.trace(y, offset=1), np.linalg.diagonal(y)),
    "norms": lambda x, y: np.linalg.vector_norm(y, axis=(2, 0), ord=1, keepdims=True),
    "no norms": lambda x, y: np.linalg.vector_norm(y[:0], axis=1),
    "sorts": lambda x, y: (np.sort(y, 1), np.sort(y > 0), np.argsort(y, None, kind="stable")),
    "masks": lambda x, y: (x[np.tri(4, dtype=bool, like=x)], y[:, MASK], y[[1, 0], ..., MASK[2]]),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula(name):
    assert_like_numpy(FORMULAS[name], X, Y, runs=False)


@pytest.mark.parametrize("options", [{"provider": "reference"}, *slow({}, {"device": "cuda-sim"})])
@pytest.mark.parametrize("length", [7, 512])
def test_rows_are_sorted_stably(options, length):
    x = torch.tensor(whole_numbers(2, length))
    x[0, 1:6] = torch.tensor([torch.nan, -0.0, torch.inf, 0.0, torch.nan])

    def function(x):
        return [y for way in (False, True) for y in x.sort(dim=1, descending=way, stable=True)]

    with gs.Handle(**options):
        torch.testing.assert_close(gs.fuse(function)(x), function(x), equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", *slow("cuda-sim")])
@pytest.mark.parametrize("at", [[-2], *slow([2, 0])])
def test_writing_at_one_index_takes_one_kernel(device, at):
    def function(y, at):
        z = y.copy()
        z[:, at] = y[:, : len(at)] * 2
        return z

    y = whole_numbers(2, 3, 8)
    with gs.Handle(device=device) as handle:
        assert_like_numpy(function, y, np.array(at))
    kernels = [
        x for x in str(handle.last_operation).splitlines() if "element-wise" in x or "sort" in x
    ]
    assert (len(kernels) == 1) == (len(at) == 1)


@pytest.mark.parametrize("dot", [np.vecdot, lambda a, b: np.einsum("ijk,ijk->ji", a, b)])
def test_a_difference_times_itself_is_a_distance(dot):
    def function(x, y):
        return dot(difference := x[:, None] - y, difference)

    assert_like_numpy(function, X, Y[0], runs=False)
    assert "squared distances" in str(gs.fuse(function).plan(X, Y[0]))


def test_a_constant_mask_is_read_and_written_with_gradients():
    def function(x):
        z, above = x @ x, torch.ones(4, 4, dtype=torch.bool).triu(1)
        z[above] = z[above] * torch.arange(6)
        return z.masked_select(~above[0]).square().sum() + z.sum()

    x = torch.tensor(X, requires_grad=True)
    found, wanted = (torch.autograd.grad(f(x), x) for f in (gs.fuse(function), function))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[[True, False]], IndexError, "a mask of length 2 does not fit an axis of 4"),
        (lambda x: np.linalg.matrix_power(x, -1), gs.FusionError, "negative power"),
        (lambda x: np.linalg.matrix_power(x[1:], 2), ValueError, "square"),
        (lambda x: np.vecdot(x, x[:, :1]), ValueError, "does not match"),
        (lambda x: np.sort(np.tile(x, 129)), gs.FusionError, "over 512 values"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        gs.fuse(function).plan(X)
