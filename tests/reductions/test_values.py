"""Each reduction along each axis, at the edges of tiles, pieces and stretches."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.reductions.oracles import PLAIN, check, check_plain, topk
from tests.support import assert_identical, normal, whole_numbers

NAN, INF = np.nan, np.inf


def everything(axis, keepdims=False):
    def epilogue(lib, z):
        names = ("sum", "mean", "var", "max", "min", "argmax", "argmin")
        return (
            *(getattr(z, name)(axis=axis, keepdims=keepdims) for name in names),
            (z > 20).any(axis=axis, keepdims=keepdims),
            np.all(z < 20, axis=axis, keepdims=keepdims),
            lib.logsumexp(z, axis, keepdims=keepdims),
        )

    return epilogue


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 3), (1, 17, 5), (13, 1, 5), (7, 33, 0), (50, 513, 9), (1031, 47, 600), (5, 9001, 4)],
)
def test_every_reduction(m, n, k, axis):
    check(everything(axis), whole_numbers(m, k), whole_numbers(k, n), rtol=1e-4)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_float64_and_keepdims(axis):
    x, w = normal(40, 9, dtype=np.float64), normal(9, 700, dtype=np.float64)
    check(everything(axis, keepdims=True), x, w, rtol=1e-12, atol=1e-11)


@pytest.mark.parametrize("axis", [0, 1, -1, (0, 1), (0, 2), (1, 2), None])
def test_batches(axis):
    def epilogue(lib, z):
        position = z.argmax(axis=axis if isinstance(axis, int) else None)
        return z.sum(axis), z.var(axis), z.min(axis), lib.logsumexp(z, axis), position

    check(epilogue, whole_numbers(3, 20, 5), whole_numbers(3, 5, 19))
    check(epilogue, whole_numbers(3, 20, 5), whole_numbers(5, 19))


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("columns", [17, 9000])
def test_nan_and_infinities(columns, axis):
    z = -1 - abs(normal(9, columns))  # all negative, so that padding would win
    z[1, -1] = z[2, 3] = z[2, 11] = NAN
    z[3] = -INF
    z[4, : columns - 1] = -INF
    z[5, 7] = z[6, 7] = z[6, -2] = INF
    z[7, 2], z[7, -3] = INF, -INF
    z[:, 5] = -INF
    check_plain(everything(axis), z, rtol=1e-4)
    check_plain(everything(axis), z[[0, 8, 4, 3]], rtol=1e-4)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_ties_go_to_the_first(axis):
    check_plain(lambda lib, z: (z.argmax(axis), z.argmin(axis)), np.ones((700, 9000), np.float32))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 0)])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_empty_axes(shape, axis):
    x, w = np.ones((shape[0], 3), np.float32), np.ones((3, shape[1]), np.float32)

    def defined(lib, z):
        return (
            *(getattr(z, name)(axis) for name in ("sum", "prod", "mean", "var", "any", "all")),
            lib.logsumexp(z, axis),
        )

    check(defined, x, w)
    for name in ("max", "min", "argmax", "argmin"):
        if axis is None or shape[axis] == 0:
            with pytest.raises(ValueError, match="empty axis"):
                gs.fuse(lambda x, w, name: getattr(x @ w, name)(axis))(x, w, name)
        else:
            check(lambda lib, z, name=name: getattr(z, name)(axis), x, w)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.uint64])
@pytest.mark.sweep(2)
def test_integers_and_bools(dtype):
    def epilogue(lib, z):
        y = abs(z).astype(dtype)
        along = (getattr(y, name)(axis) for name in ("sum", "max", "argmin") for axis in (0, 1))
        return (*along, y.mean(1), *lib.topk(y, 3), *lib.topk(y, 3, largest=False))

    check(epilogue, whole_numbers(30, 4), whole_numbers(4, 150))


def test_other_spellings():
    def epilogue(lib, z):
        return (
            np.std(z, 1, ddof=1),
            np.prod(1 + z / 64, axis=1),
            np.ptp(z, 1),
            np.count_nonzero(z, axis=1),
            np.linalg.norm(z, axis=1),
            np.linalg.norm(z, 1, axis=1, keepdims=True),
            np.add.reduce(z),
            np.maximum.reduce(z, axis=1),
            np.sum(z, 1, dtype=np.float64),
            z.T.sum(0),
            z.sum(()),
        )

    check(epilogue, whole_numbers(12, 4), whole_numbers(4, 37))


def test_vectors_and_transposed_operands():
    def epilogue(lib, z):
        return z.sum(), z.argmax(), *lib.topk(z, 4)

    check(epilogue, whole_numbers(40), whole_numbers(5000, 40).T)
    check(epilogue, whole_numbers(5000, 40), whole_numbers(40))
    check(epilogue, whole_numbers(70, 300).T, whole_numbers(70, 90))


def test_long_sums_keep_their_precision():
    x, w = np.ones((1 << 13, 1), np.float32), np.full((1, 1 << 12), 0.1, np.float32)
    total, columns = gs.fuse(lambda x, w: ((x @ w).sum(), (x @ w).sum(0)))(x, w)
    np.testing.assert_allclose(total, float(w[0, 0]) * 2**25, rtol=1e-6)
    np.testing.assert_allclose(columns, float(w[0, 0]) * 2**13, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_variance_beside_a_large_mean(axis):
    z = 10_000 + normal(600, 900)
    variance = gs.fuse(lambda z: z.var(axis))(z)
    np.testing.assert_allclose(variance, z.astype(np.float64).var(axis), rtol=1e-5)


def test_half_precision_is_summed_wide():
    ones = np.ones((2, 6000), np.float16)
    assert_identical(gs.fuse(lambda x: x.sum(1))(ones), np.full(2, 6000, np.float16))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 0), (17, 1), (17, 17), (700, 699), (20000, 70)])
@pytest.mark.parametrize("m", [1, 9])
@pytest.mark.sweep(3)
def test_topk(m, n, k, largest):
    z = whole_numbers(m, n)  # full of ties
    z[-1, ::3], z[-1, 1::5], z[-1, 2::7] = NAN, -INF, INF
    check_plain(lambda lib, z: lib.topk(z, k, largest=largest), z)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_topk_of_a_row_of_one_extreme_value(value):
    z = np.full((2, 9000), value, np.float32)
    check_plain(lambda lib, z: (*lib.topk(z, 5), *lib.topk(z, 5, largest=False)), z)


def test_topk_down_columns_and_of_sorted_rows():
    check(lambda lib, z: lib.topk(z, 3, 0), whole_numbers(300, 5), whole_numbers(5, 40), kernels=1)
    check(lambda lib, z: lib.topk(z, 3, 0), whole_numbers(30, 5), gs.pack(whole_numbers(5, 40)))
    check_plain(lambda lib, z: lib.topk(z, 10), np.arange(6000, dtype=np.float32).reshape(2, -1))


@pytest.mark.parametrize("k", [1, 5, 29, 30, 200])
def test_topk_of_a_flattened_product(k):
    x, w = whole_numbers(40, 3), whole_numbers(3, 30)
    check(
        lambda lib, z: (*lib.topk(z.ravel(), k), *lib.topk(z.reshape(1, -1), k, largest=False)),
        x,
        w,
    )


def test_plain_arrays():
    x = normal(4, 50, 6)
    for axis in (0, 1, 2):
        for actual, expected in zip(gs.topk(x, 2, axis), topk(x, 2, axis), strict=True):
            assert_identical(actual, expected)
        np.testing.assert_allclose(gs.logsumexp(x, axis), PLAIN.logsumexp(x, axis), atol=1e-6)
    assert gs.logsumexp([1000, 1000]) == pytest.approx(1000 + np.log(2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda z: gs.topk(z, 5), ValueError, "k is 5"),
        (lambda z: gs.topk(z, -1), ValueError, "k is -1"),
        (lambda z: gs.topk(z, 1.5), TypeError, "integer"),
        (lambda z: z.sum(2), ValueError, "axis 2"),
        (lambda z: z.sum(1, where=z > 0), gs.FusionError, "where"),
        (lambda z: np.median(z, 1), gs.FusionError, r"(?s)np\.median.*test_values\.py.*outside"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        gs.fuse(lambda x, w: call(x @ w))(np.ones((3, 2)), np.ones((2, 4)))
