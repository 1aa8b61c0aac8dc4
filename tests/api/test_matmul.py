import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from tests.api.layouts import LAYOUTS, at_offset, unwritten
from tests.support import assert_identical, normal, whole_numbers

BF16 = ml_dtypes.bfloat16
P, Q = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])

sizes = st.sampled_from([2, 0, 1, 3, 5, 7, 15, 17, 33, 70])
layouts = st.sampled_from(list(LAYOUTS))
one_row_and_many = pytest.mark.parametrize("rows", [1, 13])


@st.composite
def operand_shapes(draw):
    m, k, n = draw(sizes), draw(sizes), draw(sizes)
    batch = draw(st.lists(st.integers(1, 3), max_size=3))

    def shape(*matrix):
        if draw(st.integers(0, 5)) == 5:
            return (k,)
        own = batch[draw(st.integers(0, len(batch))) :]
        return (*(draw(st.sampled_from([size, 1])) for size in own), *matrix)

    return shape(m, k), shape(k, n)


@settings(max_examples=50)
@given(
    operand_shapes(), layouts, layouts, st.none() | layouts, st.sampled_from("fd"), st.booleans()
)
def test_any_shapes_and_layouts_match_numpy(shapes, a_layout, b_layout, out_layout, dtype, packs):
    a, b = (whole_numbers(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes))
    expected = a @ b
    out = out_layout and LAYOUTS[out_layout](unwritten(*expected.shape, dtype=dtype))
    right = LAYOUTS[b_layout](b)
    right = gs.pack(right) if packs and b.ndim > 1 else right

    result = gs.matmul(LAYOUTS[a_layout](a), right, out=out)

    assert out is None or result is out
    assert_identical(result if out is None else out.astype(dtype), expected)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 70, 1), (2, 70, 2), (2, 2101, 5), (50, 67, 3)])
@pytest.mark.parametrize(
    ("layout", "dtype"), [("reversed", "f4"), ("strided", "f8"), ("plain", "f2")]
)
def test_thin_deep_products_of_operands_that_need_copying(m, k, n, layout, dtype):
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    assert_identical(gs.matmul(LAYOUTS[layout](a), LAYOUTS[layout](b)), a @ b)


@one_row_and_many
def test_repeated_calls_tell_layouts_and_dtypes_apart(rows):
    variants = [*LAYOUTS.values(), lambda x: x.astype(np.int32), lambda x: x.astype(np.uint32)]
    for seed in range(3):
        a, b = abs(whole_numbers(rows, 9, seed=seed)), abs(whole_numbers(9, 9, seed=seed))
        for variant in variants:
            assert_identical(gs.matmul(variant(a), variant(b)), variant(a) @ variant(b))


def test_each_call_returns_a_new_array():
    results = [gs.matmul(P * scale, Q) for scale in (1, 2, 3)]
    assert [result[0, 0] for result in results] == [19, 38, 57]
    assert all(result.flags.writeable and result.flags.c_contiguous for result in results)


def test_two_vectors_give_a_scalar():
    for _ in range(2):
        result = gs.matmul(P[0], Q[0])
        assert (type(result), result) == (np.float32, 17)


def test_nested_lists_are_arrays():
    assert_identical(gs.matmul([[1.0, 2.0]], ((3,), (4,))), np.array([[11.0]]))


@one_row_and_many
def test_broadcast_operands(rows):
    a = np.broadcast_to(whole_numbers(rows, 1), (3, rows, 9))
    b = np.broadcast_to(whole_numbers(19), (3, 9, 19))
    assert_identical(gs.matmul(a, b), a @ b)


def test_reversed_operand():
    assert gs.matmul(P[::-1, ::-1], Q).tolist() == [[41, 48], [17, 20]]


@one_row_and_many
def test_read_only_memory_map(rows, tmp_path):
    a, b = whole_numbers(rows, 9), whole_numbers(9, 19)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    result = gs.matmul(*(np.load(tmp_path / name, mmap_mode="r") for name in ("a.npy", "b.npy")))
    assert type(result) is np.ndarray
    assert_identical(result, a @ b)


def test_rows_far_apart(tmp_path):
    file = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(3, 2**30))
    far, out = file[:, :3], file[:, 8:11]
    far[...] = near = whole_numbers(3, 3)
    assert_identical(gs.matmul(far[2:], far), near[2:] @ near)
    assert_identical(gs.matmul(far.T, far), near.T @ near)
    assert_identical(np.array(gs.gemm(far, far, far, out=out)), near @ near + near)
    (tmp_path / "sparse").unlink()


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("f4", "f8", "f8"),
        ("f8", "f4", "f8"),
        ("i4", "f4", "f8"),
        ("f4", "i1", "f4"),
        ("i1", "i1", "i4"),
        ("u1", "u1", "i4"),
        ("i2", "i2", "i2"),
        ("u4", "u4", "u4"),
        ("i8", "u8", "f8"),
        ("?", "?", "?"),
        ("?", "i1", "i1"),
        ("u1", "?", "u1"),
        ("f2", "f2", "f2"),
        (BF16, BF16, BF16),
        ("f2", BF16, "f4"),
    ],
)
@pytest.mark.parametrize(("rows", "prepare"), [(1, np.asarray), (13, gs.pack)])
@pytest.mark.sweep(2)
def test_dtypes(left, right, result, rows, prepare):
    a, b = whole_numbers(rows, 21, dtype=left), whole_numbers(21, 35, dtype=right)
    b[:, ::3] = 0
    expected = (a.astype(float) @ b.astype(float)).astype(result)
    assert_identical(gs.matmul(a, prepare(b)), expected)


@one_row_and_many
@pytest.mark.parametrize(
    ("left", "right", "depth", "expected"),
    [
        pytest.param(np.uint8(250), np.int8(120), 64, np.int32(1920000), id="no saturation"),
        pytest.param(np.int8(-128), np.int8(-128), 64, np.int32(1048576), id="lowest int8"),
        pytest.param(np.int64(2**53 + 1), np.int64(1), 1, np.int64(2**53 + 1), id="wide integer"),
        pytest.param(np.True_, np.True_, 256, np.True_, id="many truths"),
        pytest.param(BF16(1), BF16(1), 2048, BF16(2048), id="half sum"),
        pytest.param(np.float32(1e-39), np.float32(2), 1, np.float32(1e-39) * 2, id="subnormal"),
    ],
)
def test_sums_lose_nothing(rows, left, right, depth, expected):
    result = gs.matmul(np.full((rows, depth), left), np.full((depth, 2), right))
    assert result.tobytes() == np.full((rows, 2), expected).tobytes()
    assert result.dtype == expected.dtype
    assert np.float32(1e-39) * np.float32(2) > 0


@one_row_and_many
@pytest.mark.parametrize("columns", [2, 19])
def test_nan_and_infinity_stay_in_their_row_and_column(rows, columns):
    a, b = whole_numbers(rows + 1, 67), whole_numbers(67, columns)
    a[-1, 0], a[0, -1], b[-1, -1] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(axis=1)
    assert_identical(gs.matmul(a[:-1], b), expected[:-1])
    assert_identical(gs.matmul(a, b), expected)


@pytest.mark.parametrize(
    ("a", "b"), [((2, 0), (0, 3)), ((0, 2), (2, 3)), ((0, 2, 3), (3, 4)), ((0,), (0,))]
)
def test_empty_sizes(a, b):
    for _ in range(2):
        assert_identical(gs.matmul(np.ones(a), np.ones(b)), np.ones(a) @ np.ones(b))


def test_a_wider_result_is_summed_wide():
    a, b = np.float32([[2**24, 1, 1]]), np.ones((3, 1), np.float32)
    assert_identical(gs.matmul(a, b, out_dtype=np.float64), np.array([[2.0**24 + 2]]))
    big = np.int32([[2**30]])
    assert_identical(gs.matmul(big, big, out=np.zeros((1, 1), np.int64)), np.int64([[2**60]]))


def test_a_narrower_result_is_rounded_once():
    a, b = np.float32([[2048, 1, 1]]), np.ones((3, 1), np.float32)
    assert_identical(gs.matmul(a, b, out_dtype="float16"), np.float16([[2050]]))


@one_row_and_many
def test_cells_between_those_of_out_are_untouched(rows):
    a, b = whole_numbers(rows, 9), whole_numbers(9, 19)
    for cells in (np.s_[1:-1:2, -2:0:-2], np.s_[1 : rows + 1, 1:20]):
        canvas, expected = unwritten(2, 2 * rows + 1, 39)
        expected[cells] = a @ b
        gs.matmul(a, b, out=canvas[cells])
        assert_identical(canvas, expected)


@pytest.mark.parametrize(
    "pick",
    [
        pytest.param(lambda a, b: (a[1:], b, a[1:]), id="a"),
        pytest.param(lambda a, b: (a[1:], b, b), id="b"),
        pytest.param(lambda a, b: (a[1:], b, b.T), id="transpose"),
        pytest.param(lambda a, b: (b, b, b), id="both"),
        pytest.param(lambda a, b: (a[:-1], b, a[1:]), id="shifted"),
        pytest.param(lambda a, b: (a[:1], b, a[:1]), id="one row"),
        pytest.param(lambda a, b: (a[:1], b, b[:1]), id="one row into b"),
    ],
)
def test_out_may_overlap_an_operand(pick):
    a, b, out = pick(whole_numbers(71, 70), whole_numbers(70, 70))
    gs.matmul(a, b, out=np.empty_like(out))
    expected = a @ b
    assert_identical(gs.matmul(a, b, out=out), expected)


@pytest.mark.parametrize(("m", "k", "n"), [(150, 700, 130), (1, 1100, 900), (700, 900, 2)])
def test_bits_depend_on_neither_threads_nor_alignment_nor_workspace(m, k, n):
    a, b = normal(m, k), normal(k, n)
    with gs.Handle(threads=1) as handle:
        expected = gs.matmul(a, b)
    np.testing.assert_allclose(expected, a.astype(float) @ b, atol=1e-3)
    for threads in (2, 5):
        with gs.Handle(threads=threads):
            assert_identical(gs.matmul(a, b), expected)
    for offset in (0, 1, 4, 32):
        assert_identical(gs.matmul(at_offset(a, offset), at_offset(b, offset)), expected)
    limit = max(handle.last_operation.workspace_bytes // 2, 40_000)
    with gs.Handle(threads=3, workspace_limit=limit) as limited:
        assert_identical(gs.matmul(a, b), expected)
    assert limited.last_operation.workspace_bytes <= limit


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((2, 3), (4, 5), r"\(2, 3\) and \(4, 5\).*3 and 4 differ"),
        ((2, 1), (3,), "1 and 3 differ"),
        ((2, 3, 4), (3, 4, 5), "batches"),
        ((), (2, 2), "scalars"),
    ],
)
def test_bad_shapes(a, b, message):
    with pytest.raises(ValueError, match=message):
        gs.matmul(np.ones(a), np.ones(b))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.ma.masked_less(P, 2), "masked"),
        (scipy.sparse.csr_array(P), "sparse"),
        (P.astype(object), "object"),
        (P.astype("U1"), "U1"),
        (np.zeros((2, 2), "m8[s]"), "timedelta"),
        (np.zeros((2, 2), "V4"), "V4"),
    ],
)
def test_look_alikes_are_refused(bad, message):
    for _ in range(2):
        gs.matmul(P, Q)
    for call in (
        lambda: gs.matmul(bad, Q),
        lambda: gs.matmul(P, bad),
        lambda: gs.gemm(P, Q, bad),
        lambda: gs.fuse(lambda a, b: a @ b)(P, bad),
        lambda: gs.pack(bad),
        lambda: gs.relu(bad),
    ):
        with pytest.raises(TypeError, match=message):
            call()


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (read_only, ValueError, "read-only"),
        (lambda x: np.broadcast_to(x[0], (2, 2)), ValueError, "broadcast"),
        (lambda x: np.ndarray((2, 2), x.dtype, x, strides=(4, 4)), ValueError, "overlaps itself"),
        (lambda x: x[:1], ValueError, r"shape \(1, 2\).*\(2, 2\)"),
        (lambda x: x.view(np.int32), TypeError, "float32.*int32"),
        (np.ma.asarray, TypeError, "masked"),
        (np.ndarray.tolist, TypeError, "list"),
    ],
)
def test_a_bad_out_is_left_unwritten(spoil, error, message):
    gs.matmul(P, Q, out=unwritten(2, 2))
    memory = unwritten(2, 2)
    with pytest.raises(error, match=message):
        gs.matmul(P, Q, out=spoil(memory))
    assert np.isnan(memory).all()


def test_out_and_out_dtype_must_agree():
    with pytest.raises(TypeError, match=r"float32.*float64"):
        gs.matmul(P, Q, out=unwritten(2, 2), out_dtype=np.float64)
