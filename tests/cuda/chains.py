"""Chains for the GPU's tests. Each is a function, and a maker of its arguments."""

import numpy as np

import gemmsmith as gs
from tests.cuda.families import BF16, F16
from tests.support import normal


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def times(weights, v):
    """Before ml_dtypes 0.7, a Python float widens bfloat16 to float32."""
    return weights.astype(v.dtype) @ v


def distances(q, k):
    """How far each key lies behind each query, if the last of both are level."""
    rows, keys = q.shape[-2], k.shape[-2]
    return np.arange(keys - rows, keys)[:, None] - np.arange(keys)


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def attention(q, k, v):
    return times(softmax(scores(q, k)), v)


def causal(q, k, v):
    return times(softmax(np.where(distances(q, k) >= 0, scores(q, k), -np.inf)), v)


def window(q, k, v):
    behind = distances(q, k)
    return times(softmax(np.where((behind >= 0) & (behind < 70), scores(q, k), -np.inf)), v)


def capped(q, k, v):
    return times(softmax(np.where(distances(q, k) >= 0, 2 * np.tanh(scores(q, k) / 2), -np.inf)), v)


def alibi(q, k, v, slopes):
    rows, keys = (np.arange(x.shape[-2], like=x) for x in (q, k))
    apart = np.abs(rows[:, None] + 200 - keys).astype(slopes.dtype)
    return times(softmax(scores(q, k) - slopes * apart), v)


def biased(q, k, v, bias):
    return times(softmax(scores(q, k) + bias), v)


def masked(q, k, v, mask):
    return times(softmax(np.where(mask, scores(q, k), -np.inf)), v)


def documents(q, k, v, ends):
    own = (np.arange(q.shape[-2])[:, None] >= ends).sum(1)
    return masked(q, k, v, own[:, None] == own)


def with_logsumexp(q, k, v):
    s = scores(q, k)
    return times(softmax(s), v), gs.logsumexp(s, -1)


def squares(x, y):
    return (x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * (x @ y.T)


def rbf(x, y, v):
    return times(np.exp(squares(x, y) * (-1 / x.shape[1])), v)


def matern(x, y, v):
    r = np.sqrt(np.maximum(squares(x, y), 0) * (3 / x.shape[1]))
    return ((1 + r) * np.exp(-r)) @ v


def rational(x, y, v):
    weights = 1 / (1 + squares(x, y) / x.shape[1])
    return weights @ v / weights.sum(1, keepdims=True)


def mlp(x, u, v, bias):
    return times(gs.gelu(x @ u * 0.125 + bias, "tanh"), v) + x


def gated_mlp(x, u, w, v):
    return times(gs.silu(x @ u.T * 0.125) * (x @ w.T), v.T)


def gradients(q, k, v, grad, totals, dots):
    """Attention's, from each row's logsumexp and its result's product with `grad`."""
    weights = np.where(distances(q, k) >= 0, np.exp(scores(q, k) - totals), 0)
    slopes = (weights * (grad @ v.mT - dots)).astype(v.dtype)
    return slopes @ k, slopes.mT @ q, weights.astype(v.dtype).mT @ grad


def arrays(*shapes, dtype=BF16):
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def heads(rows, keys, depth, batch=(), width=None, dtype=BF16):
    shapes = (rows, depth), (keys, depth), (keys, width or depth)
    return arrays(*((*batch, *shape) for shape in shapes), dtype=dtype)


def for_gradients(rows, depth):
    q, k, v = heads(rows, rows, depth)
    grad, totals, dots = arrays((rows, depth), (rows, 1), (rows, 1))
    return [q, k, v, grad[::-1].copy(), totals + BF16(4), dots]


def _with_positive_vectors(count, depth, width):
    x, y, v = heads(count, count, depth, width=width, dtype=F16)
    return [x, y, abs(v)]


CHAINS = {
    "causal": (causal, lambda: heads(300, 300, 128, [2])),
    "gradients": (gradients, lambda: for_gradients(264, 64)),
    "decoding": (attention, lambda: arrays((1, 4, 1, 64), (1, 1, 2500, 64), (1, 1, 2500, 64))),
    "rbf": (rbf, lambda: _with_positive_vectors(260, 64, 16)),
    "whole tiles": (attention, lambda: heads(128, 512, 64, dtype=F16)),
    "heads of 32": (causal, lambda: heads(130, 400, 32)),
    "heads of 80": (causal, lambda: heads(130, 400, 80)),
    "heads of 192 and 128": (causal, lambda: heads(130, 400, 192, width=128)),
    "heads of 256": (causal, lambda: heads(130, 400, 256)),
    "odd heads": (attention, lambda: heads(65, 129, 21, width=5)),
    "grouped heads": (causal, lambda: arrays((2, 3, 70, 64), (2, 1, 200, 64), (2, 1, 200, 64))),
    "transposed": (attention, lambda: [x.T.copy().T for x in heads(136, 264, 64)]),
    "keys as values": (lambda q, k: attention(q, k, k), lambda: heads(130, 600, 64)[:2]),
    "window": (window, lambda: heads(520, 520, 64)),
    "capped": (capped, lambda: heads(260, 260, 128)),
    "alibi": (alibi, lambda: [*heads(70, 300, 64, [2]), np.array([[[0.5]], [[0.01]]], BF16)]),
    "bias": (biased, lambda: [*heads(130, 256, 128), *arrays((130, 256))]),
    "float32 bias": (
        lambda q, k, v, bias: softmax(scores(q, k) + bias).astype(v.dtype) @ v,
        lambda: [*heads(130, 200, 128, [2]), normal(2, 130, 200)],
    ),
    "odd bias": (biased, lambda: [*heads(130, 301, 128), *arrays((130, 301))]),
    "mask": (masked, lambda: [*heads(130, 300, 128), normal(130, 300) > 0]),
    "aligned mask": (masked, lambda: [*heads(300, 304, 128), normal(300, 304) > 0]),
    "padding": (masked, lambda: [*heads(70, 400, 64, [2]), np.arange(400) >= [[[0]], [[290]]]]),
    "documents": (documents, lambda: [*heads(600, 600, 64), np.array([5, 5, 290, 600])]),
    "logsumexp": (with_logsumexp, lambda: heads(130, 300, 64)),
    "matern": (matern, lambda: _with_positive_vectors(260, 16, 1)),
    "normalised": (rational, lambda: _with_positive_vectors(260, 32, 24)),
    "mlp": (mlp, lambda: arrays((260, 64), (64, 320), (320, 64), (320,))),
    "gated mlp": (gated_mlp, lambda: arrays((260, 64), (320, 64), (320, 64), (64, 320))),
    "widest": (gated_mlp, lambda: arrays((130, 256), (520, 256), (520, 256), (256, 520))),
    "two results": (
        lambda x, y, u, v: (rbf(x, y, u), rbf(x, y, v).astype(np.float32)),
        lambda: arrays((260, 32), (260, 32), (260, 48), (260, 7)),
    ),
    "one array for two products": (
        lambda x, y, w, v: (np.tanh(x @ w.T) * (y @ w.T)) @ v,
        lambda: arrays((260, 32), (260, 32), (264, 32), (264, 96)),
    ),
    "shared queries": (attention, lambda: arrays((3, 8), (2, 3, 33, 8), (3, 33, 8))),
    "reversed": (attention, lambda: [x[::-1, ::-1] for x in heads(70, 150, 32)]),
    "gradients of 128": (gradients, lambda: for_gradients(264, 128)),
    "gradients of 256": (gradients, lambda: for_gradients(520, 256)),
}
