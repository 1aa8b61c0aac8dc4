"""Reductions store no product, and give the same bits however the work is shared."""

import re
import tracemalloc

import numpy as np
import pytest

import gemmsmith as gs
from tests.reductions.oracles import softmax, topk
from tests.support import assert_identical, normal


def test_top_10_of_ten_billion_scores():
    search = gs.fuse(lambda queries, points: gs.topk(queries @ points.T, 10))
    queries, points = normal(100_000, 16), normal(100_000, 16, seed=1)
    tracemalloc.start()
    try:
        with gs.Handle():
            values, found = search(queries, points)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - values.nbytes - found.nbytes < 100 << 20
    sample = slice(None, None, 9973)
    np.testing.assert_array_equal(found[sample], topk(queries[sample] @ points.T, 10)[1])


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda z: (z.sum(0), z.argmax(0), z.var(1), z.var()),
        lambda z: np.exp(z - z.max()).sum(),
        lambda z: abs(z - z.mean(0)).max(1),
        lambda z: (*gs.topk(z, 3, 0), *gs.topk(z, 3, 1)),
        lambda z: (softmax(z, 1) * z).sum(1),
        lambda z: gs.topk(z.ravel(), 10),
    ],
)
def test_only_reductions_need_no_room_for_the_product(epilogue):
    x = np.broadcast_to(np.float32(1), (100_000, 16))
    with gs.Handle(threads=2):
        plan = gs.fuse(lambda x, y: epilogue(x @ y.T)).plan(x, x)
    assert plan.workspace_bytes < 100 << 20


@gs.fuse
def statistics(x, w):
    z = x @ w
    return z.sum(1), z.var(1), gs.logsumexp(z, 1), z.sum(0), z.var(0), z.sum(), *gs.topk(z, 3)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 40_000, 20), (1500, 900, 530)])
def test_bits_do_not_depend_on_threads_or_workspace(m, n, k):
    x, w = normal(m, k), normal(k, n)
    with gs.Handle(threads=1):
        expected = statistics(x, w)
    with gs.Handle(workspace_limit=0), pytest.raises(gs.WorkspaceError) as refusal:
        statistics(x, w)
    tight = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    for options in ({"threads": 2}, {"threads": 7}, {"threads": 3, "workspace_limit": tight}):
        with gs.Handle(**options):
            for actual, wanted in zip(statistics(x, w), expected, strict=True):
                assert_identical(actual, wanted)


@pytest.mark.parametrize(("n", "k"), [(1500, 40), (9000, 130), (5000, 300)])
@pytest.mark.parametrize(
    "epilogue",
    [lambda z: gs.logsumexp(z, 1), lambda z: softmax(z, 1), lambda z: (softmax(z, 1) * z).sum(1)],
)
@pytest.mark.sweep(2)
def test_with_a_packed_operand_a_row_does_not_depend_on_its_company(epilogue, n, k):
    f = gs.fuse(lambda x, w: epilogue(x @ w))
    x, w = normal(4200, k) / 8, gs.pack(normal(k, n))
    expected = f(x, w)
    for rows in (1, 6, 7, 200):
        assert_identical(f(x[:rows], w), expected[:rows])
