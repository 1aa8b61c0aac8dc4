"""Scans by NumPy, one segment at a time."""

from itertools import pairwise

import numpy as np


def expected(x, axis=None, *, totals=False, exclusive=False, reverse=False, dtype=None, **cut):
    """`cut` has `segment_size` or `ends`."""
    dtype = dtype or np.cumsum(x.ravel()[:0]).dtype
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    wide = {"i": dtype, "u": dtype, "c": np.complex128}.get(np.dtype(dtype).kind, np.float64)
    lines = np.moveaxis(x.astype(wide), axis, 0)
    size = cut.get("segment_size") or len(lines)
    ends = cut["ends"] if "ends" in cut else range(size, len(lines) + size, size)
    parts = []
    for start, stop in pairwise([0, *ends]):
        segment = lines[start:stop][:: -1 if reverse else 1]
        sums = np.concatenate([np.zeros_like(lines[:1]), segment.cumsum(0, wide)])
        kept = sums[-1:] if totals else sums[:-1] if exclusive else sums[1:]
        parts.append(kept[:: -1 if reverse else 1])
    return np.moveaxis(np.concatenate(parts), 0, axis).astype(dtype)


def ragged_ends(length, mean, seed=0):
    """With empty segments at both ends, and others by chance."""
    cuts = np.random.default_rng(seed).integers(0, length + 1, length // mean)
    return np.sort([0, 0, *cuts, length, length])
