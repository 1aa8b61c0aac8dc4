"""Distances between all pairs of points, taken from their differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, normal
from benchmarks.reduce import numpy_chunks, torch_chunks
from benchmarks.row import Function, Row


def broadcast_distance(m: int, n: int, k: int, target: float) -> Row:
    """No contender may expand the square, which would lose the distances of close points."""

    def least(x: Any, y: Any) -> Any:
        return ((x[:, None] - y[None]) ** 2).sum(-1).min(1)

    def in_torch(torch: Any, x: Any, y: Any) -> Any:
        return ((x[:, None] - y[None]) ** 2).sum(-1).amin(1)

    def with_cdist(torch: Any, x: Any, y: Any) -> Any:
        return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist").amin(1).square_()

    def in_numba(prange: Function) -> Callable[[Array, Array], Array]:
        def loops(x: Array, y: Array) -> Array:
            columns, found = np.ascontiguousarray(y.T), np.empty(len(x), x.dtype)
            for i in prange(len(x)):
                totals = np.zeros(len(y), x.dtype)
                for axis in range(len(columns)):
                    own, others = x[i, axis], columns[axis]
                    for j in range(len(y)):
                        totals[j] += (own - others[j]) * (own - others[j])
                found[i] = totals.min()
            return found

        return loops

    return Row(
        name="broadcast-distance",
        target=target,
        flops=3 * m * n * k,
        operands={"x": normal(m, k), "y": normal(n, k)},
        answer=numpy_chunks(least, 64),
        ours=gs.fuse(least),
        peers=[
            peers.numpy(numpy_chunks(least, 4), "row chunks"),
            peers.torch_eager(torch_chunks(with_cdist, 512), "cdist in row chunks"),
            peers.torch_compile(in_torch),
            peers.jax_jit(lambda jax, x, y: least(x, y)),
            peers.numba(in_numba, parallel=True),
        ],
    )


ROWS = [broadcast_distance(4096, 4096, 16, target=3.0)]
