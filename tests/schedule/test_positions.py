"""Values that an epilogue computes from coordinates."""

import numpy as np

import gemmsmith as gs
from gemmsmith.graph.nodes import node
from gemmsmith.graph.traced import Traced
from tests.schedule.blocks import cases
from tests.support import assert_identical, whole_numbers


def counted(length, dtype):
    return Traced(node("position", (), (length,), np.dtype(dtype), 0))


USES = {
    "mask": lambda y, count: np.where(count(19, "i4")[:, None] >= count(70, "i4"), y, 0),
    "batch": lambda y, count: y + count(3, "i8")[:, None, None].astype(y.dtype),
    "reshaped": lambda y, count: y * count(3 * 19 * 70, "i8").reshape(y.shape).astype(y.dtype),
    "reversed": lambda y, count: (y * count(300, "i4")[215:5:-3].astype(y.dtype)).max(-1),
}


@cases([("mask", "cuda-sim"), ("reshaped", "cpu")], name=USES, device=["cpu", "cuda-sim"])
def test_positions_are_never_stored(device, name):
    use, x, w = USES[name], whole_numbers(3, 19, 8), whole_numbers(8, 70)
    with gs.Handle(device=device):
        f = gs.fuse(lambda x, w: use(x @ w, counted))
        assert_identical(f(x, w), use(x @ w, lambda n, dtype: np.arange(n, dtype=dtype)))
        assert len(f.plan(x, w).launches) == 1 + (device != "cpu" and name == "reversed")


def test_positions_that_feed_a_product_are_stored():
    x = whole_numbers(5, 4, dtype=np.int64)
    f = gs.fuse(lambda x: x @ counted(12, "i8").reshape(4, 3))
    assert_identical(f(x), x @ np.arange(12).reshape(4, 3))
