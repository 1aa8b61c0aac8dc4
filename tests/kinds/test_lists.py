"""Lists of products, each with its own sizes."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu.threads import pool
from tests.api.layouts import LAYOUTS, unwritten
from tests.support import assert_identical, normal, whole_numbers

SIZES = [(7, 5, 17), (1, 9, 1), (0, 3, 4), (3, 0, 4), (3, 4, 0), (130, 70, 90), (2, 300, 33)]


def operands(make=whole_numbers, dtype=np.float32):
    return (
        [make(m, k, dtype=dtype) for m, k, _ in SIZES],
        [make(k, n, dtype=dtype, seed=1) for _, k, n in SIZES],
    )


def assert_all_identical(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert_identical(found, wanted)


def layer(x, w, extra):
    return x @ w if extra is None else np.maximum(x @ w + extra, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.complex64])
def test_each_group_has_its_own_sizes(dtype):
    a, b = operands(dtype=dtype)
    assert_all_identical(gs.grouped_matmul(a, b), map(np.matmul, a, b))


def test_each_group_has_its_own_layout():
    a, b, layouts = whole_numbers(9, 11), whole_numbers(11, 19), list(LAYOUTS.values())
    found = gs.grouped_matmul([lay(a) for lay in layouts], [lay(b) for lay in layouts[::-1]])
    assert_all_identical(found, [a @ b] * len(layouts))


def test_each_group_has_its_own_dtype_and_rank():
    x, half = whole_numbers(4, 4), whole_numbers(4, 4, dtype=ml_dtypes.bfloat16)
    a, b = [x, half, x[0], whole_numbers(3, 4, 4), x], [x[0], half, x[1], x, gs.pack(x)]
    expected = [x @ x[0], (x @ x).astype(half.dtype), x[0] @ x[1], a[3] @ x, x @ x]
    assert_all_identical(gs.grouped_matmul(a, b), expected)


def test_no_groups():
    assert gs.grouped_matmul([], []) == []
    assert gs.fuse(layer).grouped([], [], []) == []


def test_an_entry_is_a_row_a_column_a_number_or_none():
    a, b = operands()
    extras = [whole_numbers(17), None, 1.5, whole_numbers(3, 1), 2, whole_numbers(130, 1), -1.0]
    assert_all_identical(gs.fuse(layer).grouped(a, b, extras), map(layer, a, b, extras))


def test_groups_that_need_different_numbers_of_kernels():
    def function(x, w, is_deep):
        y = np.maximum(x @ w, 0) @ w.T if is_deep else x @ w
        return y, y.sum(axis=0)

    lists = *operands(), [True, False] * 3 + [True]
    found = gs.fuse(function).grouped(*lists)
    for results, expected in zip(found, map(function, *lists), strict=True):
        assert_all_identical(results, expected)


def test_one_launch_serves_every_group(monkeypatch):
    the_pool, launches = pool.the_pool(), []
    launch = the_pool.launch
    monkeypatch.setattr(the_pool, "launch", lambda *args: launches.append(args) or launch(*args))
    gs.grouped_matmul(*operands())
    assert len(launches) == 1


def test_thousands_of_groups():
    a, b = whole_numbers(8200, 2, 3), whole_numbers(8200, 3, 2)
    assert_identical(np.stack(gs.grouped_matmul(list(a), list(b))), a @ b)


@pytest.mark.parametrize("settings", [{"threads": 2}, {"threads": 5}, {"workspace_limit": 40_000}])
def test_settings_keep_the_bits(settings):
    a, b = operands(normal)
    with gs.Handle(threads=1):
        expected = gs.grouped_matmul(a, b)
    with gs.Handle(**settings):
        assert_all_identical(gs.grouped_matmul(a, b), expected)


def test_packed_weights_give_the_same_bits_as_alone():
    a, b = operands(normal)
    b = list(map(gs.pack, b))
    assert_all_identical(gs.grouped_matmul(a, b), map(gs.matmul, a, b))


def test_lists_inside_a_fused_function():
    a, b = operands()
    fused = gs.fuse(lambda a, b: tuple(y + 1 for y in gs.grouped_matmul(a[:2], b[:2])))
    assert_all_identical(fused(a, b), [a[0] @ b[0] + 1, a[1] @ b[1] + 1])


def test_out_may_be_another_groups_operand():
    p, q = whole_numbers(5, 5), whole_numbers(5, 5, seed=1)
    expected, out = [p @ p, q @ q], [q, p]
    assert gs.grouped_matmul([p, q], [p, q], out=out) is out
    assert_all_identical(out, expected)


def test_out_sets_each_dtype():
    x, z = whole_numbers(3, 3), whole_numbers(3, 3) * np.complex64(1 + 2j)
    planar = gs.Planar(z.real.copy(), z.imag.copy())
    out = [
        unwritten(3, 3, dtype=np.float64),
        gs.Planar(unwritten(3, 3), unwritten(3, 3)),
        unwritten(3, 3, dtype=np.complex64),
    ]
    gs.grouped_matmul([x, z, planar], [x, z, planar], out=out)
    assert_identical(out[0], (x @ x).astype(np.float64))
    assert_identical(out[1].real + 1j * out[1].imag, z @ z)
    assert_identical(out[2], z @ z)


@pytest.mark.parametrize(
    ("second", "error"),
    [
        (lambda first: unwritten(3, 4), ValueError),
        (lambda first: np.broadcast_to(unwritten(3), (3, 3)), ValueError),
        (lambda first: np.lib.stride_tricks.as_strided(unwritten(3), (3, 3), (0, 4)), ValueError),
        (lambda first: first.T, ValueError),
        (lambda first: np.zeros((3, 3), np.int32), TypeError),
        (lambda first: None, TypeError),
    ],
    ids=["shape", "read-only", "broadcast", "overlap", "dtype", "none"],
)
def test_one_bad_out_leaves_all_unwritten(second, error):
    x, first = whole_numbers(3, 3), unwritten(3, 3)
    with pytest.raises(error, match=r"`out`|stored as"):
        gs.grouped_matmul([x, x], [x, x], out=[first, second(first)])
    assert np.isnan(first).all()


def test_results_on_their_way_to_out_count_as_workspace():
    a, b = [whole_numbers(200, 4)] * 8, [whole_numbers(4, 200)] * 8
    out = [unwritten(200, 200) for _ in a]
    with gs.Handle(workspace_limit=300_000), pytest.raises(gs.WorkspaceError):
        gs.grouped_matmul([out[1][:, :4], *a[1:]], b, out=out)
    assert np.isnan(out).all()


def test_a_separate_out_is_written_directly():
    a, b = [whole_numbers(200, 4)] * 8, [whole_numbers(4, 200)] * 8
    out = [unwritten(200, 200) for _ in a]
    with gs.Handle(workspace_limit=300_000):
        gs.grouped_matmul(a, b, out=out)
        tracemalloc.start()
        gs.grouped_matmul(a, b, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 300_000
    assert_all_identical(out, map(np.matmul, a, b))


def test_mistakes_name_the_group():
    x = whole_numbers(3, 3)
    with pytest.raises(ValueError, match=r"group 1: .*inner sizes"):
        gs.grouped_matmul([x, x], [x, x[:2]])
    with pytest.raises(ValueError, match="`a` has 2 matrices, but `b` has 1"):
        gs.grouped_matmul([x, x], [x])
    with pytest.raises(TypeError, match="must be a list"):
        gs.grouped_matmul(x, [x])
    with pytest.raises(ValueError, match="lengths 1 and 2"):
        gs.fuse(layer).grouped([x], [x], [None, None])


def test_out_may_be_interleaved_or_big_endian():
    x, wide = whole_numbers(3, 3), unwritten(3, 6)
    gs.grouped_matmul([x, x.T], [x, x], out=[wide[:, ::2], wide[:, 1::2]])
    assert_all_identical([wide[:, ::2], wide[:, 1::2]], [x @ x, x.T @ x])
    out = [unwritten(3, 3), unwritten(3, 3, dtype=">f4")]
    gs.grouped_matmul([x, x], [x, x], out=out)
    np.testing.assert_array_equal(out, [x @ x] * 2)


def test_the_reference_provider_reads_all_operands_before_writing():
    p, q = whole_numbers(5, 5), whole_numbers(5, 5, seed=1)
    expected = [p @ p, q @ q]
    with gs.Handle(provider="reference"):
        assert_all_identical(gs.grouped_matmul([p, q], [p, q], out=[q, p]), expected)


def test_overlap_is_found_in_a_long_list_of_outs():
    lists, wide = [[whole_numbers(3, 3)] * 40] * 2, unwritten(3, 120)
    out = np.split(wide, 40, axis=1)
    with pytest.raises(ValueError, match="overlap each other"):
        gs.grouped_matmul(*lists, out=[*out[:-1], wide[:, 1:4]])
    assert np.isnan(wide).all()
    assert_all_identical(gs.grouped_matmul(*lists, out=out), map(np.matmul, *lists))
