"""The ragged forms on every target, with operands against unreadable pages."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.kinds.test_ragged import FORMS, by_slices, operands, repeated
from tests.support import assert_identical, whole_numbers

ENDS = np.array([0, 1, 15, 15, 22, 22])


@pytest.mark.parametrize("form", FORMS)
def test_groups_stay_inside_their_arrays(each_target, form):
    a, b = operands(form, ENDS, (7, 21))
    expected = by_slices(a, b, ends=ENDS)
    for side in ("start", "end"):
        out = fenced(np.full_like(expected, np.nan), side)
        gs.grouped_matmul(fenced(a, side), fenced(b, side), ends=fenced(ENDS, side), out=out)
        assert_identical(out, expected)


def test_packed_experts_with_a_bias_each(each_target):
    (x, w), bias = operands("M", ENDS[:-1], (7, 21)), whole_numbers(5, 21)
    fused = gs.fuse(lambda x, w, v, e: gs.grouped_matmul(x, w, ends=e) + gs.per_group(v, e))
    found = fused(fenced(x), gs.pack(w), fenced(bias), fenced(ENDS[:-1]))
    assert_identical(found, by_slices(x, w, ends=ENDS[:-1]) + repeated(bias, ENDS[:-1]))
