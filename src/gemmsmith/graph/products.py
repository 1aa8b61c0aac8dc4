"""Matrix products, with NumPy's rules for vectors and batches."""

from __future__ import annotations

from gemmsmith.graph import dtypes, views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.elementwise import broadcast, convert
from gemmsmith.graph.nodes import Node, Shape, node


def matmul(a: Node, b: Node, dtype: DType | None = None) -> Node:
    """`a @ b`, summed in `dtype` if that is given."""
    shape = _matrix_shape(a.shape, b.shape)
    left = views.expand_dims(a, 0) if a.ndim == 1 else a
    right = views.expand_dims(b, 1) if b.ndim == 1 else b
    dtype = dtype or dtypes.of_product(a.dtype, b.dtype)
    summed = dtypes.INT32 if dtype.itemsize == 1 and not dtypes.is_float(dtype) else dtype
    product = convert(node("matmul", [left, right], shape, summed), dtype)
    return views.squeeze(product, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


def _matrix_shape(a: Shape, b: Shape) -> Shape:
    """The product's shape, with a vector counted as one row or one column."""
    problem = f"cannot multiply shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{problem}: a matrix product takes no scalars, so use `*`")
    *a_batch, m, k = (1, *a) if len(a) == 1 else a
    *b_batch, depth, n = (*b, 1) if len(b) == 1 else b
    if k != depth:
        raise ValueError(f"{problem}: the inner sizes {k} and {depth} differ")
    try:
        return (*broadcast(tuple(a_batch), tuple(b_batch)), m, n)
    except ValueError:
        raise ValueError(f"{problem}: their batches cannot be broadcast together") from None
