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


@pytest.mark.parametrize(
    ("x", "w", "deepest"),
    [
        (np.int8(-128), np.int8(-128), 131_071),
        (np.uint8(255), np.int8(-128), 65_793),
        (np.int8(-128), np.uint8(255), 65_793),
        (np.uint8(255), np.uint8(255), 33_025),
    ],
)
def test_the_result_is_int64_from_the_first_depth_that_could_overflow(x, w, deepest):
    for depth, dtype in ((deepest, np.int32), (deepest + 1, np.int64)):
        result = gs.matmul(np.full((1, depth), x), np.full((depth, 1), w), split_k=1)
        assert_identical(result, np.full((1, 1), depth * int(x) * int(w), dtype))


@one_row_and_many
def test_a_deep_product_is_exact_in_any_layout(rows):
    a, b = np.full((rows, 70_000), 255, np.uint8), np.full((70_000, 17), 255, np.uint8)
    for right in (b, np.asfortranarray(b), gs.pack(b)):
        assert_identical(gs.matmul(a, right), np.full((rows, 17), 70_000 * 255 * 255))


def full(*shape):
    return np.full(shape, 255, np.uint8)


DEEP = 70_000
DEEP_PRODUCTS = {
    "fused": lambda: gs.fuse(lambda a, b: gs.relu(a @ b))(full(2, DEEP), full(DEEP, 3)),
    "reference": lambda: gs.fuse(lambda a, b: a @ b).reference(full(2, DEEP), full(DEEP, 3)),
    "vectors": lambda: gs.fuse(lambda a: np.dot(a, a))(full(DEEP)),
    "gemm": lambda: gs.gemm(full(2, DEEP), full(DEEP, 3), 0),
    "list": lambda: gs.grouped_matmul([full(2, DEEP)], [full(DEEP, 3)])[0],
    "ragged M": lambda: gs.grouped_matmul(full(3, DEEP), full(2, DEEP, 3), ends=[1, 3]),
    "ragged K": lambda: gs.grouped_matmul(full(2, DEEP), full(DEEP, 3), ends=[0, DEEP])[1],
    "conv": lambda: gs.conv(full(1, 700, 10, 11), full(2, 700, 10, 10)),
    "depthwise": lambda: gs.conv(full(1, 2, 280, 251), full(2, 1, 280, 250), groups=2),
    "input": lambda: gs.conv_grad_input(full(1, DEEP, 2), full(DEEP, 2, 1), (1, 2, 2)),
    "weight": lambda: gs.conv_grad_weight(full(700, 2, 101), full(700, 3, 100), (3, 2, 2)),
}


@pytest.mark.parametrize("product", DEEP_PRODUCTS.values(), ids=DEEP_PRODUCTS)
def test_every_kind_of_deep_product_is_exact(product):
    result = np.asarray(product())
    assert_identical(result, np.full(result.shape, DEEP * 255 * 255, np.int64))


def test_the_depth_of_a_convolution_is_not_the_width_of_its_image():
    assert gs.fuse(gs.conv).reference(full(1, 1, DEEP), full(1, 1, 3)).dtype == np.int32


def test_a_deep_product_can_be_asked_for_in_int32():
    a, out = np.ones((2, DEEP), np.uint8), np.zeros((2, 2), np.int32)
    assert_identical(gs.matmul(a, a.T, out=out), np.full((2, 2), DEEP, np.int32))
    wrapped = gs.matmul(full(DEEP), full(DEEP), out_dtype=np.int32)
    assert wrapped == DEEP * 255 * 255 - 2**32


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
@pytest.mark.sweep(3)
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
