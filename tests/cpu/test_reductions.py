"""Reductions on every target, with operands and scratch beside unreadable pages."""

import warnings

import numpy as np
import pytest

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.reductions.oracles import PLAIN, softmax
from tests.support import assert_identical, whole_numbers

pytestmark = pytest.mark.usefixtures("each_target", "small_caches", "fenced_scratch")

SHAPES = [(13, 131, 5), (31, 659, 7)]


def offsets(m, n, dtype=np.float32):
    """They make every value negative, so that padding would win, and put extremes at the edges."""
    z = np.full((m, n), -100, dtype)
    z[0, -1], z[-1, 0], z[1, -1], z[-1, 1] = -10, -10, -300, -300
    z[2, -2] = z[2, 70] = z[-2, 70] = np.nan
    z[3, :-1], z[4, 5] = -np.inf, np.inf
    return z


def check(epilogue, m, n, k, *others, dtype=np.float32, shift=offsets):
    fused = gs.fuse(lambda x, w, z, *others: epilogue(gs, x @ w + z, *others))
    x, w, z = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype), shift(m, n, dtype)
    with warnings.catch_warnings(action="ignore"):
        expected = epilogue(PLAIN, x @ w + z, *others)
    for side in ("start", "end"):
        outs = tuple(fenced(np.full_like(wanted, 77, order="C"), side) for wanted in expected)
        fused(*(fenced(array, side) for array in (x, w, z, *others)), out=outs)
        for actual, wanted in zip(outs, expected, strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(actual, wanted, rtol=3e-5, atol=1e-30)
            else:
                assert_identical(actual, wanted)


def every_reducer(axis):
    def epilogue(lib, z):
        names = ("sum", "max", "min", "argmax", "argmin", "var")
        signs = np.where(z < -100, -1, np.ones((), z.dtype)[()])
        return (
            *(getattr(z, name)(axis) for name in names),
            lib.logsumexp(z, axis),
            signs.prod(axis),
            (z > -20).any(axis),
            (z > -200).all(axis),
        )

    return epilogue


def test_along_rows():
    for shape in SHAPES:
        check(every_reducer(1), *shape)


def test_down_columns():
    check(every_reducer(0), 13, 131, 5)
    check(every_reducer(0), 533, 77, 5, shift=lambda *args: offsets(*args)[::-1].copy())


def test_topk_and_take():
    def epilogue(lib, z, picks):
        return *lib.topk(z, 9), *lib.topk(z, 2, largest=False), np.take_along_axis(z, picks, 1)

    for m, n, k in SHAPES:
        picks = np.random.default_rng(0).integers(0, n, (m, 3))
        picks[:, 1] = n - 1
        check(epilogue, m, n, k, picks)


def test_rows_that_threads_share():
    def epilogue(lib, z):
        return z.argmax(1), lib.logsumexp(z, 1), *lib.topk(z, 3)

    check(epilogue, 6, 8195, 3)


def test_whole_rows():
    def epilogue(lib, z):
        return softmax(z, 1), z / abs(z).max(1, keepdims=True)

    for shape in SHAPES:
        check(epilogue, *shape)


def test_float64_with_k_in_several_segments():
    check(lambda lib, z: (z.sum(1), z.argmin(1), z.max(0)), 19, 259, 801, dtype=np.float64)
