"""Gated products, and products that are reduced without being stored."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, normal, unit_rows, weights
from benchmarks.row import Function, Row


def numpy_chunks(function: Function, rows: int) -> Function:
    """`function` on some rows of its first operand at a time, so that the product stays small."""

    def chunked(x: Array, other: Array) -> Any:
        parts = [function(x[start : start + rows], other) for start in range(0, len(x), rows)]
        return join(np.concatenate, parts)

    return chunked


def torch_chunks(function: Function, rows: int) -> Function:
    def chunked(torch: Any, x: Any, other: Any) -> Any:
        return join(torch.cat, [function(torch, chunk, other) for chunk in x.split(rows)])

    return chunked


def jax_chunks(function: Function, rows: int) -> Function:
    def chunked(jax: Any, x: Any, other: Any) -> Any:
        return jax.lax.map(lambda row: function(jax, row, other), x, batch_size=rows)

    return chunked


def join(concatenate: Function, parts: list[Any]) -> Any:
    if isinstance(parts[0], tuple):
        return tuple(map(concatenate, zip(*parts, strict=True)))
    return concatenate(parts)


def swiglu(m: int, n: int, k: int, target: float) -> Row:
    def in_numpy(x: Array, u: Array, v: Array) -> Array:
        gate, y = x @ u, x @ v
        y *= gate
        np.exp(np.negative(gate, out=gate), out=gate)
        gate += 1
        y /= gate
        return y

    def in_torch(torch: Any, x: Any, u: Any, v: Any) -> Any:
        return torch.nn.functional.silu(x @ u, inplace=True).mul_(x @ v)

    return Row(
        name="swiglu",
        target=target,
        flops=4 * m * n * k,
        operands={"x": normal(m, k), "u": weights(k, n), "v": weights(k, n)},
        constant=["u", "v"],
        answer=in_numpy,
        ours=gs.fuse(lambda x, u, v: gs.silu(x @ u) * (x @ v)),
        peers=[
            peers.numpy(in_numpy),
            peers.torch_eager(in_torch),
            peers.with_transposed_weights(peers.torch_eager(in_torch)),
            peers.torch_compile(in_torch),
            peers.torch_compile(in_torch, "max-autotune", autotune=True),
            peers.jax_jit(lambda jax, x, u, v: jax.nn.silu(x @ u) * (x @ v)),
            peers.onnx_runtime("""
                gate = MatMul(x, u)  s = Sigmoid(gate)  silu = Mul(gate, s)
                up = MatMul(x, v)  y = Mul(silu, up)
            """),
        ],
    )


def kmeans_assign(m: int, n: int, k: int, target: float) -> Row:
    """Everyone may leave out a point's own squared norm, which does not change its choice."""

    def nearest(x: Any, centres: Any) -> Any:
        return ((centres * centres).sum(axis=1) - 2 * (x @ centres.T)).argmin(axis=-1)

    def distances(labels: Array, x: Array, centres: Array) -> Array:
        return np.square(x - centres[labels.ravel()]).sum(axis=1)

    def in_numpy(x: Array, centres: Array) -> Array:
        half_norms = 0.5 * (centres * centres).sum(axis=1)

        def assign(rows: Array, columns: Array) -> Array:
            z = rows @ columns
            z -= half_norms
            return z.argmax(axis=1)

        return numpy_chunks(assign, 1024)(x, centres.T)

    def in_torch(torch: Any, x: Any, centres: Any) -> Any:
        norms = centres.square().sum(1)
        return torch.addmm(norms, x, centres.T, alpha=-2).min(1).indices

    def in_jax(jax: Any, x: Any, centres: Any) -> Any:
        return nearest(x, centres)

    def fit(x: Array, centres: Array) -> Callable[[], Array]:
        from sklearn.cluster import KMeans

        return partial(KMeans(n, init=centres, n_init=1, max_iter=1).fit(centres).predict, x)

    return Row(
        name="kmeans-assign",
        target=target,
        flops=2 * m * n * k,
        operands={"x": normal(m, k), "centres": normal(n, k)},
        answer=lambda x, centres: distances(numpy_chunks(nearest, 1024)(x, centres), x, centres),
        compared=distances,
        ours=gs.fuse(nearest),
        peers=[
            peers.numpy(in_numpy, "row chunks"),
            peers.torch_eager(torch_chunks(in_torch, 4096), "row chunks"),
            peers.torch_compile(in_torch),
            peers.jax_jit(in_jax),
            peers.jax_jit(jax_chunks(in_jax, 2048), "row chunks"),
            peers.onnx_runtime("""
                axes = Constant<value_ints = [1]>()
                norms = ReduceSumSquare<keepdims = 0>(centres, axes)
                z = Gemm<alpha = -2.0, transB = 1>(x, centres, norms)
                labels = ArgMin<axis = 1, keepdims = 0>(z)
            """),
            peers.faiss(lambda faiss, x, centres: faiss.knn(x, centres, 1)[1]),
            peers.scikit_learn(fit),
        ],
    )


def knn_top10(m: int, n: int, k: int, target: float) -> Row:
    """The vectors have length 1, so scikit-learn's distances rank them as inner products do."""

    def in_numpy(queries: Array, points: Array) -> tuple[Array, Array]:
        z = queries @ points.T
        best = np.argpartition(z, -10, axis=1)[:, -10:]
        order = np.argsort(-np.take_along_axis(z, best, 1), axis=1)
        indices = np.take_along_axis(best, order, 1)
        return np.take_along_axis(z, indices, 1), indices

    def scores(result: tuple[Array, Array], queries: Array, points: Array) -> Array:
        values, indices = result
        return np.stack([values, np.einsum("mk,mjk->mj", queries, points[indices])])

    def in_torch(torch: Any, queries: Any, points: Any) -> Any:
        return (queries @ points.T).topk(10)

    def in_jax(jax: Any, queries: Any, points: Any) -> Any:
        return jax.lax.top_k(queries @ points.T, 10)

    def in_faiss(faiss: Any, queries: Array, points: Array) -> Any:
        return faiss.knn(queries, points, 10, faiss.METRIC_INNER_PRODUCT)

    def fit(queries: Array, points: Array) -> Callable[[], tuple[Array, Array]]:
        from sklearn.neighbors import NearestNeighbors

        model = NearestNeighbors(n_neighbors=10, algorithm="brute").fit(points)

        def search() -> tuple[Array, Array]:
            distances, indices = model.kneighbors(queries)
            return 1 - distances**2 / 2, indices

        return search

    return Row(
        name="knn-top10",
        target=target,
        flops=2 * m * n * k,
        operands={"queries": unit_rows(m, k), "points": unit_rows(n, k)},
        answer=lambda *operands: scores(numpy_chunks(in_numpy, 128)(*operands), *operands),
        compared=scores,
        ours=gs.fuse(lambda queries, points: gs.topk(queries @ points.T, 10)),
        peers=[
            peers.numpy(numpy_chunks(in_numpy, 256), "row chunks"),
            peers.torch_eager(torch_chunks(in_torch, 256), "row chunks"),
            peers.torch_compile(in_torch),
            peers.jax_jit(in_jax),
            peers.jax_jit(jax_chunks(in_jax, 64), "row chunks"),
            peers.onnx_runtime("""
                k = Constant<value_ints = [10]>()
                z = Gemm<transB = 1>(queries, points)
                values, indices = TopK(z, k)
            """),
            peers.faiss(in_faiss),
            peers.scikit_learn(fit),
        ],
    )


def logsumexp(m: int, n: int, k: int, target: float) -> Row:
    def in_numpy(x: Array, w: Array) -> Array:
        z = x @ w
        top = z.max(axis=1)
        z -= top[:, None]
        return np.log(np.exp(z, out=z).sum(axis=1)) + top

    def in_torch(torch: Any, x: Any, w: Any) -> Any:
        z = x @ w
        top = z.amax(1)
        return z.sub_(top[:, None]).exp_().sum(1).log_().add_(top)

    def in_torch_columns(torch: Any, x: Any, w: Any) -> Any:
        return torch.stack([in_torch(torch, x, chunk) for chunk in w.split(1024, 1)]).logsumexp(0)

    def in_jax(jax: Any, x: Any, w: Any) -> Any:
        return jax.nn.logsumexp(x @ w, axis=-1)

    return Row(
        name="logsumexp",
        target=target,
        flops=2 * m * n * k,
        operands={"x": normal(m, k), "w": weights(k, n)},
        answer=numpy_chunks(in_numpy, 256),
        ours=gs.fuse(lambda x, w: gs.logsumexp(x @ w, 1)),
        peers=[
            peers.numpy(in_numpy),
            peers.torch_eager(torch_chunks(in_torch, 128), "row chunks"),
            peers.torch_eager(in_torch_columns, "column chunks"),
            peers.torch_compile(lambda torch, x, w: (x @ w).logsumexp(1)),
            peers.jax_jit(in_jax),
            peers.jax_jit(jax_chunks(in_jax, 128), "row chunks"),
            peers.onnx_runtime("""
                axes = Constant<value_ints = [1]>()
                z = MatMul(x, w)
                y = ReduceLogSumExp<keepdims = 0>(z, axes)
            """),
        ],
    )


ROWS = [
    swiglu(512, 1536, 576, target=1.1),
    kmeans_assign(100_000, 512, 32, target=2.0),
    knn_top10(1024, 100_000, 128, target=1.5),
    logsumexp(1024, 50257, 256, target=1.3),
]
