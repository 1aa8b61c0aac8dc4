"""Reductions along rows and down columns, of products on both pipelines and of plain arrays."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.plan import policy, splits
from gemmsmith.cuda.plan.hopper import Planner
from tests.cuda.families import BF16, F16, check, halves
from tests.support import assert_identical, normal, slow
from tests.support import whole_numbers as whole

INF, NAN = np.inf, np.nan


def scores(x, w, bias):
    return gs.matmul(x, w.T, out_dtype=np.float32) + bias


def assert_close(function, *arrays, tolerance=2e-6):
    fused = gs.fuse(function)
    found, wanted = fused(*arrays), fused.reference(*arrays)
    for one, other in zip(*(x if type(x) is tuple else [x] for x in (found, wanted)), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one.astype("f8"), other.astype("f8"), tolerance, tolerance)


def hard_rows(rows, columns):
    """Few distinct values, so many ties; all negative, so padding would win; NaN and infinities."""
    x = whole(rows, columns) - 5
    x[1], x[2], x[3] = -INF, INF, NAN
    x[4, [columns // 2, -1]] = NAN
    x[5, :-1] = -INF
    x[6, -1], x[6, -2] = INF, -INF
    x[7, [0, -1]] = 9, 9
    return x


@pytest.fixture(params=["hopper", "ampere", "plain"])
def of(request, handle):
    """Gives a function of an array and its operands, which add that array to a product or not."""
    if request.param != "plain":
        request.getfixturevalue(request.param)

    def made(function, array):
        if request.param == "plain":
            return lambda x: function(x), array
        operands = halves((array.shape[0], 16), (array.shape[1], 16))
        return lambda *arrays: function(scores(*arrays)), *operands, array

    return made


@pytest.fixture
def in_splits(monkeypatch):
    """Rows are then taken in runs of about this many columns, as those of a large array are."""

    def force(length):
        def chosen(group, reductions, runs, *_):
            return -(-length // runs.units[-1]) * runs.units[-1]

        monkeypatch.setattr(splits, "_split_length", chosen)
        monkeypatch.setattr(splits, "_MOST_STATE_BYTES", 0)

    return force


def positions(z, axis=1):
    return z.argmax(axis), z.argmin(axis)


def statistics(z, axis=1):
    return gs.logsumexp(z, axis), z.var(axis)


@pytest.mark.parametrize("columns", [*slow(17, 256), 300])
def test_positions_along_rows(of, columns):
    check(*of(positions, hard_rows(9, columns)))


@pytest.mark.parametrize("columns", [*slow(17, 256), 300])
def test_statistics_along_rows(of, columns):
    assert_close(*of(statistics, hard_rows(9, columns)))


@pytest.mark.slow
@pytest.mark.parametrize("length", [128, 4096])
def test_runs_of_tiles(of, in_splits, length):
    in_splits(length)
    x = hard_rows(9, 1100)
    check(*of(lambda z: (*positions(z), z.sum(1), z.min(1)), x))
    assert_close(*of(statistics, x))


@pytest.mark.slow
def test_down_columns(of):
    x = hard_rows(9, 70).T.copy()
    check(*of(lambda z: (z, *positions(z, 0)), x))
    assert_close(*of(lambda z: (z, *statistics(z, 0)), x))


@pytest.mark.slow
def test_over_both_axes(of):
    assert_close(*of(lambda z: (*positions(z, None), *statistics(z, None)), whole(70, 75)))


@pytest.mark.slow
def test_a_product_that_is_only_reduced_down_its_columns(of, in_splits):
    in_splits(128)
    check(*of(lambda z: positions(z, 0), hard_rows(9, 300).T.copy()))


@pytest.mark.slow
@pytest.mark.parametrize("columns", [40, 600, 2100])
def test_softmax_and_norms(of, columns):
    def softmax(z):
        powers = np.exp(z - z.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    def layer_norm(z):
        return (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)

    def log_softmax_and_best(z):
        return z - gs.logsumexp(z, 1, keepdims=True), z.argmax(1)

    for function in softmax, layer_norm, log_softmax_and_best:
        assert_close(*of(function, normal(5, columns)), tolerance=1e-5)


@pytest.mark.parametrize("has_run", [False, *slow(True)])
def test_a_shallow_product_is_repeated_for_a_long_rows_softmax(
    handle, hopper, monkeypatch, has_run
):
    @gs.fuse
    def softmax(x, w):
        z = gs.matmul(x, w.T, out_dtype=np.float32)
        powers = np.exp(z - z.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    if has_run:
        monkeypatch.setattr(policy, "_HELD_IN_L2", 0)
        assert_close(softmax.__wrapped__, *halves((5, 16), (2100, 16)), tolerance=1e-5)
        assert handle.last_operation.workspace_bytes < 5 * 2100
    x = np.empty((16384, 128), F16)
    assert softmax.plan(x, x, target="sm_90").workspace_bytes < 8 << 20


@pytest.mark.parametrize("columns", [75, *slow(2100)])
def test_a_large_offset_cancels_nothing(handle, in_splits, columns):
    in_splits(4096)
    x = normal(3, columns) + np.float32(1e6)
    x[1], x[2, 0] = 0.1, -1e6
    found = gs.fuse(lambda x: x.var(1))(x)
    np.testing.assert_allclose(found, x.astype("f8").var(1), rtol=1e-6)


@pytest.mark.parametrize("k", [10, *slow(1, 2, 24, 128, 150)])
@pytest.mark.parametrize("largest", [True, *slow(False)])
def test_top_k(of, k, largest):
    check(*of(lambda z: gs.topk(z, k, largest=largest), hard_rows(8, 150)))


@pytest.mark.slow
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_in_splits_of_which_the_last_is_shorter_than_k(of, in_splits, largest):
    in_splits(1024)
    check(*of(lambda z: gs.topk(z, 5, largest=largest), hard_rows(8, 1026)))


@pytest.mark.slow
def test_top_k_beside_other_reductions(of):
    def route(z):
        values, indices = gs.topk(z - z.max(1, keepdims=True), 4)
        return values - values.sum(1, keepdims=True), indices

    check(*of(route, whole(9, 60)))
    check(*of(lambda z: (*gs.topk(z, 3), z.sum(0), z.argmin(1)), whole(40, 70)))
    check(*of(lambda z: gs.topk(z, 3, axis=0), whole(70, 9)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f8", F16, BF16, "i8", "u8", "i4", "i2", "u1", "i1", bool])
def test_every_type(handle, dtype):
    x = whole(5, 70, dtype=dtype)
    if x.dtype.kind in "iu":
        x[0], x[1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    check(lambda x: (*positions(x), *positions(x, 0)), x)
    check(lambda x: (*gs.topk(x, 3), *gs.topk(x, 3, largest=False)), x)


@pytest.mark.slow
def test_statistics_of_float64(handle):
    assert_close(statistics, normal(5, 70, dtype="f8"), tolerance=1e-14)


@pytest.mark.slow
def test_top_k_keeps_the_sign_of_zero_and_lets_it_break_no_tie(handle):
    values, indices = gs.topk(np.float32([-1, -0.0, 0.0, -0.0]), 3)
    assert indices.tolist() == [1, 2, 3]
    assert np.signbit(values).tolist() == [True, False, True]


@pytest.mark.slow
def test_ragged_groups(handle, in_splits):
    def function(x, w, ends):
        z = gs.grouped_matmul(x, w, ends=ends)
        return z.argmax(1), *gs.topk(z, 3)

    in_splits(128)
    check(function, *halves((40, 16), (3, 16, 300)), np.array([5, 5, 40]))


@pytest.mark.slow
def test_a_matrix_that_tma_brings_to_each_tile_of_a_run(handle, hopper, in_splits):
    in_splits(512)
    arrays = halves((130, 16), (800, 16), (130, 800))
    check(lambda x, w, residual: (z := x @ w.T + residual, z.argmax(1)), *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [64, 136])
def test_no_tiling_changes_the_bits(handle, hopper, in_splits, monkeypatch, depth):
    def function(x, w):
        z = gs.matmul(x, w.T, out_dtype=np.float32)
        return z.sum(1), *statistics(z)

    in_splits(768)
    arrays, ranked = (normal(70, depth, dtype=F16), normal(1000, depth, dtype=F16)), Planner.ranked
    results, tilings = [], set()
    for columns, cluster in (256, 2), (192, 1), (64, 1):

        def only(planner, wanted=(columns, (cluster, 1))):
            found = [x for x in ranked(planner) if (x[1].tiling[1], x[1].tiling[4]) == wanted]
            tilings.add(found[-1][1].tiling)
            return found[-1:]

        monkeypatch.setattr(Planner, "ranked", only)
        results.append(gs.fuse(function)(*arrays))
    assert len(tilings) == 3
    for other in results[1:]:
        for one, same in zip(results[0], other, strict=True):
            assert_identical(one, same)


def distances(x, c, norms):
    return (norms - 2 * gs.matmul(x, c.T, out_dtype=np.float32)).argmin(1)


LARGE = {
    "kmeans": (distances, (1 << 20, 128), (1024, 128), 1024),
    "top 10": (lambda x, w: gs.topk(x @ w.T, 10), (4096, 128), (1 << 20, 128)),
    "top 128": (lambda x, w: gs.topk(x @ w.T, 128), (4096, 128), (1 << 20, 128)),
    "top 1000": (lambda x, w: gs.topk(x @ w.T, 1000), (1024, 128), (100_000, 128)),
    "logsumexp": (lambda x, w: gs.logsumexp(x @ w.T, 1), (8192, 2048), (128256, 2048)),
    "variance": (lambda x, w: (x @ w.T).var(1), (8192, 768), (50257, 768)),
    "down columns": (lambda x, w: (x @ w.T).argmin(0), (1 << 17, 128), (1 << 15, 128)),
}


def large_plan(name, target):
    function, *shapes = LARGE[name]
    return gs.fuse(function).plan(*(np.empty(x, F16) for x in shapes), target=target)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", LARGE)
def test_a_large_product_is_never_stored(name, target):
    assert large_plan(name, target).workspace_bytes < 64 << 20


def test_a_product_that_is_stored_is_not_transposed_for_its_column_sums():
    def gradients(x, w, v):
        z = x @ w.T
        return z @ v, z.sum(0)

    arrays = (np.empty(x, BF16) for x in [(1 << 16, 64), (4096, 64), (4096, 64)])
    first = gs.fuse(gradients).plan(*arrays, target="sm_90").launches[0]
    assert first.kernel.config.problem.shape == (1 << 16, 4096)


def test_the_merges_of_a_top_k_come_to_an_end():
    a = np.ones((256, 64), F16)
    assert len(gs.fuse(lambda a: gs.topk(a @ a.T, 24)).plan(a, target="sm_90").launches) <= 4
