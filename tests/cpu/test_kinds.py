"""Each kind of product on every target, with its arrays beside unreadable pages."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.support import assert_identical, whole_numbers

pytestmark = pytest.mark.usefixtures("each_target", "small_caches")


def check(function, *arrays, expected=None):
    """Returns the plan's text."""
    fused = gs.fuse(function)
    expected = function(*arrays) if expected is None else expected
    for side in ("start", "end"):
        out = fenced(np.full(expected.shape, np.nan, expected.dtype), side)
        fused(*(fenced(array, side) for array in arrays), out=out)
        assert_identical(out, expected)
    return repr(fused.plan(*arrays))


@pytest.mark.parametrize("rows", [1, 13])
def test_complex(rows):
    a = whole_numbers(rows, 21) + 1j * whole_numbers(rows, 21, seed=1)
    b = whole_numbers(21, 37) + 1j * whole_numbers(21, 37, seed=1)
    check(lambda a, b, c: a @ b.conj() + c, a, b, b[0])


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_split_k(mode):
    a, b = whole_numbers(7, 203), whole_numbers(203, 19)
    plan = check(
        lambda a, b: gs.matmul(a, b, split_k=3, split_k_mode=mode) + 1, a, b, expected=a @ b + 1
    )
    assert "split-K" in plan


def test_symmetric():
    x, v = whole_numbers(203, 130), whole_numbers(203)
    assert "one triangle\n" in check(lambda x, v: x @ x.T + v, x, v)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 3, 3), (9, 13, 5)])
def test_tiny_batches(m, n, k):
    a, b, c = whole_numbers(1025, m, k), whole_numbers(1025, k, n), whole_numbers(1025, m, n)
    check(lambda a, b, c: a @ b + c, a, b, c)
