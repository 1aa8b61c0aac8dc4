"""Two products in a row, with a middle matrix that need not be stored."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import log_softmax

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, normal
from benchmarks.row import Contender, Inputs, Row
from gemmsmith.cli.timing import Entry


def attention(heads: int, length: int, size: int, target: float) -> Row:
    def in_numpy(q: Array, k: Array, v: Array) -> Array:
        i = np.arange(length, like=q)
        scores = np.where(i[:, None] >= i, q @ k.mT * size**-0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights @ v / weights.sum(-1, keepdims=True)

    def head_by_head(q: Array, k: Array, v: Array) -> Array:
        return np.stack(list(map(in_numpy, q[0], k[0], v[0])))[None]

    def in_torch(torch: Any, q: Any, k: Any, v: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def in_jax(jax: Any, *operands: Any) -> Any:
        q, k, v = (x.swapaxes(1, 2) for x in operands)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).swapaxes(1, 2)

    return Row(
        name="attention",
        target=target,
        flops=2 * heads * length * (length + 1) * size,
        operands=dict.fromkeys("qkv", normal(1, heads, length, size)),
        answer=head_by_head,
        ours=gs.fuse(in_numpy),
        peers=[
            peers.torch_eager(in_torch),
            peers.torch_compile(in_torch),
            peers.jax_jit(in_jax),
        ],
    )


def kernel_sum(points: int, dimensions: int, vectors: int, target: float) -> Row:
    gamma = 1 / dimensions

    def in_numpy(x: Array, y: Array, v: Array) -> Array:
        squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * (x @ y.T)
        return np.exp(-gamma * squares) @ v

    def in_numpy_chunks(x: Array, y: Array, v: Array) -> Array:
        return np.concatenate([in_numpy(x[i : i + 256], y, v) for i in range(0, points, 256)])

    def in_torch_chunks(rows: int, torch: Any, x: Any, y: Any, v: Any) -> Any:
        """The rows' own lengths are a factor of the result, so they need no pass of their own."""
        lengths, room = -gamma * (y * y).sum(1), torch.empty(rows, points)
        parts = [
            torch.addmm(lengths, part, y.T, alpha=2 * gamma, out=room).exp_() @ v
            for part in x.split(rows)
        ]
        return torch.cat(parts) * torch.exp(-gamma * (x * x).sum(1, keepdim=True))

    def in_any(library: Any, x: Any, y: Any, v: Any) -> Any:
        squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * (x @ y.T)
        return getattr(library, "numpy", library).exp(-gamma * squares) @ v

    return Row(
        name="kernel-sum",
        target=target,
        flops=2 * points * points * (dimensions + vectors),
        operands={
            "x": normal(points, dimensions),
            "y": normal(points, dimensions),
            "v": normal(points, vectors),
        },
        answer=in_numpy_chunks,
        ours=gs.fuse(in_numpy),
        peers=[
            peers.torch_eager(partial(in_torch_chunks, 32), "chunks of 32 rows"),
            peers.torch_eager(partial(in_torch_chunks, 256), "chunks of 256 rows"),
            peers.torch_compile(in_any),
            peers.jax_jit(in_any),
        ],
    )


def loss(tokens: int, words: int, width: int, target: float) -> Row:
    def with_gradients(function: Any, x: Any, w: Any, labels: Any) -> tuple[Any, ...]:
        value = function(x, w, labels)
        return value.detach(), *peers.import_torch().autograd.grad(value, (x, w))

    def as_tensors(x: Array, w: Array, labels: Array) -> tuple[Any, ...]:
        return *(peers.to_torch(y).requires_grad_() for y in (x, w)), peers.to_torch(labels)

    def peer(library: str) -> Contender:
        def prepare(inputs: Inputs) -> Entry:
            torch, function = peers.import_torch(), _cross_entropy(peers.import_torch())
            function = function if library == "torch" else torch.compile(function, dynamic=False)
            return Entry(partial(with_gradients, function, *as_tensors(*inputs.arrays.values())))

        return Contender(library, prepare)

    def as_one(parts: Any, *_: Array) -> Array:
        """Scaled to like magnitudes, so that an error in any part shows."""
        value, dx, dw = parts
        return np.concatenate(
            [[value / np.log(words)], dx.ravel() * tokens, dw.ravel() * tokens / 16]
        )

    def answer(x: Array, w: Array, labels: Array) -> Array:
        logarithms, chosen = log_softmax(x @ w.T, 1), (np.arange(tokens), labels)
        errors = np.exp(logarithms)
        errors[chosen] -= 1
        return as_one((-logarithms[chosen].mean(), errors @ w / tokens, errors.T @ x / tokens))

    return Row(
        name="loss",
        target=target,
        flops=6 * tokens * words * width,
        operands={
            "x": normal(tokens, width),
            "w": normal(words, width, scale=width**-0.5),
            "labels": lambda rng: rng.integers(words, size=tokens),
        },
        answer=answer,
        compared=as_one,
        ours=with_gradients,
        our_operands=lambda *x: (gs.fuse(_cross_entropy(peers.import_torch())), *as_tensors(*x)),
        peers=[peer("torch"), peer("torch.compile")],
    )


def _cross_entropy(torch: Any) -> Any:
    cross_entropy = torch.nn.functional.cross_entropy
    return lambda x, w, labels: cross_entropy(x @ w.T, labels)


ROWS = [
    attention(12, 2048, 64, target=1.2),
    kernel_sum(16384, 16, 4, target=3.5),
    loss(1024, 50257, 256, target=1.2),
]
