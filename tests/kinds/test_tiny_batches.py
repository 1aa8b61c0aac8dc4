"""Batches of very many tiny matrices, whose kernels have their sizes compiled in."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import LAYOUTS, unwritten
from tests.support import assert_identical, normal, whole_numbers

COUNT = 1031


def operands(m, n, k, dtype=np.float32):
    return whole_numbers(COUNT, m, k, dtype=dtype), whole_numbers(COUNT, k, n, dtype=dtype, seed=1)


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (1, 1, 16), (3, 3, 3), (4, 4, 4), (3, 1, 3), (1, 5, 2), (9, 15, 7), (2, 3, 0)],
    ids=str,
)
def test_sizes(sizes):
    a, b = operands(*sizes)
    assert_identical(gs.matmul(a, b, out=unwritten(COUNT, *sizes[:2])), a @ b)


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.int64, np.complex64]
)
def test_dtypes(dtype):
    a, b = operands(3, 5, 7, dtype)
    wanted = np.int32 if dtype is np.int8 else dtype
    assert_identical(gs.matmul(a, b), (a @ b).astype(wanted))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout):
    a, b = operands(3, 5, 4)
    out = layout(unwritten(COUNT, 3, 5))
    gs.matmul(layout(a), layout(b), out=out)
    assert_identical(out.astype(np.float32), a @ b)


def test_transposed_broadcast_and_packed_operands():
    a, b = operands(3, 3, 3)
    for left, right in ((a.mT, b), (a, b.mT), (a[0], b), (a[:40, None], b[:40]), (a, gs.pack(b))):
        assert_identical(gs.matmul(left, right), left @ np.asarray(right))


def test_nan_stays_in_its_matrix():
    a, b = operands(3, 3, 3)
    a[5, 0, 0] = b[9, 0, 0] = np.nan
    assert_identical(gs.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda z, c: (np.maximum(z + c, c[:, :1]) * c[:, :1, :1], z > c[0, 0]),
        lambda z, c: ((z - 99).max(-1), z.argmin(-1), z.sum(-2), z.sum(0)),
        lambda z, c: (z - z.max(-1, keepdims=True), (z * c).sum((1, 2))),
    ],
)
def test_epilogues(epilogue):
    (a, b), c = operands(3, 5, 4), whole_numbers(COUNT, 3, 5)
    actual = gs.fuse(lambda a, b, c: epilogue(a @ b, c))(a, b, c)
    for found, expected in zip(actual, epilogue(a @ b, c), strict=True):
        assert_identical(found, expected)


def test_out_may_be_the_addend_or_an_operand():
    (a, b), c = operands(3, 3, 3), whole_numbers(COUNT, 3, 3, seed=2)
    expected = a @ b + c
    assert_identical(gs.gemm(a, b, c, out=c), expected)
    expected = a @ b
    assert_identical(gs.matmul(a, b, out=a), expected)


def test_a_new_count_needs_no_new_kernel_but_a_new_size_does():
    fused = gs.fuse(lambda a, b: a @ b)
    a, b = operands(3, 3, 3)
    source = fused.plan(a, b).source("llvm")
    assert fused.plan(a[:1024], b[:1024]).source("llvm") == source
    assert fused.plan(*operands(3, 3, 5)).source("llvm") != source


def test_a_packed_operand_gives_the_same_bits_for_any_count():
    a, b = normal(COUNT, 3, 16), normal(COUNT, 16, 5)
    assert_identical(gs.matmul(a, gs.pack(b))[:9], gs.matmul(a[:9], gs.pack(b[:9])))
