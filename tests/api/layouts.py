"""The same values, laid out in memory in each way that NumPy allows."""

import numpy as np


def strided(x):
    wide = np.full(
        [2 * size + 1 for size in x.shape], np.nan if x.dtype.kind == "f" else 1, x.dtype
    )
    view = wide[(*[slice(1, None, 2)] * x.ndim, ...)]
    view[...] = x
    return view


def padded(x):
    """Contiguous rows, with NaN between them."""
    wide = np.full([size + 3 for size in x.shape], np.nan if x.dtype.kind == "f" else 1, x.dtype)
    view = wide[(*[slice(1, -2)] * x.ndim, ...)]
    view[...] = x
    return view


def backwards(x):
    flip = (*[slice(None, None, -1)] * x.ndim, ...)
    return x[flip].copy()[flip]


def at_offset(x, offset=1):
    """Starting `offset` bytes past a cache line."""
    memory = np.zeros(x.nbytes + 128, np.uint8)
    view = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % 64 + offset)
    view[...] = x
    return view


def record_field(x):
    """Strides that are not a multiple of the element's size."""
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "plain": np.copy,
    "transposed": lambda x: x.copy(order="F"),
    "strided": strided,
    "padded": padded,
    "reversed": backwards,
    "odd offset": at_offset,
    "record field": record_field,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}


def unwritten(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)
