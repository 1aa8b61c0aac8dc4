"""Groups that are ragged parts of one array."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import LAYOUTS, unwritten
from tests.backend.test_plan import compiled
from tests.support import assert_identical, normal, whole_numbers

ENDS = np.array([0, 13, 13, 14, 41, 41])
FORMS = ["M", "N", "K"]


def by_slices(a, b, *, ends):
    """`grouped_matmul` in plain NumPy."""
    parts = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))))
    if b.ndim == 3:
        return np.concatenate([a[part] @ b[g] for g, part in parts])
    if a.ndim == 3:
        return np.concatenate([a[g] @ b[:, part] for g, part in parts], axis=1)
    return np.stack([a[:, part] @ b[part] for _, part in parts])


def repeated(values, ends, axis=0):
    return np.repeat(values, np.diff(ends, prepend=0), axis)


def operands(form, ends=ENDS, sizes=(9, 19), dtype=np.float32, make=whole_numbers):
    groups, length, (p, q) = len(ends), int(ends[-1]), sizes
    left, right = {
        "M": ((length, p), (groups, p, q)),
        "N": ((groups, q, p), (p, length)),
        "K": ((p, length), (length, q)),
    }[form]
    return make(*left, dtype=dtype), make(*right, dtype=dtype, seed=1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ends", [ENDS, [5], [1], [0, 1, 1], [0, 0], [1, 2, 3]], ids=str)
@pytest.mark.sweep(2)
def test_each_form(form, ends):
    for sizes in [(9, 19), (1, 1), (0, 3), (3, 0)]:
        a, b = operands(form, ends, sizes)
        assert_identical(gs.grouped_matmul(a, b, ends=ends), by_slices(a, b, ends=ends))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["transposed", "strided", "reversed", "big-endian"])
def test_layouts_of_operands_ends_and_out(form, layout):
    lay, (a, b) = LAYOUTS[layout], operands(form)
    expected = by_slices(a, b, ends=ENDS)
    out = lay(unwritten(*expected.shape))
    gs.grouped_matmul(lay(a), lay(b), ends=lay(ENDS), out=out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("form", ["M", "K"])
@pytest.mark.parametrize(
    ("dtype", "result"),
    [(ml_dtypes.bfloat16,) * 2, (np.int8, np.int32), (np.complex64,) * 2, (np.float32,) * 2],
)
def test_dtypes_plain_and_packed(form, dtype, result):
    a, b = operands(form, dtype=dtype)
    wide = np.complex64 if dtype is np.complex64 else np.float32
    if wide is np.complex64:
        a, b = a * (1 + 2j), b * (2 - 1j)
    expected = by_slices(a.astype(wide), b.astype(wide), ends=ENDS).astype(result)
    assert_identical(gs.grouped_matmul(a, b, ends=ENDS), expected)
    assert_identical(gs.grouped_matmul(a, gs.pack(b), ends=ENDS), expected)


def test_unsigned_ends_with_the_top_bit_set():
    ends = np.array([130, 200], np.uint8)
    a, b = operands("M", ends)
    assert_identical(gs.grouped_matmul(a, b, ends=ends), by_slices(a, b, ends=ends))


EPILOGUES = {
    "bias": lambda mm, each, x, w, v, e: np.maximum(mm(x, w, ends=e) + each(v, e), 0),
    "scale": lambda mm, each, x, w, v, e: mm(x, w, ends=e) * each(v[:, 0], e)[:, None],
    "gated": lambda mm, each, x, w, v, e: mm(x, w, ends=e) * mm(x, w[::-1], ends=e),
    "chain": lambda mm, each, x, w, v, e: mm(abs(mm(x, w, ends=e)), w.mT, ends=e),
    "shared expert": lambda mm, each, x, w, v, e: mm(x, w, ends=e) + x @ w[1],
    "plain product": lambda mm, each, x, w, v, e: x @ w[1] + each(v, e),
    "other ends": lambda mm, each, x, w, v, e: mm(x, w, ends=e) + each(v[1:], e[1:]),
    "by columns": lambda mm, each, x, w, v, e: mm(w.mT, x.T, ends=e) + each(v.T, e, 1),
    "gradient": lambda mm, each, x, w, v, e: w - 2 * mm(x.T, each(v, e), ends=e),
    "row maxima": lambda mm, each, x, w, v, e: (mm(x, w, ends=e) + each(v, e)).argmax(axis=1),
    "column sums": lambda mm, each, x, w, v, e: (mm(x, w, ends=e) + each(v, e)).sum(axis=0),
    "column minima": lambda mm, each, x, w, v, e: mm(x, w, ends=e).argmin(axis=0),
    "alone": lambda mm, each, x, w, v, e: each(w, e),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_follow_new_routing_without_compiling(name):
    function, routings = EPILOGUES[name], [[0, 13, 13, 590, 600], [600] * 5, [1, 2, 3, 299, 600]]
    fused = gs.fuse(lambda *args: function(gs.grouped_matmul, gs.per_group, *args))
    args, counts = (*operands("M", routings[0]), whole_numbers(5, 19)), set()
    for ends in map(np.array, routings):
        assert_identical(fused(*args, ends), function(by_slices, repeated, *args, ends))
        counts.add(len(compiled()))
    assert len(counts) == 1


def test_per_group_is_not_stored():
    ends = np.array([1000, 4000])
    fused = gs.fuse(lambda x, w, v, e: gs.grouped_matmul(x, w, ends=e) + gs.per_group(v, e))
    with gs.Handle(threads=1):
        plan = fused.plan(*operands("M", ends, (8, 512)), whole_numbers(2, 512), ends)
    assert plan.workspace_bytes < 4000 * 512


def test_the_length_of_per_group_follows_its_ends():
    values = whole_numbers(3, 2)
    for ends in np.array([[1, 1, 4], [2, 3, 7], [0, 0, 0], [0, 4, 4]]):
        assert_identical(gs.per_group(values, ends), repeated(values, ends))


@pytest.mark.parametrize("form", FORMS)
def test_threads_keep_the_bits(form):
    ends = np.array([3, 3, 500, 507, 700])
    a, b = operands(form, ends, (150, 130), make=normal)
    fused = gs.fuse(lambda a, b, e: (y := gs.grouped_matmul(a, b, ends=e), y.sum(axis=-2)))
    with gs.Handle(threads=1):
        expected = fused(a, b, ends)
    with gs.Handle(threads=3):
        for found, wanted in zip(fused(a, b, ends), expected, strict=True):
            assert_identical(found, wanted)


def test_a_rows_bits_do_not_depend_on_the_routing_of_packed_experts():
    x, w = normal(60, 700), gs.pack(normal(2, 700, 40))
    many = gs.grouped_matmul(x, w, ends=[0, 60])
    assert_identical(gs.grouped_matmul(x, w, ends=[59, 60])[59:], many[59:])
    assert_identical(gs.grouped_matmul(x[59:], w, ends=[0, 1]), many[59:])


def test_an_idle_groups_weights_are_not_used():
    ends = np.array([2, 2, 3])
    x, w = operands("M", ends)
    expected = by_slices(x, w, ends=ends)
    w[1] = np.nan
    assert_identical(gs.grouped_matmul(x, w, ends=ends), expected)
    assert_identical(gs.grouped_matmul(x, gs.pack(w), ends=ends), expected)
    assert_identical(gs.grouped_matmul(w.mT, x.T, ends=ends), expected.T)
    gradient = gs.grouped_matmul(x.T, expected * np.nan, ends=ends, out=unwritten(*w.shape))
    assert not gradient[1].any()


@pytest.mark.parametrize("provider", ["native", "reference"])
@pytest.mark.parametrize("sizes", [(9, 19), (9, 0)], ids=["full", "empty"])
@pytest.mark.parametrize("form", FORMS)
def test_bad_ends_are_named_even_after_good_ones(form, sizes, provider):
    ends = np.array([2, 4, 6])
    a, b = operands(form, ends, sizes)
    with gs.Handle(provider=provider):
        out = gs.grouped_matmul(a, b, ends=ends)
        gs.grouped_matmul(a, b, ends=ends, out=out)
        out[...] = np.nan
        short = [] if form == "M" else [([2, 4, 5], 2)]  # only rows may have padding
        for ends[:], entry in [([4, 2, 6], 1), ([-1, 4, 6], 0), *short, ([2, 7, 9], 1)]:
            with pytest.raises(ValueError, match=rf"^ends\[{entry}\] is {ends[entry]}"):
                gs.grouped_matmul(a, b, ends=ends, out=out)
    assert np.isnan(out).all()


def padded(a, b, *, ends):
    whole = np.zeros((len(a), b.shape[-1]), a.dtype)
    whole[: ends[-1]] = by_slices(a, b, ends=ends)
    return whole


@pytest.mark.parametrize("provider", ["native", "reference"])
@pytest.mark.parametrize("weights", ["plain", "packed", "quantised"])
def test_rows_past_the_last_end_are_zeros(weights, provider):
    x, w, scales = whole_numbers(41, 40), whole_numbers(3, 40, 19), np.ones((3, 2, 19), "f4")
    w[2] = scales[2] = np.nan
    b = gs.pack(w) if weights == "packed" else w
    if weights == "quantised":
        b = gs.Quantized(np.nan_to_num(w), scales, format="int4", block=(32, 1))
    for ends in np.array([[5, 41, 41], [5, 30, 30], [0, 0, 0], [1, 1, 1]]):
        expected, x[ends[-1] :] = padded(x, w, ends=ends), np.nan
        with gs.Handle(provider=provider):
            assert_identical(gs.grouped_matmul(x, b, ends=ends, out=unwritten(41, 19)), expected)
        x = np.nan_to_num(x)


@pytest.mark.parametrize("name", ["bias", "shared expert", "column sums", "gated"])
def test_epilogues_see_the_padding(name):
    def function(mm, each, x, w, v, e):
        return EPILOGUES[name](mm, each, x, w, v, e) + each(v, e).sum(0)

    def stretched(values, ends):
        return repeated(values, [*ends[:-1], 600])

    fused = gs.fuse(lambda *args: function(gs.grouped_matmul, gs.per_group, *args))
    args = *operands("M", [0] * 4 + [600]), whole_numbers(5, 19)
    for ends in np.array([[1, 2, 3, 299, 600], [0, 13, 13, 290, 300]]):
        for call in (fused, fused.reference):
            assert_identical(call(*args, ends), function(padded, stretched, *args, ends))


def test_a_plain_product_is_not_cut_short_by_per_group():
    def function(x, w, v, e):
        return gs.grouped_matmul(x, w, ends=e), x @ w[1] + gs.per_group(v, e)

    (x, w), v = operands("M", [0, 20]), whole_numbers(2, 19)
    _, found = gs.fuse(function)(x, w, v, np.array([3, 7]))
    assert_identical(found, x @ w[1] + repeated(v, [3, 20]))


def test_ends_that_also_cut_another_axis_cannot_fall_short():
    x, w = operands("M", [0, 6])
    for first in (0, 1):
        calls = [
            lambda x, w, e: gs.grouped_matmul(x, w, ends=e),
            lambda x, w, e: gs.cumsum(x, 0, ends=e),
        ]
        one, other = calls[first], calls[1 - first]
        fused = gs.fuse(lambda *args, one=one, other=other: (one(*args), other(*args)))
        fused(x, w, np.array([2, 6]))
        with pytest.raises(ValueError, match="must end at 6"):
            fused(x, w, np.array([2, 5]))


def test_ends_of_the_wrong_kind():
    a, b = operands("M", [2, 4, 6])
    for ends in ([2, 6], [[2, 4, 6]], 6):
        with pytest.raises(ValueError, match="each of the 3 groups"):
            gs.grouped_matmul(a, b, ends=ends)
    with pytest.raises(TypeError, match="integers"):
        gs.grouped_matmul(a, b, ends=[2.0, 4.0, 6.0])


def test_no_groups():
    found = gs.grouped_matmul(whole_numbers(0, 3), whole_numbers(0, 3, 4), ends=[])
    assert_identical(found, whole_numbers(0, 4))
    found = gs.grouped_matmul(whole_numbers(3, 0), whole_numbers(0, 4), ends=[])
    assert_identical(found, whole_numbers(0, 3, 4))


def test_out_may_be_the_ends():
    ends, values = np.array([2, 2, 4, 4]), np.array([9, 8, 7, 6])
    gs.fuse(gs.per_group)(values, ends, out=ends)
    assert ends.tolist() == [9, 9, 7, 7]
