"""Matrices that are repeated along a product's batch are read where they lie."""

import random

import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.trace import trace
from gemmsmith.schedule.repeats import keep_repeats_apart
from tests.support import assert_identical, slow, whole_numbers


def heads(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def attention(q, k, v, mask):
    scores = q @ heads(k).mT / 4 + mask + torch.arange(6)[:, None, None] * torch.arange(k.shape[2])
    return (scores.softmax(-1, torch.float32).to(q.dtype) @ heads(v)).transpose(1, 2).flatten(2)


def operands(queries, keys, dtype):
    shapes = (2, 6, queries, 64), (2, 2, keys, 64), (2, 2, keys, 64), (2, 1, queries, keys)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_keys_and_values_are_not_copied(target):
    q, k, v, mask = operands(256, 512, torch.float16)
    plans = (
        gs.fuse(lambda q, k: (q @ heads(k).mT + 1).tanh()).plan(q, k, target=target),
        gs.fuse(lambda q, k: k.repeat(1, 3, 1, 1) @ q.mT).plan(q, k, target=target),
        gs.fuse(lambda q, k: q @ k.repeat_interleave(3, 2).permute(0, 2, 3, 1)).plan(
            q, k.transpose(1, 2), target=target
        ),
    )
    assert [len(plan.launches) for plan in plans] == [1, 1, 1]
    plan = str(gs.fuse(attention).plan(q, k, v, mask, target=target))
    assert "chain" in plan and "element-wise, 4 of 3" not in plan


@pytest.mark.parametrize("case", [("cpu", 1, 9), *slow(("cpu", 40, 160), ("cuda-sim", 1, 9))])
def test_attention_and_its_gradients(case):
    device, *sizes = case
    given = [x.requires_grad_() for x in operands(*sizes, torch.float32)]

    def with_gradients(function):
        return (y := function(*given)), torch.autograd.grad(y.sin().sum(), given)

    with gs.Handle(device=device):
        found = with_gradients(gs.fuse(attention))
    torch.testing.assert_close(found, with_gradients(attention), atol=2e-4, rtol=2e-4)


STEPS = [
    lambda z, a, b: z @ np.repeat(a, 3, 1),
    lambda z, a, b: np.tile(a, (3, 1, 1)) @ z,
    lambda z, a, b: z @ np.repeat(b.swapaxes(1, 2), 2, 2).swapaxes(1, 2),
    lambda z, a, b: np.repeat(b, 2, 1) * 2 @ np.repeat(b, 2, 1) + z,
    lambda z, a, b: z @ a[0, 0] - z.max(-1, keepdims=True),
    lambda z, a, b: z + np.repeat(a[0], 3, 0) - b[:, :1],
    lambda z, a, b: z * np.arange(6, like=z)[:, None, None] + z.sum(1, keepdims=True),
    lambda z, a, b: z.mT + z.argmax(2)[..., None] + z.sum(0),
    lambda z, a, b: z.swapaxes(0, 1).reshape(z.shape) + z[:, ::-1],
    lambda z, a, b: (np.repeat(a[:1], 2, 0)[:, :1] @ z[None])[0],
]


@pytest.mark.parametrize("seed", range(40))
def test_the_pass_changes_no_value(seed):
    steps = random.Random(seed).choices(STEPS, k=4)

    def function(z, a, b):
        return [z := step(z, a, b) for step in steps][seed % 4 :]

    arrays = [whole_numbers(2, n, 4, 4, dtype=float, seed=n) for n in (6, 2, 3)]
    roots = trace(function, arrays, "function").results
    for found, wanted in zip(
        *(evaluate(x, arrays) for x in (keep_repeats_apart(roots, ()), roots)), strict=True
    ):
        assert_identical(found, wanted)
