"""Scans on every target."""

import numpy as np
import pytest

from tests.cpu.memory import fenced
from tests.scans import loops
from tests.scans.oracles import ragged_ends
from tests.scans.test_values import check
from tests.support import slow, whole_numbers


@pytest.mark.parametrize("method", ["simd", "matmul"])
def test_each_walk(each_target, fenced_scratch, method):
    x = fenced(whole_numbers(17_001))
    check(x, method=method, forms=["totals", "back"], ends=ragged_ends(len(x), 300))
    check(x.astype(np.float16), method=method, forms=["forward"], segment_size=12)
    check(fenced(whole_numbers(1000, 19)), 0, method, ["forward"])


@pytest.mark.parametrize("name", slow(*loops.OPERATORS))
def test_each_operator(each_target, fenced_scratch, name):
    arrays = loops.operands(name, 17_001)
    loops.check(name, *arrays, place=fenced, reverse=True)
    loops.check(name, *arrays, place=fenced, segment_size=23)


@pytest.mark.slow
def test_short_sums(each_target):
    check(fenced(whole_numbers(17_001)), segment_size=23)
