"""A write to an object's array reaches every other name for it, or is refused."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gemmsmith as gs


@pytest.mark.parametrize("is_through_it", [False, True])
def test_a_write_after_a_conversion_is_refused_unless_that_copies(is_through_it):
    def step(x, state, convert):
        row = convert(state.rows[0])
        target = row if is_through_it else state.rows
        target += 1
        return x + row.sum()

    state, other = (SimpleNamespace(rows=np.zeros((2, 3))) for _ in range(2))
    fused, x = gs.fuse(step), np.ones(3)
    with pytest.raises(gs.FusionError, match=r"after np\.asarray"):
        fused(x, state, np.asarray)
    assert not state.rows.any()
    np.testing.assert_array_equal(fused(x, state, np.array), step(x, other, np.array))
    np.testing.assert_array_equal(state.rows, other.rows)


def test_buffers_that_change_places_are_still_written_in_place():
    @gs.fuse
    def step(x, module):
        module.front, module.back = module.back, module.front
        module.front += x
        return x * 2

    module, front, back = torch.nn.Module(), torch.zeros(3), torch.zeros(3)
    module.register_buffer("front", front)
    module.register_buffer("back", back)
    for x in (1.0, 2.0, 4.0):
        step(torch.full([3], x), module)
    assert module.front is back and module.back is front
    assert (front.tolist(), back.tolist()) == ([2] * 3, [5] * 3)


def test_a_conversion_of_an_objects_tensor_is_refused_by_name():
    fused = gs.fuse(lambda x, state: x + np.asarray(state.rows).sum())
    with pytest.raises(gs.FusionError, match=r"np\.asarray"):
        fused(torch.ones(3), SimpleNamespace(rows=torch.ones(3)))
