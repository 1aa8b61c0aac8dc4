"""Deep sums, cut into slices."""

import re

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_identical, normal, whole_numbers

each_mode = pytest.mark.parametrize("mode", ["parallel", "serial"])


def slices(plan):
    found = re.search(r"add (\d+) split-K slices|serial split-K in (\d+)", repr(plan))
    return int(found[1] or found[2]) if found else 1


@each_mode
@pytest.mark.parametrize(
    ("depth", "asked", "used"), [(301, 1, 1), (301, 2, 2), (301, 7, 7), (5, 2**70, 5), (0, 3, 1)]
)
def test_forced_and_clamped(mode, depth, asked, used):
    a, b = whole_numbers(7, depth), whole_numbers(depth, 19)
    with gs.Handle() as handle:
        assert_identical(gs.matmul(a, b, split_k=asked, split_k_mode=mode), a @ b)
    assert slices(handle.last_operation) == used


@each_mode
@pytest.mark.parametrize(
    ("left", "right"), [((99,), (99,)), ((99,), (99, 5)), ((2, 1, 3, 99), (3, 99, 5))]
)
def test_vectors_and_batches(mode, left, right):
    a, b = whole_numbers(*left), whole_numbers(*right, seed=1)
    assert_identical(gs.matmul(a, b, split_k=4, split_k_mode=mode), a @ b)


@each_mode
def test_the_epilogue_runs_once(mode):
    fused = gs.fuse(lambda a, b: gs.relu(gs.matmul(a, b, split_k=2, split_k_mode=mode) + 3))
    assert fused(np.float32([[4, -6]]), np.float32([[1], [1]])) == 1


@each_mode
def test_reductions_see_the_finished_sum(mode):
    def summary(z):
        return z.max(1), z.argmin(0), abs(z).sum(), z - z.max(1, keepdims=True)

    a, b = whole_numbers(7, 301), whole_numbers(301, 19)
    fused = gs.fuse(lambda a, b: summary(gs.matmul(a, b, split_k=3, split_k_mode=mode)))
    for actual, expected in zip(fused(a, b), summary(a @ b), strict=True):
        assert_identical(actual, expected)


@each_mode
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_partial_sums_stay_wide(mode, dtype):
    a = np.array([[60000, 60000, 1, -60000, -60000, 2]], dtype)
    actual = gs.matmul(a, np.ones((6, 1), dtype), split_k=2, split_k_mode=mode)
    assert_identical(actual, np.array([[3]], dtype))


@each_mode
def test_integers(mode):
    a, b = np.full((2, 64), 250, np.uint8), np.full((64, 3), 120, np.int8)
    actual = gs.matmul(a, b, split_k=5, split_k_mode=mode)
    assert_identical(actual, np.full((2, 3), 1920000, np.int32))
    wide = gs.matmul(np.array([2**53, 1]), np.array([1, 1]), split_k=2, split_k_mode=mode)
    assert wide == 2**53 + 1


@each_mode
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_packed(mode, dtype):
    a, b = whole_numbers(7, 301, dtype=dtype), whole_numbers(301, 70, dtype=dtype)
    with gs.Handle() as handle:
        assert_identical(gs.matmul(a, gs.pack(b), split_k=3, split_k_mode=mode), a @ b)
    assert "unpack" not in repr(handle.last_operation)


@each_mode
def test_out_may_be_the_addend(mode):
    a, b, c = whole_numbers(7, 301), whole_numbers(301, 19), whole_numbers(7, 19)
    expected = 2 * (a @ b) + 3 * c
    gs.gemm(a, b, c, alpha=2, beta=3, out=c, split_k=4, split_k_mode=mode)
    assert_identical(c, expected)


@pytest.mark.parametrize(("algorithm", "count"), [(None, 4), ("3m", 3)])
def test_the_parts_of_a_complex_product_share_their_slices(algorithm, count):
    a = whole_numbers(7, 301) + 1j * whole_numbers(7, 301, seed=1)
    b = whole_numbers(301, 19) + 1j * whole_numbers(301, 19, seed=1)
    with gs.Handle() as handle:
        assert_identical(gs.matmul(a, b, split_k=3, algorithm=algorithm), a @ b)
    assert f"{count} products, 3 of" in repr(handle.last_operation)


def test_split_products_may_feed_each_other():
    def chain(times, a, b):
        first = times(a, b)
        return times(first, b) + times(b, a) + first, times(a[:5], first)

    a, b = whole_numbers(19, 19), whole_numbers(19, 19, seed=1)
    fused = gs.fuse(lambda a, b: chain(lambda x, y: gs.matmul(x, y, split_k=3), a, b))
    for actual, expected in zip(fused(a, b), chain(np.matmul, a, b), strict=True):
        assert_identical(actual, expected)


def test_automatic_for_a_small_output_and_a_deep_sum():
    fused = gs.fuse(lambda a, b: a @ b)
    a, b = whole_numbers(16, 50_001), whole_numbers(50_001, 16)
    assert slices(fused.plan(a, b)) > 1
    assert_identical(fused(a, b), a @ b)
    assert slices(fused.plan(a[:, :300], b[:300])) == 1
    assert slices(fused.plan(a, gs.pack(b))) == 1


@pytest.mark.parametrize("options", [{}, {"split_k": 5}, {"split_k": 5, "split_k_mode": "serial"}])
def test_the_same_bits_with_any_threads(options):
    a, b, results = normal(16, 50_001), normal(50_001, 16), set()
    for threads in (1, 2, 5):
        with gs.Handle(threads=threads):
            results.add(gs.matmul(a, b, **options).tobytes())
    assert len(results) == 1


def test_partial_sums_count_as_workspace():
    a, b = normal(32, 4000), normal(4000, 32)
    expected = gs.matmul(a, b, split_k=100)
    with gs.Handle(workspace_limit=300_000):
        gs.matmul(a, b, split_k=100, split_k_mode="serial")
        with pytest.raises(gs.WorkspaceError) as caught:
            gs.matmul(a, b, split_k=100)
    needed = int(re.search(r"needs (\d+) bytes", str(caught.value))[1])
    assert needed >= 100 * expected.nbytes
    with gs.Handle(workspace_limit=needed):
        assert_identical(gs.matmul(a, b, split_k=100), expected)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("split_k", 0, ValueError),
        ("split_k", -1, ValueError),
        ("split_k", 2.0, TypeError),
        ("split_k", True, TypeError),
        ("split_k", "2", TypeError),
        ("split_k_mode", "stream", ValueError),
        ("algorithm", "strassen", ValueError),
    ],
)
def test_bad_options(option, value, error):
    with pytest.raises(error, match=option):
        gs.matmul(whole_numbers(2, 2), whole_numbers(2, 2), **{option: value})
