"""The nearest of a million points for each query, on a cluster, with no matrix of scores."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import gemmsmith as gs

POINTS, WANTED = 1_000_000, [5, 500_000, 999_999]


@gs.fuse
def nearest(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ((points * points).sum(axis=1) - 2 * (queries @ points.T)).argmin(axis=1)


def main() -> None:
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster):
        points = da.random.default_rng(0).random((POINTS, 32), np.float32, chunks=(100_000, 32))
        found = nearest(points[WANTED].compute() + 0.001, points).compute()
    print(f"queries beside points {WANTED} found {found.tolist()}")
    if found.tolist() != WANTED:
        raise SystemExit("a query missed its point")


if __name__ == "__main__":
    main()
