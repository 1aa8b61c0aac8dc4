"""Random rearrangements of products keep their values when their columns are brought together."""

import random

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu.plan.policy import fusion_policy
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import constant, in_order, rewritten
from gemmsmith.graph.trace import trace
from gemmsmith.schedule.columns import cut_columns
from gemmsmith.schedule.fusion.heads import whole_of
from gemmsmith.schedule.packed_inputs import PackedInputs
from tests.support import assert_identical, slow, whole_numbers


def rearranged(seed):
    def function(x, w, v, pool):
        chance = random.Random(seed)

        def table(shape):
            own = [chance.choice([1, size, size]) for size in shape][chance.randrange(2) :]
            return pool[: int(np.prod(own))].reshape(own)

        def step(y):
            n, axis = y.shape[-1], chance.choice([-1, -1, -1, chance.randrange(y.ndim)])
            factor = chance.choice([i for i in (2, 2, 3, 4, 6, n) if n % i == 0])
            a, b = (y[..., : n // 2], y[..., n - n // 2 :]) if n > 1 else (y, y)
            even, odd = (y[..., : n - 1 : 2], y[..., 1::2]) if n > 1 else (y, y)
            return chance.choice([
                lambda: y.reshape(*y.shape[:-1], factor, -1),
                lambda: y.reshape(*y.shape[:-1], factor, -1).swapaxes(-2, -3),
                lambda: y.reshape(*y.shape[:-2], -1) if y.ndim > 2 else y,
                lambda: y.reshape(-1, n),
                lambda: y + table(y.shape),
                lambda: np.maximum(y, 0) - y.max(-1, keepdims=True),
                lambda: y - np.clip(y.sum(-1, keepdims=True), -2, 2),
                lambda: np.minimum(a, b),
                lambda: even - odd,
                lambda: np.concatenate([-b, a], axis),
                lambda: y + np.concatenate([y[..., n // factor :], -y[..., : n // factor]], -1),
                lambda: np.stack([-odd, even], -1).reshape(*y.shape[:-1], -1),
                lambda: np.stack([a, b + 1], axis),
                lambda: y[..., chance.randrange(n) :: chance.choice([1, 1, 3, -1])],
                lambda: y[..., chance.randrange(y.shape[-2]), None, :],
                lambda: np.pad(y, [(0, 0)] * (y.ndim - 1) + [(4, 0)]),
            ])()  # fmt: skip

        values = [x @ w + x @ v if seed % 3 == 0 else x @ w]
        for _ in range(chance.randrange(2, 7)):
            values.append(step(chance.choice(values[-2:])))
        return values[-1], chance.choice(values[1:])

    return function


def arguments(seed):
    x = whole_numbers(*[(6,), (2, 3), (1,), (3, 1)][seed % 4], 5)
    return x, whole_numbers(5, 96), whole_numbers(5, 96, seed=1), whole_numbers(1 << 14)


@pytest.mark.parametrize("first", [0, *slow(*range(50, 2000, 50))])
def test_the_pass_changes_no_values(first):
    def computed(x):
        if x.op != "matmul" or x.detail.columns is None:
            return x
        start, step, width, _ = x.detail.columns
        (whole,) = evaluate([whole_of(x)], arrays)
        heads = [
            whole[..., start + i * width :: step][..., : x.shape[-1]] for i in range(len_of(x))
        ]
        return constant(np.reshape(heads, x.shape), x.dtype)

    def len_of(x):
        return x.shape[0] if x.detail.columns.head_width else 1

    cut = 0
    for seed in range(first, first + 50):
        function, arrays = rearranged(seed), arguments(seed)
        roots = cut_columns(
            trace(function, arrays, "f").results, PackedInputs({}), fusion_policy(False)
        )
        cut += any(x.op == "matmul" and x.detail.columns for x in in_order(roots))
        results = evaluate(rewritten(roots, computed), arrays)
        for actual, expected in zip(results, function(*arrays), strict=True):
            assert_identical(actual, expected)
    assert cut > 10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_the_kernels_give_them_too(seed):
    function, arrays = rearranged(seed), arguments(seed)
    for actual, expected in zip(gs.fuse(function)(*arrays), function(*arrays), strict=True):
        assert_identical(actual, expected)
