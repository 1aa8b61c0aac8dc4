"""`cumsum` and `segment_sum` against NumPy, under both methods."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.scans.oracles import expected, ragged_ends
from tests.support import assert_identical, normal, slow, whole_numbers

each_method = pytest.mark.parametrize("method", ["simd", "matmul"])
LONG = 50_021  # several chunks, and a short one


def check(x, axis=None, method="auto", forms=("totals", "forward", "back"), **cut):
    options = {"totals": {}, "forward": {}, "back": {"exclusive": True, "reverse": True}}
    for form in forms:
        wanted = expected(x, axis, totals=form == "totals", **options[form], **cut)
        out = fenced(np.full(wanted.shape, 77, wanted.dtype))
        scan = gs.segment_sum if form == "totals" else gs.cumsum
        assert scan(x, axis, method=method, out=out, **options[form], **cut) is out
        assert_identical(out, wanted)


@each_method
@pytest.mark.parametrize("size", [None, 1, 3, 4, 16, 17, 48, 256, 257, 4096, 16_384, 20_000])
@pytest.mark.sweep(3)
def test_fixed_segments(size, method):
    for length in (2, 15, 16, 273, LONG):
        if size is None or size > 16 or length > 16:
            check(fenced(whole_numbers(length)), method=method, segment_size=size)


@pytest.mark.parametrize("size", [5, 23, *slow(*sorted({*range(2, 66), 127, 128, 129} - {5, 23}))])
def test_short_segments_of_every_size(size):
    """Each may read its neighbours, of which nothing must show."""
    for length in (64 * size, 96 * size + 1, LONG):
        x = whole_numbers(length)
        x[[17 * size, 20 * size - 1, -size - 1]] = np.nan, np.inf, -np.inf
        with np.errstate(invalid="ignore"):
            check(fenced(x), segment_size=size)
    x, wanted = whole_numbers(LONG), expected(whole_numbers(LONG), segment_size=size)
    assert_identical(gs.cumsum(x, segment_size=size, out=x), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "?"])
@pytest.mark.parametrize("size", [3, 11, 50])
def test_short_segments_of_other_dtypes_and_strides(dtype, size):
    x = whole_numbers(3, 9000, dtype=dtype)[:, 1:]
    for view in (x, x[:, ::2], np.broadcast_to(x[0, 0], 9000)):
        check(view, -1, forms=["totals", "back"], segment_size=size)


@each_method
@pytest.mark.parametrize("mean", [1, 40, 20_000])
def test_ragged_segments(mean, method):
    check(fenced(whole_numbers(LONG)), method=method, ends=fenced(ragged_ends(LONG, mean)))
    check(whole_numbers(40_000), method=method, ends=np.array([16_384] * 3 + [32_768, 40_000]))


@pytest.mark.parametrize("length", [127, 128, 129, 384, 16_384 + 128])
def test_runs_that_reach_the_end_of_a_line(length):
    check(fenced(whole_numbers(length)), ends=fenced(ragged_ends(length, 30)))


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "?"])
def test_ragged_segments_of_other_dtypes(dtype):
    check(whole_numbers(700).astype(dtype), forms=["back"], ends=ragged_ends(700, 30))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_directions_in_place(exclusive, reverse):
    for cut in ({}, {"segment_size": 5}, {"ends": ragged_ends(LONG, 900)}):
        x, options = whole_numbers(LONG), {"exclusive": exclusive, "reverse": reverse, **cut}
        wanted = expected(x, **options)
        with gs.Handle(workspace_limit=1000):
            gs.cumsum(x, out=x, **options)
        assert_identical(x, wanted)


def test_an_out_that_overlaps_otherwise():
    x = whole_numbers(1000)
    wanted = expected(x[:-1])
    assert_identical(gs.cumsum(x[:-1], out=x[1:]), wanted)
    ends = np.arange(1, 101)
    assert_identical(gs.cumsum(ends, ends=ends, out=ends), np.arange(1, 101))


@each_method
@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u2", "i4", "u8", "f2", ml_dtypes.bfloat16, "f8", "c8"]
)
def test_dtypes(dtype, method):
    check(
        whole_numbers(700, dtype=dtype),
        method=method,
        forms=["totals", "forward"],
        segment_size=300,
    )


def test_out_dtype():
    big = np.full(40, 2**30, np.int32)
    assert gs.cumsum(big)[-1] == 40 * 2**30
    assert_identical(gs.cumsum(big, out_dtype=np.int32), big.cumsum(dtype=np.int32))
    assert_identical(gs.cumsum(big, out_dtype=np.float64), big.cumsum(dtype=np.float64))
    assert gs.cumsum(np.array([2**53 + 1, 2]))[-1] == 2**53 + 3
    assert gs.segment_sum(np.ones(70_000, np.float16), out_dtype=np.float32) == 70_000


@settings(max_examples=40)
@given(st.data())
def test_any_axis_and_layout(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 18, 33]), min_size=1, max_size=3))
    steps = [data.draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    x = whole_numbers(*(n * abs(step) for n, step in zip(shape, steps, strict=True)))
    x = x[tuple(slice(None, None, step) for step in steps)]
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    axis = data.draw(st.none() | st.integers(-x.ndim, x.ndim - 1))
    length = x.size if axis is None else x.shape[axis]
    cuts = [{}, {"segment_size": 2}, {"segment_size": 17}, {"ends": ragged_ends(length, 4)}]
    forms = [data.draw(st.sampled_from(["totals", "forward", "back"]))]
    method = data.draw(st.sampled_from(["auto", "auto", "matmul"]))
    check(x, axis, method, forms, **data.draw(st.sampled_from(cuts)))


@pytest.mark.parametrize("shape", [(9000, 3), (70, 1100), (40, 3, 12_000), (3, 20_000)])
def test_lines_that_threads_share(shape):
    for axis in (0, -1):
        check(whole_numbers(*shape), axis)
        check(whole_numbers(*shape), axis, ends=ragged_ends(shape[axis], 1 + shape[axis] // 5))


def test_a_broadcast_input():
    for axis in (0, 1):
        check(np.broadcast_to(whole_numbers(21), (35, 21)), axis)
    check(np.broadcast_to(np.float32(2), 100), segment_size=3)


def test_nothing_to_add():
    assert_identical(gs.cumsum(np.ones((0, 3), np.int8), 0), np.ones((0, 3), np.int64))
    assert_identical(gs.segment_sum(np.ones(0), ends=[0, 0]), np.zeros(2))
    assert_identical(gs.segment_sum(np.ones(0), segment_size=4), np.zeros(0))
    assert_identical(gs.cumsum(3.0), np.array([3.0]))
    assert_identical(gs.segment_sum([5.0], ends=[0, 1, 1]), np.array([0, 5.0, 0]))


@each_method
def test_totals_are_carried_wide(method):
    assert gs.cumsum(np.ones(6000, np.float16), method=method)[-1] == 6000
    ones = np.ones(2**25, np.float32)
    assert gs.segment_sum(ones, method=method) == 2**25
    assert gs.cumsum(ones, method=method, out=ones)[-1] == 2**25
    assert gs.cumsum(np.ones((6000, 2), np.float16), 0, method=method)[-1, 0] == 6000


@each_method
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("size", [2, 16, 100, 20_000])
@pytest.mark.sweep(3)
def test_a_wild_value_reaches_only_the_rest_of_its_segment(value, size, method):
    x = np.ones(LONG, np.float32)
    x[[0, 37, 16_500, LONG - 2]] = value
    check(x, method=method, segment_size=size)
    check(x, method=method, forms=["forward"], ends=np.r_[size:LONG:size, LONG])


@each_method
def test_the_bits_do_not_depend_on_the_threads(method):
    x = normal(400_000, dtype=np.float64)
    results = []
    for threads in (1, 2, 7):
        with gs.Handle(threads=threads):
            results.append([gs.cumsum(x, method=method), gs.cumsum(x.reshape(-1, 20), 0)])
    for found in results[1:]:
        for one, other in zip(found, results[0], strict=True):
            assert_identical(one, other)
    np.testing.assert_allclose(results[0][0], x.cumsum(), atol=1e-9)


def test_float32_sums_are_rounded_once():
    x = abs(normal(LONG))
    assert_identical(gs.cumsum(x), x.cumsum(dtype=np.float64).astype(np.float32))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"segment_size": 0}, ValueError, "segment_size is 0"),
        ({"segment_size": 2.0}, TypeError, "segment_size must be an integer"),
        ({"ends": [4, 2, 6]}, ValueError, r"ends\[1\] is 2"),
        ({"ends": [2, 5]}, ValueError, r"ends\[1\] is 5"),
        ({"ends": [2, 7]}, ValueError, r"ends\[1\] is 7"),
        ({"ends": [6], "segment_size": 2}, ValueError, "not both"),
        ({"method": "fast"}, ValueError, "method is 'fast'"),
        ({"axis": 1}, np.exceptions.AxisError, "axis 1"),
        ({"out_dtype": np.int32}, TypeError, "cannot be stored as int32"),
        ({"out": np.ones(7)}, ValueError, r"`out` has shape \(7,\)"),
        ({"size": 2}, TypeError, "unexpected keyword argument 'size'"),
    ],
)
@pytest.mark.parametrize("scan", [gs.cumsum, gs.segment_sum])
def test_bad_input(scan, options, error, message):
    with pytest.raises(error, match=message):
        scan(np.ones(6), **options)


def test_ends_are_checked_on_every_call():
    x, ends = np.ones(6), np.array([2, 6])
    gs.cumsum(x, ends=ends)
    ends[0] = 9
    with pytest.raises(ValueError, match=r"ends\[1\] is 6"):
        gs.cumsum(x, ends=ends)


@pytest.mark.parametrize("offset", [0, 1])
def test_results_too_large_for_the_cache(offset):
    x = whole_numbers(2**23 + 40)
    out = np.empty(len(x) + offset, np.float32)[offset:]
    for options in (
        {"reverse": True},
        {"segment_size": 4096},
        {"segment_size": 23},
        {"ends": ragged_ends(len(x), 900)},
    ):
        assert_identical(gs.cumsum(x, out=out, **options), expected(x, **options))
    lines = x[: 2**23].reshape(-1, 2048)
    assert_identical(gs.cumsum(lines, 0), lines.cumsum(0))
