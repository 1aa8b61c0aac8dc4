"""Reductions of products that are too large to be worth storing, and of plain arrays."""

from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.gpu.rows import Function, Row, compiled, normal

HALF = torch.float16


def nearest_centres(points: Any, centres: Any, squares: Any) -> Any:
    """A point's own length does not change which centre is nearest."""
    return (squares - 2 * (points @ centres.T)).argmin(1)


def nearest_neighbours(queries: Any, points: Any) -> Any:
    values, indices = (queries @ points.T).topk(10)
    return values, indices


def log_partition(x: Any, w: Any) -> Any:
    return (x @ w.T).logsumexp(1)


def softmax(x: Any) -> Any:
    return x.softmax(1)


def _clusters() -> list[torch.Tensor]:
    centres = normal(1024, 128, dtype=HALF)
    return [normal(2**20, 128, dtype=HALF), centres, centres.float().square().sum(1)]


def _by_flash_kmeans(points: Any, *_: Any) -> Function:
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton as assign

    lengths = points.float().square().sum(1)[None]
    return lambda x, centres, squares: assign(x[None], centres[None], lengths, c_sq=squares[None])[
        0
    ]


def _queries_and_points() -> list[torch.Tensor]:
    return [normal(4096, 128, dtype=HALF), normal(2**20, 128, dtype=HALF)]


_SPECIALISTS = {"flash-kmeans": _by_flash_kmeans} if find_spec("flash_kmeans") else {}

ROWS = [
    Row("kmeans", 1.3, nearest_centres, _clusters, compiled(nearest_centres) | _SPECIALISTS),
    Row("knn-top10", 5.0, nearest_neighbours, _queries_and_points),
    Row(
        *("logsumexp", 1.15, log_partition),
        lambda: [normal(8192, 2048), normal(128256, 2048, scale=2048**-0.5)],
        compiled(log_partition),
    ),
    Row("softmax", 1.0, softmax, lambda: [normal(65536, 1024)], compiled(softmax)),
]
