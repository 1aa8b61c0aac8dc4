"""Answers from NumPy and SciPy alone, and a way to run one epilogue in both worlds."""

import warnings
from types import SimpleNamespace

import numpy as np
import scipy.special

import gemmsmith as gs


def topk(x, k, axis=-1, *, largest=True):
    """By ranking: NaN is largest, and ties go to the lowest index."""
    ranks = np.unique(x, return_inverse=True, equal_nan=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, stable=True)
    best = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, best, axis), best


def logsumexp(x, axis=None, *, keepdims=False):
    if axis is None and not x.size:  # SciPy raises on this, but not on the same values in a row
        x, axis = x.ravel(), 0
    return scipy.special.logsumexp(x, axis, keepdims=keepdims)


PLAIN = SimpleNamespace(topk=topk, logsumexp=logsumexp)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(epilogue, x, w, *others, kernels=None, rtol=2e-5, atol=1e-6):
    """Compare `epilogue(library, x @ w, *others)`, fused and by reference, with NumPy's answer."""
    fused = gs.fuse(lambda x, w, *others: epilogue(gs, x @ w, *others))
    with warnings.catch_warnings(action="ignore"):
        expected = as_tuple(epilogue(PLAIN, x @ np.asarray(w), *others))
    for actual in (fused(x, w, *others), fused.reference(x, w, *others)):
        for got, wanted in zip(as_tuple(actual), expected, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol)
            else:
                np.testing.assert_array_equal(got, wanted)
    plan = fused.plan(x, w, *others)
    if kernels is not None:
        assert str(plan).count("\nkernel ") == kernels, plan
    return plan


def check_plain(epilogue, z, *others, **options):
    """`check`, on exactly the values of `z`: they are added to a product of zeros."""
    x, w = np.zeros((*z.shape[:-1], 1), z.dtype), np.zeros((1, z.shape[-1]), z.dtype)
    return check(
        lambda lib, zeros, z, *rest: epilogue(lib, zeros + z, *rest), x, w, z, *others, **options
    )


def softmax(z, axis):
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)
