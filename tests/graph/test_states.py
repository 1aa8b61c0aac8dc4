"""What declaring a reduction promises. Each test covers the whole table."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.graph import states
from gemmsmith.graph.gradients import pulled_back
from gemmsmith.graph.traced import Traced
from tests.support import normal

KINDS = [kind for kind in states.REDUCTIONS if kind != "pairs"]  # which only `quantize` makes
INDICES = {"take": np.array([[5, 0, 5]] * 4), "scatter": np.arange(48).reshape(4, 12) % 3}
X = normal(4, 12, dtype=np.float64)

every_kind = pytest.mark.parametrize("kind", KINDS)


def state(kind, x, indices):
    size = 3 if kind in states.SELECTIONS else 1
    return states.reduce(kind, x.node, 1, size, indices if indices is None else indices.node)


@gs.fuse
def fields(x, kind, indices):
    return list(map(Traced, state(kind, x, indices)))


def assert_same_state(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-13, strict=True)


@every_kind
def test_kernels_agree_with_the_reference(kind):
    x = X.copy()
    x[0, 5], x[1, 7], x[2, [2, 9]] = np.nan, -np.inf, 9
    found, wanted = (f(x, kind, INDICES.get(kind)) for f in (fields, fields.reference))
    if kind == "moments":  # beside an infinity the variance is NaN, and the mean is not used
        found[1][1], wanted[1][1] = 0, 0
    assert_same_state(found, wanted)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in INDICES])
@pytest.mark.parametrize("splits", [[4, 8], [*range(1, 12)]], ids=["thirds", "single values"])
def test_the_states_of_splits_merge_into_the_whole(kind, splits):
    size, reference = 3 if kind in states.SELECTIONS else 1, states.REDUCTIONS[kind].reference

    def of_split(x):
        return list(map(Traced, states.reduce(kind, x.node, 1, min(size, x.shape[1]))))

    def merged(*parts):
        return list(map(Traced, states.merge(kind, [x.node for x in parts], 1, size)))

    each = [gs.fuse(of_split).reference(x) for x in np.split(X, splits, 1)]
    parts = [np.concatenate(field, 1) for field in zip(*each, strict=True)]
    if parts[-1].dtype == np.int64:
        parts[-1] += np.repeat([0, *splits], each[0][0].shape[1])
    assert_same_state(gs.fuse(merged).reference(*parts), reference(X, 1, size))


@every_kind
def test_gradients_against_finite_differences(kind):
    def total(x, indices):
        """Of the floats in the state. That of a logsumexp has a gradient only as a whole."""
        parts = [Traced(field) for field in state(kind, x, indices) if field.dtype.kind == "f"]
        return np.sin(parts[0] + np.log(parts[1]) if kind == "logsumexp" else sum(parts)).sum()

    def gradient(x, indices):
        y = total(x, indices)
        return Traced(*pulled_back([y.node], [np.ones_like(y).node], [x.node]))

    indices, step = INDICES.get(kind), 1e-7 * normal(4, 12, dtype=np.float64, seed=1)
    above, below = (gs.fuse(total).reference(x, indices) for x in (X + step, X - step))
    found = (gs.fuse(gradient).reference(X, indices) * step).sum()
    np.testing.assert_allclose(found, (above - below) / 2, 1e-5)
