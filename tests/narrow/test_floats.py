"""Floats of 8 and 16 bits as operands, epilogue arguments and results."""

import itertools

import numpy as np
import pytest

import gemmsmith as gs
from tests.narrow.arrays import BF16, E4M3, E5M2
from tests.support import assert_identical, normal, whole_numbers

NARROW = [np.float16, BF16, E4M3, E5M2]
each_narrow = pytest.mark.parametrize("dtype", NARROW)
one_row_and_many = pytest.mark.parametrize("rows", [1, 50])


def every_code(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(1 << 8 * size).astype(f"u{size}").view(dtype)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (E4M3, E4M3, np.float32),
        (E4M3, E5M2, np.float32),
        (E5M2, np.int8, np.float32),
        (np.int64, E4M3, np.float32),
        (E4M3, BF16, BF16),
        (np.float16, E5M2, np.float16),
        (E5M2, np.float64, np.float64),
        (np.complex64, E4M3, np.complex64),
        (np.float16, BF16, np.float32),
    ],
)
def test_the_dtype_of_a_mixed_product(a, b, result):
    x, w = whole_numbers(7, 40), whole_numbers(40, 19)
    assert_identical(gs.matmul(x.astype(a), w.astype(b)), (x @ w).astype(result))


@each_narrow
@one_row_and_many
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, gs.pack])
@pytest.mark.sweep(2)
def test_every_code_passes_through_a_product(dtype, rows, layout):
    codes = every_code(dtype)
    expected = codes.astype(np.float32)
    if dtype is BF16:  # hardware may flush its subnormals
        codes, expected = (x[~(abs(expected) < 2.0**-126)] for x in (codes, expected))
    b, a = np.zeros((33, len(codes)), dtype), np.zeros((rows, 33), dtype)
    b[np.arange(len(codes)) % 33, np.arange(len(codes))], a[:] = codes, 1
    result = gs.matmul(a, layout(b), out_dtype=np.float32)
    assert_identical(result, np.broadcast_to(expected, result.shape))


@each_narrow
def test_astype_follows_ml_dtypes(dtype):
    x = np.concatenate([normal(999) * 10.0 ** np.linspace(-9, 6, 999), [600, 464, 465, np.nan]])
    x = x.astype(np.float32)
    with np.errstate(over="ignore"):
        assert_identical(gs.fuse(lambda x: x.astype(dtype))(x), x.astype(dtype))
        narrow = gs.matmul(x[:, None], np.ones((1, 1), np.float32), out_dtype=dtype)
        assert_identical(narrow[:, 0], x.astype(dtype))


def test_any_mix_in_an_epilogue():
    def layer(a, b, row, column, result):
        return (np.maximum(a @ b + row, 0) * column).astype(result)

    fused = gs.fuse(layer)
    arrays = whole_numbers(9, 5), whole_numbers(5, 21), whole_numbers(21), whole_numbers(9, 1)
    for *dtypes, result in itertools.islice(itertools.permutations([*NARROW, "f4"]), 0, None, 13):
        narrow = [x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
        assert_identical(fused(*narrow, result), layer(*arrays, result))


@each_narrow
@pytest.mark.parametrize("cast", [False, True])
def test_no_operand_is_copied_whole(dtype, cast):
    a, b = np.zeros((2048, 4096), dtype), np.zeros((4096, 4096), dtype)
    widen = (lambda x: x.astype("f4")) if cast and dtype is not BF16 else (lambda x: x)
    with gs.Handle(threads=1):
        plan = gs.fuse(lambda a, b: widen(a) @ widen(b).T).plan(a, b)
    assert "1 kernel," in str(plan)
    assert plan.workspace_bytes < a.nbytes


@one_row_and_many
@each_narrow
def test_sums_are_wide(rows, dtype):
    ones = np.ones((2048, 3), dtype)
    assert (gs.matmul(np.ones((rows, 2048), dtype), ones) == 2048).all()


@pytest.mark.parametrize("dtype", [*NARROW, np.float32, np.float64])
def test_strided_scales(dtype):
    p, q = np.array([[1, 2], [3, 4]], "f4"), np.array([[5, 6], [7, 8]], "f4")
    scales = np.array([2, 96, 3, 96], dtype)[::2]
    assert gs.fuse(lambda p, q, s: (p @ q) * s)(p, q, scales).tolist() == [[38, 66], [86, 150]]
    scaled = gs.Quantized(q, scales, format="int8", block=(None, 1))
    assert gs.matmul(p, scaled).tolist() == [[38, 66], [86, 150]]


@each_narrow
def test_a_rows_bits_do_not_depend_on_the_other_rows(dtype):
    a, packed = normal(50, 4500, dtype=dtype), gs.pack(normal(4500, 70, dtype=dtype))
    expected = gs.matmul(a, packed, out_dtype=np.float32)
    for rows in (1, 3, 13):
        assert_identical(gs.matmul(a[:rows], packed, out_dtype=np.float32), expected[:rows])


class TestPieces:
    def error(self, algorithm):
        a, b = normal(60, 64), normal(64, 70)
        exact = a.astype(float) @ b.astype(float)
        return (abs(gs.matmul(a, b, algorithm=algorithm) - exact) / (abs(a) @ abs(b))).max()

    def test_the_errors(self):
        assert 2.0**-22 < self.error("bf16x3") < 2.0**-16
        assert self.error("bf16x9") < 2.0**-22

    @pytest.mark.parametrize(("algorithm", "count"), [("bf16x3", 3), ("bf16x9", 9)])
    def test_it_is_one_kernel(self, algorithm, count):
        layer = gs.fuse(lambda a, b: gs.relu(gs.matmul(a, b, algorithm=algorithm)))
        a, b = whole_numbers(20, 70) * 257, whole_numbers(70, 30)
        assert f"kernel 1: {count} products" in str(layer.plan(a, b))
        assert "1 kernel," in str(layer.plan(a, b))
        for right in (b, gs.pack(b), b.astype(BF16), b.astype(np.float16)):
            assert_identical(layer(a, right), np.maximum(a @ b, 0))

    def test_special_values(self):
        low_nan = np.uint32(0x7F800001).view(np.float32)
        a = np.array([[np.inf, 1], [low_nan, 1], [np.finfo("f4").max, 0]], "f4")
        result = gs.matmul(a, np.array([[1.0], [1.001]], "f4"), algorithm="bf16x9")
        assert_identical(result, a[:, :1])

    @pytest.mark.parametrize("dtype", [np.float64, np.int32, np.complex64, BF16])
    def test_only_float32(self, dtype):
        a = np.ones((2, 2), dtype)
        with pytest.raises(ValueError, match=f"'bf16x3' is for float32.*{np.dtype(dtype)}"):
            gs.matmul(a, a, algorithm="bf16x3")


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_a_value_that_feeds_a_product_is_rounded_to_its_dtype(dtype):
    """The two columns differ only in bits that the dtype lacks."""
    x, shifts, w = (np.array(x, dtype) for x in ([[1, 1]], [2**-12, 0], [[1], [-1]]))
    assert gs.fuse(lambda x, shifts, w: (x + shifts) @ w)(x, shifts, w) == 0
