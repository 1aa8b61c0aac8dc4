"""Writes around attention with three axes, whose backward pass in PyTorch saves only copies."""

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.interop.compiler.checks import compiled, outcome
from tests.support import slow

attend = F.scaled_dot_product_attention


def to_a_row(x):
    y = attend(x, x, x)
    y[0] += x[1]
    return y


def through_data(x):
    y = attend(x, x, x)
    y.data.mul_(2)
    return y.sin()


def to_the_operands(x):
    q, k, mask = x * 2, x.sin(), torch.zeros(5, 5)
    y = attend(q, k, x, mask)
    q.mul_(3)
    k[0], mask[0, 1] = 0, 9
    return y + q + k


def whole(x):
    return attend(x, x, x)


def viewed(x):
    return attend(x, x, x).transpose(1, 2)


def copied(x):
    return attend(x, x, x).clone()


def to_the_shape(x):
    return attend(x, x, x).unsqueeze_(0) * 2


@pytest.mark.parametrize(
    "function",
    [to_a_row, viewed, *slow(through_data, to_the_operands, whole, copied, to_the_shape)],
)
@pytest.mark.parametrize("inductor", [True, *slow(False)])
def test_the_program_and_then_its_caller_may_write(function, inductor, lowered, names):
    fast = compiled(function, options={"inductor": inductor})
    x = torch.randn(2, 5, 8, requires_grad=True)
    with gs.Handle(provider="reference"):
        found = outcome(lambda x: fast(x).mul_(3), x)
    wanted = outcome(lambda x: function(x).mul_(3), x)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    is_ours = any("attention_backward" in name for name in names)
    assert is_ours == (function is not to_the_shape)


@pytest.mark.slow
def test_the_copy_outlasts_inductors_lowering():
    x = torch.randn(2, 5, 8, requires_grad=True)
    fast = compiled(viewed, options={"inductor": True})
    found, wanted = (outcome(lambda x, f=f: f(x).mul_(3), x) for f in (fast, viewed))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
