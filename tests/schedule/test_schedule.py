"""Whole functions: how they are split into kernels, and that the pieces add up."""

import re

import numpy as np
import pytest

import gemmsmith as gs
from tests.graph.checks import assert_like_numpy
from tests.schedule.programs import ANYTHING, EPILOGUE, Program
from tests.support import assert_identical, normal, whole_numbers


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.sweep(2)
def test_random_epilogues(seed):
    program = Program(seed, EPILOGUE, length=6)
    assert_like_numpy(program, *program.arguments)


@pytest.mark.parametrize("seed", range(100, 125))
@pytest.mark.sweep(3)
def test_random_chains_and_views(seed):
    program = Program(seed, ANYTHING, length=8)
    assert_like_numpy(program, *program.arguments)


KERNELS = {
    "outer product": (1, lambda x, w, v: x @ w + x[:, :1] * w[0]),
    "gated pair": (1, lambda x, w, v: np.maximum(x @ w, 0) * (x @ v)),
    "sum of unequal depths": (1, lambda x, w, v: x @ w + x[:, :5] @ v[:5]),
    "views of operands": (1, lambda x, w, v: x[:, ::-2] @ w.T[::2, 1:]),
    "transposed result": (1, lambda x, w, v: (x @ w).T + v[:, :1]),
    "reshaped result": (1, lambda x, w, v: (x @ w + 1).reshape(-1, 4, 5)),
    "three results": (1, lambda x, w, v: (x @ w, x @ w > 0, (x @ w).astype(np.int8))),
    "unused product": (1, lambda x, w, v: [x @ v, x @ w][1]),
    "work ahead": (2, lambda x, w, v: 2 * x @ w),
    "residual block": (2, lambda x, w, v: np.maximum(x @ w, 0) @ v + x),
    "shared hidden value": (2, lambda x, w, v: (x @ w, x @ w @ v + x @ w)),
    "halves of a product": (1, lambda x, w, v: (x @ w)[:, :10] * (x @ w)[:, 10:]),
}


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize(("most", "function"), KERNELS.values(), ids=KERNELS)
def test_work_is_fused(most, function, rows):
    args = whole_numbers(rows, 20), whole_numbers(20, 20), whole_numbers(20, 20, seed=1)
    assert_like_numpy(function, *args)
    assert 1 <= int(re.search(r"(\d+) kernel", str(gs.fuse(function).plan(*args)))[1]) <= most


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w: x @ w + (x @ w).T, id="own transpose"),
        pytest.param(lambda x, w: x @ w - (x @ w)[:1], id="own row"),
        pytest.param(lambda x, w: x @ w * (x @ w[0])[:, None], id="smaller product"),
        pytest.param(lambda x, w: (x @ w[0]) * w, id="broadcast product"),
        pytest.param(lambda x, w: sum(x[:, i:] @ w[i:] for i in range(6)), id="six products"),
        pytest.param(lambda x, w: x @ w + x.astype(float) @ w, id="two precisions"),
        pytest.param(lambda x, w: (x @ w).T.reshape(-1)[::3], id="reshape that copies"),
        pytest.param(lambda x, w: (x[:, :0] + 1) @ w[:0] + 1, id="empty operand"),
        pytest.param(lambda x, w: ((x @ w)[:0], x[0] @ w[0]), id="empty and scalar"),
    ],
)
def test_products_that_do_not_line_up(function):
    assert_like_numpy(function, whole_numbers(17, 17), whole_numbers(17, 17, seed=1))


def test_a_gated_pair_with_one_packed_side():
    x, w, v = whole_numbers(13, 600), whole_numbers(600, 40), whole_numbers(600, 40, seed=1)
    fused = gs.fuse(lambda x, w, v: np.sign(x @ w) * (x @ v))
    assert_identical(fused(x, gs.pack(w), v), np.sign(x @ w) * (x @ v))


def test_a_long_chain_reuses_its_memory():
    def iterate(x, w, steps):
        for _ in range(steps):
            x = np.sign(x @ w)
        return x

    x, w, fused = whole_numbers(13, 20), whole_numbers(20, 20), gs.fuse(iterate)
    assert_identical(fused(x, w, 300), iterate(x, w, 300))
    assert fused.plan(x, w, 300).workspace_bytes == fused.plan(x, w, 4).workspace_bytes


def test_an_epilogues_bits_do_not_depend_on_threads():
    fused = gs.fuse(lambda x, w, bias: gs.gelu(x @ w + bias) @ w.T)
    args = normal(150, 200), normal(200, 333), normal(333)
    with gs.Handle(threads=1):
        expected = fused(*args)
    np.testing.assert_allclose(expected, fused.reference(*args), atol=0.01)
    with gs.Handle(threads=3):
        assert_identical(fused(*args), expected)
