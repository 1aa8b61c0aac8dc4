"""Epilogues whose matrices are transposed, which move through tiles on the stack."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.support import assert_identical, slow, whole_numbers


@pytest.mark.parametrize("dtype", ["f4", *slow("f2", "f8", "i1", "?", "c8")])
def test_transposed_arguments_and_results(dtype):
    fused = gs.fuse(lambda x, y: (x * y, x + y))
    for rows in (2, 5, 16, 37):
        x, y = fenced(whole_numbers(70, rows, dtype=dtype)).T, whole_numbers(rows, 70, dtype=dtype)
        outs = fenced(np.ones((70, rows), dtype)).T, np.ones((rows, 70), dtype)
        fused(x, y, out=outs)
        assert_identical(outs[0], x * y)
        assert_identical(outs[1], x + y)


@pytest.mark.parametrize("dtype", ["c8", *slow("f4")])
@pytest.mark.parametrize("step", [3, *slow(-1)])
def test_one_strided_row(dtype, step):
    x, whole = whole_numbers(120, dtype=dtype)[::step], np.zeros(120, dtype)
    wanted = whole.copy()
    wanted[::step] = 2 * x
    gs.fuse(lambda x: 2 * x)(x, out=whole[::step])
    assert_identical(whole, wanted)
