"""Integer products are exact."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_identical

one_row_and_many = pytest.mark.parametrize("rows", [1, 50])


def any_values(shape, dtype):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


@one_row_and_many
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [(np.uint8(250), np.int8(120), 1920000), (np.int8(-128), np.int8(-128), 1048576)],
)
def test_nothing_saturates(rows, a, b, expected):
    for right in (np.full((64, 70), b), gs.pack(np.full((64, 70), b))):
        assert_identical(
            gs.matmul(np.full((rows, 64), a), right), np.full((rows, 70), expected, "i4")
        )


@one_row_and_many
def test_a_deep_product_wraps_unless_it_is_asked_for_in_int64(rows):
    a, b = np.full((rows, 70_000), 255, np.uint8), np.full((70_000, 17), 255, np.uint8)
    exact = np.full((rows, 17), 70_000 * 255 * 255)
    for right in (b, np.asfortranarray(b), gs.pack(b)):
        assert_identical(gs.matmul(a, right, out_dtype=np.int64), exact)
    assert_identical(gs.matmul(a, b), exact.astype(np.int32))


@one_row_and_many
@pytest.mark.parametrize(
    ("a", "b"),
    [
        *((dtype, dtype) for dtype in (bool, np.int16, np.uint16, np.int32, np.int64, np.uint64)),
        (np.int8, np.int16),
        (np.int16, np.uint8),
        (bool, np.uint8),
        (np.int32, np.int8),
    ],
)
def test_other_types_follow_numpy(rows, a, b):
    x, w = any_values((rows, 67), a), any_values((67, 70), b)
    x = x & (np.arange(67) > 64) if a is b is bool else x
    for right in (w, gs.pack(w)):
        assert_identical(gs.matmul(x, right), x @ w)


def test_any_nonzero_byte_is_true():
    a, b = np.full((9, 40), 128, np.uint8).view(bool), np.full((40, 20), 2, np.uint8).view(bool)
    for right in (b, gs.pack(b)):
        assert (gs.matmul(a, right, out_dtype=np.int32) == 40).all()


def test_widening_first_costs_no_copy():
    product = gs.fuse(lambda a, b: a.astype(np.int32) @ b.astype(np.int32).T)
    a, b = any_values((50, 67), np.uint8), any_values((70, 67), np.int8)
    assert "1 kernel," in str(product.plan(a, b))
    assert_identical(product(a, b), a.astype(np.int32) @ b.astype(np.int32).T)


def test_a_narrowing_cast_is_kept():
    product = gs.fuse(lambda a, b: a.astype(np.uint16) @ b.astype(np.float32))
    a, b = np.full((3, 4), -1, np.int8), np.full((4, 5), (1 << 24) + 1, np.int32)
    assert_identical(product(a, b), a.astype(np.uint16) @ b.astype(np.float32))


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_slices_of_a_packed_operand(mode):
    a, b = any_values((5, 43), np.int8), any_values((43, 20), np.int8)
    result = gs.matmul(a, gs.pack(b), split_k=5, split_k_mode=mode)
    assert_identical(result, a.astype(np.int32) @ b)


def test_groups_that_start_inside_a_packed_word():
    a, b = any_values((5, 43), np.int8), any_values((43, 20), np.int8)
    wide = a.astype(np.int32)
    expected = np.stack([wide[:, :7] @ b[:7], wide[:, 7:] @ b[7:]])
    assert_identical(gs.grouped_matmul(a, gs.pack(b), ends=[7, 43]), expected)


def test_a_deep_product_does_not_wrap_on_its_way_to_a_float():
    deep = np.full((1, 140_000), -128, np.int8)
    assert gs.matmul(deep, deep.T, out_dtype=np.float64) == 140_000 * 128**2
