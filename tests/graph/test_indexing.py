"""What arrays of indices mean, in NumPy and in PyTorch. The kernels are in `tests/indices`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.graph.checks import assert_like_numpy
from tests.support import whole_numbers

X = whole_numbers(5, 6, 7)
INDEX = np.array([[4, 0, -1], [2, 2, -5]])
KEYS = {
    "rows": lambda i: i,
    "columns": lambda i: (..., i[0]),
    "among slices": lambda i: (slice(1, None, 2), None, i, slice(2, 5)),
    "two": lambda i: (slice(None), i, i[0]),
    "two apart": lambda i: (i[1], slice(None), i[:, :1]),
    "apart from an integer": lambda i: (1, slice(None), i),
    "beside an integer": lambda i: (slice(None), i, -2),
    "one value": lambda i: i[0, 0],
    "a traced integer, and an array": lambda i: (i[1, 0], slice(None), i),
    "an array, and a traced integer": lambda i: (None, i, slice(None), i[1, 0]),
    "a list": lambda i: (slice(None), [1, 5, 1]),
    "none": lambda i: i[0, :0],
}


@pytest.mark.parametrize("name", KEYS)
def test_numpys_keys(name):
    def function(x, i):
        key, added, assigned = KEYS[name](i), x.copy(), -x
        np.add.at(added, key, x[key] * 2)
        assigned[key] = x[key] + np.arange(x[key].size).reshape(x[key].shape)
        return x[key], added, assigned

    assert_like_numpy(function, X, INDEX, runs=False)


def _compare(function, *args):
    with gs.Handle(provider="reference"):
        found, wanted = gs.fuse(function)(*args), function(*args)
        torch.testing.assert_close(found, wanted)
        if wanted.requires_grad:
            torch.testing.assert_close(
                *(torch.autograd.grad(y.square().sum(), args[0]) for y in (found, wanted))
            )


@pytest.mark.parametrize("name", KEYS)
def test_pytorchs_keys(name):
    x = torch.tensor(X, requires_grad=True)
    _compare(lambda x, i: x[KEYS[name](i)] * 1, x, torch.tensor(INDEX))


TENSORS = {
    "embedding": lambda x, i: F.embedding(i, x[0], padding_idx=2),
    "index_add": lambda x, i: x.index_add(1, i[1], x[:, :3] * 2, alpha=3),
    "nothing added": lambda x, i: x.index_add(0, i[0, :0], x[:0]),
    "nothing assigned": lambda x, i: x.index_copy(1, i[0, :0], x[:, :0]),
    "in place": lambda x, i: torch.zeros_like(x).index_add_(0, i[1], x[:3]),
    "index_put": lambda x, i: x.index_put((i, i[0]), x[0, 0], accumulate=True),
    "scatter_add": lambda x, i: x[0].scatter_add(1, i, x[1, :2, :3]),
    "expanded": lambda x, i: x[0].scatter_add(0, i[1, :, None].expand(3, 7), x[1, :3]),
    "routing weights": lambda x, i: x[0].scatter(1, (top := x[1].topk(1))[1] * 0 + 2, top[0]),
    "one_hot": lambda x, i: F.one_hot(i, 5),
    "sort": lambda x, i: torch.stack(i.flatten().sort(stable=True, descending=True)),
    "histc": lambda x, i: torch.histc(x.detach(), 4, -2, 2),
    "a list as a tuple": lambda x, i: x[[i[0], slice(2), [0, 3, 1]]] + x[[[0, 1], [2, 3]]].sum(),
    "labels": lambda x, i: x[0, :3][torch.arange(3), i[0]],
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("name", TENSORS)
def test_pytorchs_functions(name):
    _compare(TENSORS[name], torch.tensor(X, requires_grad=True), torch.tensor(INDEX % 5))


def test_numpys_functions():
    def function(x, i):
        keys = i.ravel() % 5
        return (
            *(np.take(x, i * 9, 1, mode=mode) for mode in ("wrap", "clip")),
            *(x.take(i), np.sort(i, axis=None), np.argsort(i[1], kind="stable")),
            *(np.bincount(keys, weights, minlength=8) for weights in (None, x[0, :, 0])),
        )

    assert_like_numpy(function, X, INDEX, runs=False)


def test_subtract_at_widens_its_terms_first():
    def function(x, i):
        totals = np.zeros_like(x)
        np.subtract.at(totals, i, (x[i] > 0).astype(np.uint8))
        np.subtract.at(totals, i, np.int8(-128))
        return totals

    assert_like_numpy(function, X, INDEX, runs=False)


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_a_traced_integer_gives_a_view(kind):
    def updated(x, i):
        z = x * 1
        z[i[0, 0]] += 1
        return z

    def updated_through_a_view(x, i):
        z = x * 1
        z[i[0, 0]][2] = 9
        return z

    args = kind(X), kind(INDEX)
    with gs.Handle(provider="reference"):
        np.testing.assert_array_equal(gs.fuse(updated)(*args), updated(*args))
        with pytest.raises(gs.FusionError, match="through another view"):
            gs.fuse(updated_through_a_view)(*args)


def test_add_at_into_a_real_array():
    def segment_means(x, i):
        totals = np.zeros((4, *x.shape[1:]), x.dtype)
        np.add.at(totals, i, x)
        return np.maximum(totals, 0) / np.bincount(i, minlength=4)[:, None, None]

    assert_like_numpy(segment_means, X, np.array([3, 0, 1, 3, 2]), runs=False)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, i: x[x[0, 0]], IndexError, "must be integers"),
        (lambda x, i: x[[5]], IndexError, "index 5 is out of bounds"),
        (lambda x, i: x[:0][i], IndexError, "empty axis"),
        (lambda x, i: x[i, i.T], IndexError, "cannot be broadcast"),
        (lambda x, i: x[i, 0, 0, 0], IndexError, "too many indices"),
        (lambda x, i: np.add.at(x + 0, i, x), ValueError, "broadcast"),
        (lambda x, i: np.add.at(x, i, 1), gs.FusionError, "did not make"),
        (lambda x, i: np.add.at(i + 0, 0, x[0, 0, 0]), gs.FusionError, "astype"),
        (lambda x, i: np.bincount(i[0]), gs.FusionError, "minlength"),
        (lambda x, i: np.argsort(np.tile(i, 200)), gs.FusionError, "a vector of integers"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        gs.fuse(function).plan(X, INDEX)
