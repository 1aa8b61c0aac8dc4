"""Complex products, interleaved and in planes."""

import itertools
import pickle
import warnings

import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import LAYOUTS, unwritten
from tests.support import assert_identical, whole_numbers


def gaussian(*shape, dtype=np.complex64, seed=0):
    """Small whole numbers in both parts."""
    real, imag = (whole_numbers(*shape, seed=2 * seed + i) for i in (0, 1))
    return (real + 1j * imag).astype(dtype)


def planar(z):
    return gs.Planar(z.real.copy(), z.imag.copy())


def assert_planar(actual, expected):
    assert type(actual) is gs.Planar
    assert_identical(np.asarray(actual), expected)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((13, 9), (9, 35)),
        ((1, 40), (40, 17)),
        ((40,), (40,)),
        ((2, 1, 5, 9), (3, 9, 7)),
        ((2, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
)
@pytest.mark.sweep(2)
def test_shapes(dtype, left, right):
    a, b = gaussian(*left, dtype=dtype), gaussian(*right, dtype=dtype, seed=1)
    assert_identical(gs.matmul(a, b), a @ b)
    assert_planar(gs.matmul(planar(a), planar(b)), a @ b)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout):
    a, b = gaussian(13, 9), gaussian(9, 35)
    out = layout(unwritten(13, 35, dtype=np.complex64))
    assert gs.matmul(layout(a), layout(b), out=out) is out
    assert_identical(out.astype(np.complex64), a @ b)


@pytest.mark.parametrize("real", [np.float32, np.float64, np.int8])
def test_complex_by_real(real):
    z, x = gaussian(9, 9), whole_numbers(9, 9, dtype=real)
    assert_identical(gs.matmul(z, x), z @ x)
    assert_identical(gs.matmul(x, z), x @ z)
    assert "2 products" in repr(gs.fuse(lambda z, x: z @ x).plan(z, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.conj() @ b,
        lambda a, b: a @ b.conj().T,
        lambda a, b: a.T.conj() @ b.conj(),
        lambda a, b: a.conj().T.conj() @ b,
    ],
)
@pytest.mark.parametrize(
    ("form", "right"),
    [(np.copy, np.complex64), (planar, np.complex64), (np.copy, np.complex128)],
    ids=["interleaved", "planar", "mixed"],
)
@pytest.mark.sweep(3)
def test_conjugation_needs_no_temporary(function, form, right):
    a, b = gaussian(19, 19), gaussian(19, 19, dtype=right, seed=1)
    fused = gs.fuse(function)
    assert_identical(np.asarray(fused(form(a), form(b))), function(a, b))
    assert "1 kernel," in repr(fused.plan(form(a), form(b)))


def test_conjugated_planes_as_arguments():
    a, b = gaussian(19, 9), gaussian(19, 9, seed=1)
    with gs.Handle() as handle:
        assert_planar(planar(a).conj() @ planar(b).conj().T, a.conj() @ b.conj().T)
    assert "1 kernel," in repr(handle.last_operation)


def test_a_conjugate_of_a_packed_operand_is_not_unpacked():
    a, b = gaussian(5, 9), gaussian(9, 35)
    fused = gs.fuse(lambda a, b: a @ b.conj())
    assert_identical(fused(a, gs.pack(b)), a @ b.conj())
    assert "unpack" not in repr(fused.plan(a, gs.pack(b)))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_packed_and_its_pickle(dtype):
    a, b = gaussian(2, 7, 9, dtype=dtype), gaussian(2, 9, 35, dtype=dtype)
    packed = pickle.loads(pickle.dumps(gs.pack(planar(b).conj())))
    assert_identical(packed.unpack(), b.conj())
    assert_identical(gs.matmul(a, packed), a @ b.conj())
    assert_planar(planar(a) @ packed, a @ b.conj())


def test_lists():
    shapes = [(3, 5, 7), (0, 2, 3), (17, 1, 9), (2, 0, 2)]
    a, b = [gaussian(m, k) for m, k, _ in shapes], [gaussian(k, n) for _, k, n in shapes]
    for actual, x, y in zip(gs.grouped_matmul(a, b), a, b, strict=True):
        assert_identical(actual, x @ y)
    for actual, x, y in zip(gs.grouped_matmul(list(map(planar, a)), b), a, b, strict=True):
        assert_planar(actual, x @ y)


@pytest.mark.parametrize("algorithm", [None, "3m"])
def test_ragged(algorithm):
    a, b, ends = gaussian(11, 11), gaussian(3, 11, 11), np.array([4, 4, 11])
    groups = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))))
    for left, right, expected in (
        (a, b, np.concatenate([a[cut] @ b[g] for g, cut in groups])),
        (b, a, np.concatenate([b[g] @ a[:, cut] for g, cut in groups], axis=1)),
        (a, b[0], np.stack([a[:, cut] @ b[0, cut] for _, cut in groups])),
    ):
        assert_identical(gs.grouped_matmul(left, right, ends=ends, algorithm=algorithm), expected)


@pytest.mark.parametrize("form", [np.copy, planar])
def test_three_multiplications(form):
    a, b = gaussian(13, 9), gaussian(9, 35)
    with gs.Handle() as handle:
        product = gs.matmul(form(a).conj(), form(b), algorithm="3m")
    assert_identical(np.asarray(product), a.conj() @ b)
    assert "3 products" in repr(handle.last_operation)


def test_three_multiplications_are_for_complex_products():
    with pytest.raises(ValueError, match="3m"):
        gs.matmul(whole_numbers(2, 2), whole_numbers(2, 2), algorithm="3m")


def test_complex_alpha_and_beta():
    a, b, c = gaussian(13, 9), gaussian(9, 35), gaussian(35)
    actual = gs.gemm(a, b, c, alpha=2 - 1j, beta=np.array(3j))
    assert_identical(actual, (2 - 1j) * (a @ b) + 3j * c)
    assert_identical(gs.gemm(a, b, c * np.nan, alpha=1j, beta=0j), 1j * (a @ b))
    assert_identical(gs.gemm(a * np.nan, b, c, alpha=0j, beta=1j)[0], 1j * c)


@pytest.mark.parametrize("operand", [np.copy, planar])
@pytest.mark.parametrize("result", [np.copy, planar])
def test_out_of_either_kind(operand, result):
    a, b = gaussian(13, 9), gaussian(9, 35)
    out = result(np.full((13, 35), complex(np.nan, np.nan), np.complex64))
    assert gs.matmul(operand(a), b, out=out) is out
    assert_identical(np.asarray(out), a @ b)


@pytest.mark.parametrize(
    "view",
    [
        lambda z: z,
        lambda z: z.T,
        lambda z: gs.Planar(z.real, z.imag),
        lambda z: gs.Planar(z.imag, z.real),
    ],
    ids=["itself", "transposed", "planes", "exchanged planes"],
)
@pytest.mark.parametrize("aliased", ["a", "c"])
def test_overlap(view, aliased):
    arrays = {name: gaussian(37, 37, seed=i) for i, name in enumerate("abc")}
    expected = arrays["a"] @ arrays["b"] + 2j * arrays["c"]
    out = view(arrays[aliased])
    gs.gemm(**arrays, beta=2j, out=out)
    assert_identical(np.asarray(out), expected)


@pytest.mark.parametrize("function", [lambda z: z * 1j, lambda z: z * z, lambda z: z.conj()])
def test_an_update_in_place_reads_both_parts_first(function):
    z = gaussian(5, 37)
    expected = function(z)
    assert_identical(gs.fuse(function)(z, out=z), expected)


@pytest.mark.parametrize(
    "function",
    [lambda z: z * 1j, lambda z: z * z, lambda z: gs.Planar(z.imag, z.real), lambda z: z + z.real],
)
def test_an_update_of_planes_in_place_reads_both_first(function):
    z = planar(gaussian(5, 37))
    expected = np.asarray(function(np.asarray(z)))
    assert_planar(gs.fuse(function)(z, out=z), expected)


def test_out_may_be_a_planar_addend():
    a, b, c = gaussian(13, 9), gaussian(9, 35), gaussian(13, 35)
    out = planar(c)
    assert_planar(gs.gemm(a, b, out, beta=1 + 2j, out=out), a @ b + (1 + 2j) * c)


@pytest.mark.parametrize(("value", "dtype"), [(1, np.uint8), (-128, np.int8)])
def test_a_negated_integer_operand_wraps_around(value, dtype):
    x, z = np.full((3, 3), value, dtype), gaussian(3, 3)
    assert_identical(gs.fuse(lambda x, z: -x @ z)(x, z), -x @ z)


def test_half_precision_planes_are_read_in_place():
    a, b = gaussian(13, 9), gaussian(9, 35)
    half = gs.Planar(a.real.astype(np.float16), a.imag.astype(np.float16))
    with gs.Handle() as handle:
        assert_planar(half.conj() @ b, a.conj() @ b)
    assert "1 kernel," in repr(handle.last_operation)


def test_one_element_of_planes_is_an_operand():
    a = gaussian(4, 4)
    assert_planar(gs.gemm(a, a, planar(a)[1, 2]), a @ a + a[1, 2])


def test_planes_have_the_methods_of_an_array():
    def total(a, b):
        return (a @ b).astype(np.complex128).sum(0) * len(a)

    a, b = gaussian(13, 9), gaussian(9, 35)
    assert_identical(gs.fuse(total)(planar(a), b), total(a, b))
    assert_identical(total(planar(a), b), total(a, b))
    with pytest.raises(ValueError, match="read-only"):
        planar(a).fill(0)


def test_unusable_out():
    a, plane = gaussian(4, 4), unwritten(4, 4)
    with pytest.raises(ValueError, match="overlap"):
        gs.matmul(a, a, out=gs.Planar(plane, plane))
    with pytest.raises(ValueError, match="conjugated"):
        gs.matmul(a, a, out=gs.Planar(plane, plane.copy()).conj())
    with pytest.raises(TypeError, match="complex64"):
        gs.matmul(a, a, out=plane)
    assert np.isnan(plane).all()


def test_real_epilogues():
    def power(a, b):
        z = a @ b
        return abs(z), z.real, z.imag, z.sum(0), (z.real**2 + z.imag**2).argmax(1)

    a, b = gaussian(13, 9), gaussian(9, 35)
    for actual, expected in zip(gs.fuse(power)(a, b), power(a, b), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    "function",
    [np.abs, np.sqrt, np.exp, np.log, np.reciprocal, np.isnan, np.isinf, np.isfinite],
    ids=lambda function: function.__name__,
)
def test_special_values(dtype, function):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-4, 0.5, 1, 3, limits.max, np.inf]
    parts = [np.nan, *sizes, *(-float(size) for size in sizes)]
    z = np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    with warnings.catch_warnings(action="ignore"):
        expected = function(z)
    actual = gs.fuse(lambda z: function(z))(z)
    assert actual.dtype == expected.dtype
    if expected.dtype == bool:
        assert_identical(actual, expected)
        return
    for part in (np.real, np.imag):
        np.testing.assert_allclose(
            part(actual), part(expected), rtol=6 * limits.eps, atol=4 * limits.smallest_subnormal
        )
