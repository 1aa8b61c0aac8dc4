"""Products, extremes, `logcumsumexp` and `linear_scan` against their sequential loops."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.graph import scans
from gemmsmith.graph.scans import Scan
from gemmsmith.graph.traced import Traced
from tests.cpu.memory import fenced
from tests.scans.loops import (
    OPERATORS,
    check,
    check_at_random,
    cut_by,
    looped,
    operands,
    wild_cases,
)
from tests.support import assert_identical, slow, whole_numbers

LONG = 35_021  # several chunks, and a short one
WILD = wild_cases(LONG)


@pytest.mark.parametrize("reverse", [True, *slow(False)])
@pytest.mark.parametrize("name", OPERATORS)
def test_long_segments(name, reverse):
    for size in (None, 20_000):
        check(name, *operands(name, LONG), place=fenced, reverse=reverse, segment_size=size)


@pytest.mark.parametrize("name", ["linear_scan", *slow(*OPERATORS[:-1])])
@pytest.mark.parametrize("reverse", [False, *slow(True)])
def test_short_and_ragged_segments(name, reverse):
    start = {"initial": 2.0} if name == "linear_scan" else {}
    for length in (2, 255, 257, 8300):
        for size in (1, 2, 17, 64, 127, 129, 3000, "ragged"):
            options = {"reverse": reverse, **start, **cut_by(size, length)}
            check(name, *operands(name, length), place=fenced, **options)


@pytest.mark.parametrize("name", ["linear_scan", *slow(*OPERATORS[:-1])])
@pytest.mark.parametrize("shape", [(2000, 19), *slow((40, 3, 300), (300, 5, 7), (33, 17_000))])
def test_any_axis(name, shape):
    arrays = [x[..., 1:] for x in operands(name, *shape)]
    for axis in range(len(shape)):
        lines = np.delete(arrays[0].shape, axis)
        start = {"initial": whole_numbers(*lines)} if name == "linear_scan" else {}
        check(name, *arrays, axis=axis, **start)


@pytest.mark.parametrize("case", WILD)
def test_wild_values_give_what_the_loop_gives(case):
    name, arrays, options = WILD[case]
    check(name, *arrays, **options)
    check(name, *(np.stack([x, x[::-1]], 1) for x in arrays), axis=0, **options)


@pytest.mark.parametrize("name", ["logcumsumexp", "cummax", *slow("cummin")])
def test_infinities_and_nan_reach_only_the_rest_of_their_segment(name):
    (x,) = operands(name, LONG)
    x[-17_000:], x[[2000, 2100, 21_000, 100]] = -np.inf, [np.inf, np.inf, np.nan, 1e30]
    check(name, x, reverse=True, segment_size=20_000)


def test_float32_products_are_carried_wide():
    x = np.array([1e30, 1e30, 1e-30, 1e-30, 1e-30, 1e-30, 1e30], np.float32)
    np.testing.assert_allclose(gs.cumprod(x), [1e30, np.inf, 1e30, 1, 1e-30, 0, 1e-30], 1e-6)


@pytest.mark.parametrize(
    "dtype", ["i1", *slow("?", "u2", "i4", "u8", "i8", "f2", ml_dtypes.bfloat16, "f8")], ids=str
)
def test_dtypes(dtype):
    x = whole_numbers(LONG, dtype=dtype)
    check("cummax", x, segment_size=20_000)
    if dtype != "i1":
        check("cummin", x, reverse=True, segment_size=3)
        check("cumprod", x, segment_size=5)


@pytest.mark.slow
def test_whole_numbers_are_exact_and_wrap():
    odd, terms = 2 * whole_numbers(LONG, dtype=np.int64) + 1, np.arange(LONG)
    check("cumprod", odd)
    assert_identical(gs.linear_scan(odd, terms), _by_reference(gs.linear_scan, odd, terms))
    assert gs.linear_scan(10, np.array([1, 2, 3], np.int8)).tolist() == [1, 12, 123]
    assert gs.cummax(np.array([1, 2**63 + 1, 2], np.uint64))[-1] == 2**63 + 1
    assert gs.cummax([127, 128, 0], out_dtype=np.int8).tolist() == [127, -128, -128]
    lowest = np.array([-448, -3, -5], ml_dtypes.float8_e4m3fn)
    assert_identical(gs.cummax(lowest), lowest[[0, 1, 1]])


def _by_reference(function, *args, **kwargs):
    with gs.Handle(provider="reference"):
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("a", "b", "initial", "dtype"),
    [
        (0.5, np.ones(3, "f2"), 2.0, "f2"),
        (np.ones(3, "?"), np.ones(3, "f4"), None, "f4"),
        (0.5, np.ones(3, "i4"), None, "f8"),
        (np.ones(3, "?"), np.ones(3, "?"), None, "i8"),
        (np.ones(3, "f4"), 1, np.float64(1), "f8"),
    ],
)
def test_the_dtype_of_a_linear_scan(a, b, initial, dtype):
    assert _by_reference(gs.linear_scan, a, b, initial=initial).dtype == dtype


@pytest.mark.parametrize("cut", [{"ends": [2, 2, 7]}, *slow({"segment_size": 3})], ids=str)
def test_an_initial_state_for_each_segment(cut):
    (a, b), initial = operands("linear_scan", 2, 7), whole_numbers(2, 3)
    found = gs.linear_scan(a, b, initial=initial, reverse=True, **cut)
    for number, part in enumerate(np.split(range(7), cut.get("ends", [3, 6])[:2])):
        if part.size:
            start = initial[:, number]
            wanted = looped("linear_scan", a[:, part], b[:, part], reverse=True, initial=start)
            np.testing.assert_allclose(found[:, part], wanted, rtol=1e-6)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_reference_provider(name):
    with gs.Handle(provider="reference"):
        check(name, *operands(name, 3, 300), reverse=True, **cut_by("ragged", 300))
        check(name, *operands(name, 3, 1))
        assert getattr(gs, name)(*operands(name, 0, 3), 0).shape == (0, 3)


def test_in_place_and_with_any_number_of_threads():
    name, (x,), _ = WILD["cumprod only a part overflows"]
    x = x * operands(name, LONG)[0]
    results = []
    for threads in (1, 2, 7):
        with gs.Handle(threads=threads):
            results.append(gs.cumprod(out := x.copy(), out=out))
        assert_identical(results[-1], results[0])
    np.testing.assert_allclose(results[0], x.cumprod(), rtol=1e-10)


SPELLINGS = [
    lambda z: z.cumprod(1),
    lambda z: np.cumprod(z[:2, :4], dtype=np.float64),
    lambda z: np.cumulative_prod(z, axis=0),
    lambda z: np.multiply.accumulate(z > 0),
    lambda z: z - np.maximum.accumulate(z, 1),
    lambda z: np.minimum.accumulate(z.astype(np.int16)),
    lambda z: np.logaddexp.accumulate(z, -1),
    lambda z: np.logical_or.accumulate(z > 3, 1) & np.logical_and.accumulate(z),
]


@pytest.mark.parametrize("function", SPELLINGS)
@pytest.mark.parametrize("provider", ["reference", *slow("native")])
def test_numpys_spellings(function, provider):
    a, b = whole_numbers(5, 3), whole_numbers(3, 9)
    with gs.Handle(provider=provider):
        found, wanted = gs.fuse(lambda a, b: function(a @ b))(a, b), function(a @ b)
    assert found.dtype == wanted.dtype
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)


def test_only_sums_join_a_products_epilogue():
    a, b = whole_numbers(5, 3), whole_numbers(3, 9)
    plan = str(gs.fuse(lambda a, b: gs.linear_scan(0.5, a @ b)).plan(a, b))
    assert "2 kernels" in plan and "linear_scan, 1 x 45, in segments of 9" in plan


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gs.cumprod(x * 1j), gs.FusionError, "cumprod of complex values"),
        (lambda x: gs.linear_scan(1j, x), gs.FusionError, "linear_scan of complex values"),
        (lambda x: gs.cummax(x, out_dtype=int), TypeError, "cannot be stored as int64"),
        (lambda x: gs.logcumsumexp([1, 2], out_dtype=int), TypeError, "cannot be stored"),
        (lambda x: gs.cummin(x, exclusive=True), TypeError, r"cummin\(\) got an unexpected"),
        (lambda x: gs.linear_scan(x, x.T), ValueError, "cannot be broadcast"),
        (lambda x: gs.linear_scan(x, x, initial=x[0]), ValueError, r"`initial` has shape \(6,\)"),
        (lambda x: gs.linear_scan(x, x, initial=x), ValueError, r"to \(2, 1\) for one for each"),
        (lambda x: gs.linear_scan(x, "b"), TypeError, "`b`"),
        (lambda x: gs.linear_scan(1, 2), np.exceptions.AxisError, "axis -1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 6)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_layouts_and_segments(seed):
    check_at_random(seed, [1, 2, 5, 70], [3, 130, 900, 20_000])


@pytest.mark.parametrize("size", [131, 7, "ragged"])
@pytest.mark.parametrize("name", ["cumprod", "linear_scan"])
@pytest.mark.sweep(3)
def test_parts_that_overflow_beside_the_ends_of_segments(name, size):
    """Most vectors fail their check, and go by the loop."""
    a = np.resize([1e-200, 1e200, 1e200, 1e-200, -1, 1], 40_003 if size != 7 else 300)
    others, options = ([np.zeros_like(a)], {"initial": 3.0}) if name == "linear_scan" else ([], {})
    check(name, a, *others, **options, **cut_by(size, len(a)))


@pytest.mark.parametrize("size", [300, *slow(None)])
@pytest.mark.parametrize("name", ["logcumsumexp", "cumprod", *slow("cummax")])
def test_the_exclusive_scans_that_gradients_take(name, size):
    how = Scan(exclusive=True, size=size or 0, operator=name)
    scan = gs.fuse(lambda x: Traced(scans.scan(x.node, 0, None, None, how)))
    (x,) = operands(name, 900, dtype=np.float64)
    x[63:67] = 1e-200, 1e200, 1e200, 1e-200  # a run of them overflows, and the loop does not
    wanted = np.roll(looped(name, x, segment_size=size), 1)
    wanted[:: size or len(x)] = 1 if name == "cumprod" else -np.inf
    np.testing.assert_allclose(scan(x), wanted, rtol=1e-9)
