"""Nearest neighbours among handwritten digits in one kernel, checked against scikit-learn."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors

import gemmsmith as gs

NEIGHBOURS = 5


@gs.fuse
def search(queries: np.ndarray, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The squared distances and the indices of each query's k nearest points."""
    norms = (queries * queries).sum(axis=1)[:, None] + (points * points).sum(axis=1)
    return gs.topk(norms - 2 * (queries @ points.T), k, largest=False)


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    points, queries, known, unknown = train_test_split(
        images.astype(np.float32), digits, random_state=0
    )

    squares, indices = search(queries, points, NEIGHBOURS)

    votes = [np.bincount(row).argmax() for row in known[indices]]
    print(f"{NEIGHBOURS} neighbours name {np.mean(votes == unknown):.1%} of {len(queries)} digits")

    # Equally distant neighbours may come in either order, so indices are judged by distance.
    expected, _ = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(points).kneighbors(queries)
    reached = np.linalg.norm(queries[:, None] - points[indices], axis=2)
    if not (np.allclose(np.sqrt(squares), expected) and np.allclose(reached, expected)):
        raise SystemExit("gemmsmith and scikit-learn disagree")
    print("the distances match scikit-learn's")


if __name__ == "__main__":
    main()
