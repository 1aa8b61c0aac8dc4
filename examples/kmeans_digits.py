"""K-means on handwritten digits without a matrix of distances, checked against scikit-learn."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

import gemmsmith as gs

CLUSTERS = 10


@gs.fuse
def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    # A point's own squared norm is the same for every centre, so it can be left out.
    return np.argmin((centres * centres).sum(axis=1) - 2 * (points @ centres.T), axis=1)


def kmeans(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each point's cluster, by Lloyd's algorithm."""
    labels = nearest(points, centres)
    while True:
        centres = np.stack([points[labels == i].mean(axis=0) for i in range(len(centres))])
        previous, labels = labels, nearest(points, centres)
        if np.array_equal(labels, previous):
            return labels


def main() -> None:
    points = load_digits().data
    # Pixels are whole numbers. The noise keeps any point from lying midway between two centres.
    start = points[:CLUSTERS] + np.random.default_rng(0).normal(0, 0.01, points[:CLUSTERS].shape)

    labels = kmeans(points, start)

    expected = KMeans(CLUSTERS, init=start, n_init=1, tol=0).fit_predict(points)
    print(f"cluster sizes: {np.bincount(labels)}")
    print(f"{np.sum(labels == expected)} of {len(points)} labels match scikit-learn's")
    if not np.array_equal(labels, expected):
        raise SystemExit("gemmsmith and scikit-learn disagree")


if __name__ == "__main__":
    main()
