"""Scans inside fused functions."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.scans.oracles import expected, ragged_ends
from tests.support import assert_identical, whole_numbers


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda z: np.cumsum(z, axis=1),
        lambda z: 2 * gs.relu(z).cumsum(-1) - z,
        lambda z: gs.cumsum(z, 1, exclusive=True, reverse=True),
        lambda z: (z > 0).cumsum(1).argmax(1),
        lambda z: np.add.accumulate(z - z.max(1, keepdims=True), 1),
        lambda z: z.cumsum(0),
    ],
)
@pytest.mark.parametrize("shape", [(1, 17, 5), (50, 700, 9)])
def test_rows_are_scanned_in_the_epilogue(epilogue, shape):
    (m, n, k), fused = shape, gs.fuse(lambda a, b: epilogue(a @ b))
    a, b = whole_numbers(m, k), whole_numbers(k, n)
    assert_identical(fused(a, b), epilogue(a @ b))
    assert "1 kernel," in str(fused.plan(a, b))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.cumsum(a @ b),
        lambda a, b: a.cumsum(1) @ b.cumsum(0),
        lambda a, b: (a * 2).cumsum(0, dtype=np.float64) + 1,
        lambda a, b: (a @ b).cumsum(1).cumsum(0).sum(1),
        lambda a, b: gs.cumsum(a @ b, 1, segment_size=4),
        lambda a, b: gs.cumsum(a @ b, 1, method="matmul"),
        lambda a, b: gs.segment_sum(a @ b, 0, ends=[3, 3, 20]) / 2,
        lambda a, b: (a @ b).sum(1).cumsum(),
        lambda a, b: (a / a.max(1, keepdims=True).clip(1, 1)).cumsum(1),
    ],
)
def test_other_scans_take_a_kernel_of_their_own(function):
    a, b = whole_numbers(20, 9), whole_numbers(9, 37)
    fused = gs.fuse(function)
    assert_identical(fused(a, b), function(a, b))
    assert_identical(fused.reference(a, b), function(a, b))


def test_a_list_of_long_scans():
    arrays = [whole_numbers(length) for length in (100_000, 3, 70_000)]
    for found, x in zip(gs.fuse(lambda x: x.cumsum()).grouped(arrays), arrays, strict=True):
        assert_identical(found, x.cumsum())


def test_the_reference_provider():
    x, ends = whole_numbers(5, 300), ragged_ends(300, 7)
    with gs.Handle(provider="reference"):
        found = gs.cumsum(x, 1, ends=ends, exclusive=True, reverse=True)
    assert_identical(found, expected(x, 1, ends=ends, exclusive=True, reverse=True))


def test_the_plan_names_the_method():
    scan = gs.fuse(lambda x, method: gs.cumsum(x, method=method))
    x = whole_numbers(100_000)
    assert "method   simd" in str(scan.plan(x, "auto"))
    assert "totals are passed forward" in str(scan.plan(x, "auto"))
    assert "fmuladd" in scan.plan(x, "matmul").source("llvm")
    assert "fmuladd" not in scan.plan(x, "simd").source("llvm")
