"""Model code in which columns of a product meet, for NumPy arrays."""

from itertools import product

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_identical, whole_numbers


def in_heads(y, width):
    return y.reshape(*y.shape[:-1], -1, width)


def rotated_halves(x, cos, sin):
    """With tables of half a head."""
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rotated_as_llama(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + np.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def rotated_pairs(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return np.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def rotated_as_gptj(x, cos, sin):
    return x * cos + np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


def scaled_by_head(x, gain):
    """Like RMSNorm, but exact for small whole numbers."""
    return x * np.minimum((x * x).sum(-1, keepdims=True), 3) * gain


def blocks(width):
    """Functions of x (batch, tokens, K), w (K, six heads), and tables (tokens, 1, width)."""
    half = width // 2

    def heads(x, w):
        return in_heads(x @ w, width)

    def qkv(x, w, cos, sin):
        parts = np.split(x @ w + 1, [4 * width, 5 * width], axis=-1)
        q, k, v = (in_heads(part, width).swapaxes(1, 2) for part in parts)
        cos, sin = cos[:, 0], sin[:, 0]
        return rotated_as_llama(q, cos, sin), rotated_as_llama(k, cos, sin), v

    def partly(x, w, cos, sin):
        y, n = heads(x, w), width // 4
        turned = rotated_halves(y[..., :half], cos[..., :n], sin[..., :n])
        return np.concatenate([turned, y[..., half:]], -1)

    def gate(x, w, cos, sin):
        a, b = np.split(x @ w, 2, axis=-1)
        return gs.relu(a) * b

    return {
        "gate": gate,
        "interleaved gate": lambda x, w, cos, sin: gs.relu((x @ w)[..., ::2]) * (x @ w)[..., 1::2],
        "heads first": lambda x, w, cos, sin: heads(x, w).swapaxes(1, 2),
        "three results": lambda x, w, cos, sin: tuple(np.split(x @ w, [width, 4 * width], -1)),
        "halves": lambda x, w, c, s: rotated_halves(heads(x, w), c[..., :half], s[..., :half]),
        "llama": lambda x, w, cos, sin: rotated_as_llama(heads(x, w), cos, sin),
        "pairs": lambda x, w, c, s: rotated_pairs(heads(x, w), c[..., :half], s[..., :half]),
        "gptj": lambda x, w, cos, sin: rotated_as_gptj(heads(x, w), cos, sin),
        "partly": partly,
        "norm": lambda x, w, c, s: scaled_by_head(heads(x, w), c[0, 0]).reshape(*x.shape[:2], -1),
        "norm and rotation": lambda x, w, c, s: rotated_as_llama(
            scaled_by_head(heads(x, w), c[0, 0]), c, s
        ),
        "qkv": qkv,
    }


def operands(width, tokens, dtype=np.float32, batch=2, depth=24):
    x, w = whole_numbers(batch, tokens, depth), whole_numbers(6 * width, depth).T
    tables = (whole_numbers(tokens, 1, width, seed=seed) for seed in (1, 2))
    return [array.astype(dtype) for array in (x, w, *tables)]


def check(function, arrays, kernels=1, plain=None):
    """Against NumPy in float64, which is exact here. `plain` has the arrays if they are wrapped."""
    fused = gs.fuse(function)
    actual = fused(*arrays)
    expected = function(*(np.asarray(x).astype(np.float64) for x in plain or arrays))
    for got, wanted in zip(
        *(x if type(x) is tuple else [x] for x in (actual, expected)), strict=True
    ):
        assert_identical(np.asarray(got), wanted.astype(np.float32).astype(got.dtype))
    plan = fused.plan(*arrays)
    assert len(plan.launches) == kernels, plan
    return plan


def cases(quick, **choices):
    """Every combination of these parameters. All but the `quick` ones are slow."""
    every = list(product(*choices.values()))
    assert set(quick) <= set(every)
    marked = [pytest.param(*x, marks=() if x in quick else pytest.mark.slow) for x in every]
    return pytest.mark.parametrize(tuple(choices), marked)
