"""Chains in NumPy's spelling, against the undecorated functions."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.schedule.chains import chunks
from tests.chains import programs
from tests.cpu.memory import fenced
from tests.cuda.chains import attention, causal, heads, masked, matern, mlp, scores, softmax
from tests.support import assert_identical, normal, slow, whole_numbers

F32 = np.float32


def widened(arrays):
    return [x.astype(np.float64) if x.dtype.kind not in "biu" else x for x in arrays]


def check(function, *arrays, chains=1, tolerance=3e-6):
    fused = gs.fuse(function)
    assert str(fused.plan(*arrays)).count(": chain,") == chains
    with np.errstate(all="ignore"):
        found, wanted = fused(*arrays), function(*widened(arrays))
    for x, y in zip(*(x if type(x) is tuple else [x] for x in (found, wanted)), strict=True):
        largest = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x.astype(np.float64), y, rtol=0, atol=tolerance * largest)
    return found


def test_causal_attention_at_the_edges_of_tiles():
    for rows, keys in ((63, 63), (64, 65), (129, 200), (65, 32)):
        check(causal, *map(fenced, heads(rows, keys, 24, [2], width=17, dtype=F32)))


@pytest.mark.parametrize("rows", [1, *slow(3, 8, 9, 33)])
def test_a_long_cache_is_split_and_merged_in_a_fixed_order(rows):
    q, (k, v) = normal(1, 4, rows, 40), map(fenced, normal(2, 1, 1, 4099, 40))
    found = check(attention, q, k, v)
    assert "splits of" in str(gs.fuse(attention).plan(q, k, v))
    with gs.Handle(threads=1):
        assert_identical(gs.fuse(attention)(q, k, v), found)


@pytest.mark.parametrize("shape", [(70, 200), *slow((2, 2100))])
def test_rows_without_finite_scores_give_what_numpy_gives(shape):
    def function(q, k, v, bias):
        s = q @ k.T + bias
        peak = s.max(1, keepdims=True)
        guarded = np.exp(s - np.where(peak == -np.inf, 0, peak))
        return guarded @ v, guarded.sum(1), peak

    def plain(q, k, v, bias):
        return softmax(q @ k.T + bias) @ v

    for first, second in ((-np.inf, np.nan), (np.inf, -1e30), (0, 0)):
        bias = normal(*shape)
        bias[0], bias[1, 100], bias[1, :70] = first, second, -np.inf
        for each in (function, plain):
            check(each, *heads(*shape, 8, dtype=F32), bias, tolerance=1e-5)


def test_masked_keys_are_not_read():
    q, k, v = heads(128, 256, 24, [2], width=17, dtype=F32)
    function = gs.fuse(lambda q, k, v: masked(q, k, v, np.arange(256) < 128))
    wanted = function(q, k, v)
    k[:, 128:] = v[:, 128:] = np.nan
    assert_identical(function(q, k, v), wanted)


@pytest.mark.slow
def test_documents_are_given_by_their_ends():
    def function(q, k, v, ends):
        own, i = gs.per_group(np.arange(len(ends)), ends), np.arange(len(q))
        return masked(q, k, v, (own[:, None] == own) & (i[:, None] >= i))

    arrays, ends = heads(700, 700, 16, dtype=F32), np.array([5, 5, 64, 390, 700])
    own, i = np.searchsorted(ends, np.arange(700), "right"), np.arange(700)
    wanted = masked(*widened(arrays), (own[:, None] == own) & (i[:, None] >= i))
    np.testing.assert_allclose(gs.fuse(function)(*arrays, ends), wanted, atol=1e-5)
    assert "skips tiles" in str(gs.fuse(function).plan(*arrays, ends))


KERNELS = {
    "distances": lambda x, y, v: np.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v[:, 0],
    "matern": matern,
    "one dimension": lambda x, y, v: np.exp(-abs(x[:, :1] - y[:, 0])) @ v,
    "transposed": lambda x, y, v: v.T @ np.tanh(y @ x.T),
    "float64 scale": lambda x, y, v: softmax(x @ y.T / np.sqrt(3)) @ v,
    "einsum": lambda x, y, v: np.einsum("qk,kw", softmax(np.einsum("qd,kd->qk", x, y)), v),
    "with a factor": lambda x, y, v: (softmax(x @ y.T) * np.cos(y[:, 0])) @ v,
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", KERNELS)
def test_other_middles(name):
    check(KERNELS[name], *heads(200, 401, 3, width=4, dtype=F32), tolerance=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, *slow(np.float16, F32, np.float64)])
def test_whole_numbers_are_exact_and_nothing_is_written_past_the_result(dtype):
    def function(x, u, v):
        return np.clip(x @ u, 0, 1) @ v

    x, u, v = (whole_numbers(*shape, dtype=dtype) for shape in ((300, 9), (9, 260), (260, 17)))
    room = np.full((300, 18), 7, dtype)
    gs.fuse(function)(x, u, v, out=room[:, :17])
    assert_identical(room[:, :17], function(*widened([x, u, v])).astype(dtype))
    assert (room[:, 17] == 7).all()


@pytest.mark.slow
def test_the_result_may_overwrite_an_operand():
    x, u, v, bias = normal(1100, 32), normal(32, 128), normal(128, 32), normal(128)
    wanted = check(mlp, x, u, v, bias)
    assert_identical(gs.fuse(mlp)(x, u, v, bias, out=x), wanted)


@pytest.mark.parametrize("room", [chunks.LEAST_ROOM, *slow(1 << 16)])
def test_values_that_are_compared_with_their_own_minimum_get_the_same_bits(room, monkeypatch):
    def counts(x, centres):
        distances = (centres * centres).sum(1) - 2 * x @ centres.T
        return (distances == distances.min(1, keepdims=True)).astype(x.dtype).T @ (x * 0 + 1)

    monkeypatch.setattr(chunks, "LEAST_ROOM", room)
    assert gs.fuse(counts)(normal(900, 20), normal(300, 20))[:, 0].sum() == 900


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_list_of_chains(device):
    calls = [heads(rows, 70, 16, dtype=np.float16) for rows in (20, 70)]
    with gs.Handle(device=device):
        found = gs.fuse(causal).grouped(*map(list, zip(*calls, strict=True)))
    for x, arrays in zip(found, calls, strict=True):
        np.testing.assert_allclose(x, causal(*widened(arrays)), atol=3e-3)


@pytest.mark.slow
def test_tuning_changes_no_bits():
    arrays, function = heads(200, 200, 16, dtype=F32), gs.fuse(causal)
    before = function(*arrays)
    function.tune(*arrays)
    assert_identical(function(*arrays), before)


@pytest.mark.slow
def test_a_result_that_is_the_middle_is_stored():
    def function(q, k, v):
        weights = softmax(scores(q, k))
        return weights @ v, weights

    check(function, *heads(70, 90, 8, dtype=F32), chains=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    programs.check(seed)
