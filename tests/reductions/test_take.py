"""`np.take_along_axis`."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.reductions.oracles import check
from tests.support import whole_numbers


def indices(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (5, 1), (1, 17), (40, 1300), (3, 20000)])
def test_cross_entropy(m, n):
    def loss(lib, z, labels):
        return lib.logsumexp(z, 1) - np.take_along_axis(z, labels[:, None], 1)[:, 0]

    check(loss, whole_numbers(m, 6), whole_numbers(6, n), indices(-n, n, m), atol=1e-5)


@pytest.mark.parametrize("n", [3, 600, 9000])
@pytest.mark.parametrize("rows", [1, 7])
def test_several_columns(n, rows):
    picks = indices(0, n, rows, 3, dtype=np.uint16)
    check(
        lambda lib, z, i: np.take_along_axis(z, i, 1),
        whole_numbers(7, 4),
        whole_numbers(4, n),
        picks,
    )


def test_down_columns():
    picks = indices(0, 30, 2, 20)
    check(
        lambda lib, z, i: np.take_along_axis(z, i, 0),
        whole_numbers(30, 4),
        whole_numbers(4, 20),
        picks,
    )


def test_indices_that_the_kernel_found():
    def labels_of_best(lib, z, labels):
        _, best = lib.topk(z, 3)
        return np.take_along_axis(labels[None], best, 1), np.take_along_axis(-z, best[:, :1], 1)

    check(labels_of_best, whole_numbers(9, 4), whole_numbers(4, 50), indices(0, 10, 50), kernels=1)


@pytest.mark.parametrize("provider", ["native", "reference"])
@pytest.mark.parametrize("n", [1, 5])
@pytest.mark.parametrize("bad", [5, -6, 2**40])
def test_an_index_out_of_range_writes_nothing(bad, n, provider):
    @gs.fuse
    def pick(x, w, labels):
        return x + 1, np.take_along_axis(x @ w, labels[:, None], 1)

    outs = np.full((3, 2), np.nan), np.full((3, 1), np.nan)
    with gs.Handle(provider=provider), pytest.raises(IndexError, match=f"index {bad} "):
        pick(np.ones((3, 2)), np.ones((2, n)), np.array([0, bad, 0]), out=outs)
    assert np.isnan(outs[0]).all()
    assert np.isnan(outs[1]).all()


def test_computed_indices_are_checked():
    @gs.fuse
    def after_best(x, w):
        z = x @ w
        return np.take_along_axis(z, z.argmax(1, keepdims=True) + 1, 1)

    assert after_best(np.eye(3)[:2], np.eye(3) + 1).tolist() == [[1], [1]]
    with pytest.raises(IndexError, match="index 3 "):
        after_best(np.eye(3), np.eye(3))


def test_float_indices_are_refused():
    with pytest.raises(IndexError, match="integers"):
        gs.fuse(lambda z, i: np.take_along_axis(z, i, 1))(np.ones((2, 2)), np.zeros((2, 1)))
