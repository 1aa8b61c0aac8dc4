"""Products with quantised operands."""

import itertools

import numpy as np
import pytest

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.narrow.arrays import (
    BF16,
    CODES,
    E4M3,
    along_rows,
    assert_product,
    down_columns,
    each_format,
    exact,
    values_of,
)
from tests.support import assert_identical, normal, whole_numbers

one_row_and_many = pytest.mark.parametrize("rows", [1, 29])


@each_format
@one_row_and_many
@pytest.mark.sweep(3)
def test_float_activations(format, rows):
    x = fenced(whole_numbers(rows, 101))
    by_rows = exact(format, (101, 83), down_columns(format), fenced)
    by_columns = exact(format, (83, 101), along_rows(format), fenced).T
    for w in (by_rows, by_columns, gs.pack(by_columns)):
        assert_product(gs.matmul(x, w), x, w)


@pytest.mark.parametrize(
    ("left", "right"), [(a, b) for i, a in enumerate(CODES) for b in list(CODES)[i % 2 :: 2]]
)
@pytest.mark.sweep(3)
def test_any_two_formats(left, right):
    a, b = exact(left, (14, 75), along_rows(left)), exact(right, (75, 70), down_columns(right))
    assert_product(gs.matmul(a, b), a, b)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, None), (None, 1)),
        ((None, None), (None, None)),
        ((1, 128), (128, 128)),
        ((5, 48), (32, 7)),
        ((1, 10), (3, 2)),
        ((None, 1), (1, None)),
        ((32, 1), (1, 32)),
        ((1, 1), (1000, 1000)),
    ],
    ids=str,
)
@pytest.mark.parametrize("formats", [("uint8", "uint4"), ("float8_e4m3fn",) * 2], ids=str)
@pytest.mark.sweep(3)
def test_any_two_blocks(formats, left, right):
    a, b = exact(formats[0], (14, 277), left, fenced), exact(formats[1], (277, 150), right, fenced)
    for w in (b, gs.pack(b)):
        assert_product(gs.matmul(a, w), a, b)


@one_row_and_many
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_ragged_block(rows, format):
    w = gs.Quantized(np.full((41, 1), 3), [[1], [0.5]], format=format, block=(32, 1))
    for right in (w, gs.pack(w)):
        assert (gs.matmul(np.ones((rows, 41), np.float32), right) == 109.5).all()


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (BF16, BF16),
        ("f2", "f2"),
        ("f8", "f8"),
        (E4M3, "f4"),
        ("i1", "f4"),
        ("i8", "f4"),
        ("c8", "c8"),
    ],
)
@pytest.mark.sweep(2)
def test_the_result_takes_the_other_operands_float_type(dtype, result):
    x, w = whole_numbers(14, 40), exact("nvfp4", (40, 19), (16, 1))
    assert_product(x.astype(dtype) @ w, x, w, result)
    assert_product(w.T @ x.T.astype(dtype), w.T, x.T, result)


@pytest.mark.parametrize("format", ["int8", "uint4"])
def test_blocks_across_segments_and_threads(format):
    a, b = exact("int4", (30, 9000), (1, 96)), exact(format, (9000, 150), (6000, 1))
    for threads, w in itertools.product((1, 3), (b, gs.pack(b))):
        with gs.Handle(threads=threads):
            assert_product(gs.matmul(a, w), a, b)


def test_threads_and_workspace_do_not_change_the_bits():
    a = gs.quantize(normal(47, 5000), "int8", block=(1, 128))
    b = gs.quantize(normal(5000, 301), "uint4", block=(64, 1))
    with gs.Handle(threads=1) as handle:
        expected = gs.matmul(a, b)
    for threads, limit in ((2, None), (3, handle.last_operation.workspace_bytes // 2)):
        with gs.Handle(threads=threads, workspace_limit=limit):
            assert_identical(gs.matmul(a, b), expected)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
@pytest.mark.parametrize("block", [32, None])
@pytest.mark.sweep(3)
def test_split_k(mode, block):
    a, b = exact("int8", (5, 203), (1, block)), exact("int4", (203, 21), (block, 1))
    for w in (b, gs.pack(b)):
        assert_product(gs.matmul(a, w, split_k=3, split_k_mode=mode), a, b)


@pytest.mark.parametrize("format", ["int8", "float8_e4m3fn"])
def test_each_group_has_its_own_scales(format):
    a, b = exact(format, (23, 40), (1, None)), exact(format, (3, 40, 19), (None, 1))
    x, w = values_of(a), values_of(b)
    expected = np.concatenate([x[:9] @ w[0], x[9:] @ w[2]]).astype(np.float32)
    for right in (b, gs.pack(b)):
        assert_identical(gs.grouped_matmul(a, right, ends=[9, 9, 23]), expected)
    assert_identical(gs.grouped_matmul(b.mT, a.T, ends=[9, 9, 23]), expected.T)
    for group, result in enumerate(gs.grouped_matmul([a, a, a], list(b))):
        assert_product(result, a, w[group])


def test_groups_along_k():
    a, b = exact("int4", (5, 75), (1, 32)), exact("uint4", (75, 21), (32, 1))
    x, w = values_of(a), values_of(b)
    expected = np.stack([x[:, :13] @ w[:13], x[:, 13:] @ w[13:]]).astype(np.float32)
    for right in (b, gs.pack(b)):
        assert_identical(gs.grouped_matmul(a, right, ends=[13, 75]), expected)


@pytest.mark.parametrize("block", [(1, 16), (2, None)])
def test_batches(block):
    a, b = exact("int4", (2, 3, 5, 40), block), exact("int8", (3, 40, 19), (16, 1))
    assert_product(gs.matmul(a, b), a, b)
    assert_product(gs.matmul(a, b[1]), a, values_of(b)[1])
    assert_product(gs.matmul(whole_numbers(40), b), whole_numbers(40), b)


def test_a_matrix_times_its_own_transpose():
    a = exact("uint4", (70, 50), (1, 16))
    assert_product(gs.fuse(lambda a: a @ a.T)(a), a, a.T)


@pytest.mark.parametrize("shape", [(0, 40, 5), (5, 0, 7), (5, 40, 0), (1, 1, 1), (2, 2, 2)])
def test_hardly_anything(shape):
    rows, depth, columns = shape
    a, b = exact("int4", (rows, depth), (1, 32)), exact("uint4", (depth, columns), (None, 1))
    for w in (b, gs.pack(b)):
        assert_product(gs.matmul(a, w), a, b)


def test_epilogues_and_reductions():
    def gated(x, u, v, residual):
        z = np.maximum(x @ u, 0) * (x @ v) + residual
        return z, z.argmax(axis=1), z.max(axis=0)

    x, residual = exact("int4", (20, 70), (1, 32)), exact("uint4", (20, 37), (3, 5))
    u, v = (exact("int4", (70, 37), (32, 1), seed=seed) for seed in (1, 2))
    fused, expected = gs.fuse(gated), gated(*map(values_of, (x, u, v, residual)))
    for result, wanted in zip(fused(x, gs.pack(u), gs.pack(v), residual), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_nan_stays_in_its_row_and_column():
    a, b = exact("int8", (14, 70), (1, 32)), exact("int4", (70, 37), (32, 1))
    a.scales[4, 2] = b.scales[0, 36] = np.nan
    assert_product(gs.matmul(a, b), a, b)
    assert np.isnan(gs.matmul(a, b)).sum() == 14 + 37 - 1


def test_wrapping_inside_fuse():
    @gs.fuse
    def layer(x, codes, scales, zeros):
        w = gs.Quantized(codes, scales, zeros, format="uint4", block=(32, 1), global_scale=2)
        return x @ gs.pack(w), x @ gs.Quantized(codes, 0.5, format="uint8", block=(None, None))

    x, w = whole_numbers(5, 70), exact("uint4", (70, 37), (32, 1))
    first, second = layer(x, w.values, w.scales, w.zero_points)
    assert_product(first, 2 * x, w)
    assert_product(second, x / 2, w.values)


@each_format
def test_weights_are_never_dequantised_whole(format):
    w = exact(format, (2048, 2048), down_columns(format))
    layer = gs.fuse(lambda x, w: (x @ w)[:, :100])
    with gs.Handle(threads=1):
        for right in (w, gs.pack(w)):
            assert layer.plan(whole_numbers(30, 2048), right).workspace_bytes < 2 << 20


def test_an_overlap_with_the_scales():
    a, b = whole_numbers(1, 32), exact("int8", (32, 300), (None, 1))
    expected = (a @ values_of(b)).astype(np.float32)
    assert_identical(gs.matmul(a, b, out=b.scales), expected)


def test_tiny_scales_on_both_sides():
    a = gs.quantize(np.full((2, 64), 1e-18, np.float32), "float8_e5m2", block=(1, 32))
    np.testing.assert_allclose(gs.matmul(a, a.T), 64e-36, rtol=1e-5)
