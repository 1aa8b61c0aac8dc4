"""Convolutions on every target, and in blocks as small as they come."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.conv.oracles import Geometry
from tests.conv.test_values import COMMON, DEPTHWISE

pytestmark = [
    pytest.mark.usefixtures("fenced_scratch"),
    pytest.mark.parametrize("layout", ["first", "last"]),
]


def test_each_target(each_target, layout):
    strided = Geometry((2, 3, 23, 40), (20, 3, 5, 5), {"stride": 2, "padding": 2})
    strided.check(layout, np.float16, gradients=False)
    COMMON.check(layout, np.int8, gradients=False)
    DEPTHWISE.check(layout, gradients=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f2", "f8"])
@pytest.mark.parametrize("group", [2, 8, 32])
def test_thin_groups_on_each_target(each_target, layout, group, dtype):
    options = {"padding": 1, "groups": 96 // group}
    Geometry((1, 96, 5, 9), (96, group, 3, 3), options).check(layout, dtype)


def test_a_tight_workspace(layout):
    with gs.Handle(workspace_limit=150_000):
        COMMON.check(layout)
        DEPTHWISE.check(layout, gradients=False)
