"""Matrix products, with NumPy's rules for vectors and batches, and their ragged forms."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.graph import coding, dtypes, tracing, views
from gemmsmith.graph.coded_rows import kept_quantized
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.elementwise import broadcast, convert
from gemmsmith.graph.errors import at_least
from gemmsmith.graph.nodes import Node, Shape, node
from gemmsmith.graph.rounding import rounded

ALGORITHMS = ("3m", "bf16x3", "bf16x9", "tf32", "tf32x3", "tcgen05", "tcgen05-tf32")


class Columns(NamedTuple):
    """The part of B that a product takes, once it has been cut: from `start`, `step` apart.

    With a `head_width`, the product's first axis counts heads, which lie so many columns apart.
    Those are a batch of narrow products, unless they only come apart `in_epilogue`.
    """

    start: int
    step: int
    head_width: int
    in_epilogue: bool


class Turn(NamedTuple):
    """What is done to each pair of steps along A's K: an exchange, and then changes of sign."""

    swaps: bool
    negates: tuple[bool, bool]

    @property
    def T(self) -> Turn:
        """What gives the same product if it is done to B instead."""
        return self._replace(negates=self.negates[::-1]) if self.swaps else self


class Product(NamedTuple):
    """The detail of a "matmul" node. With a `cut`, its third argument is the groups' ends.

    Cut along "rows", it is (M, K) by (G, K, N). Cut along "depth", its first axis is the groups.
    """

    split_k: int | None = None
    is_serial: bool = False
    algorithm: str | None = None
    cut: Literal["rows", "depth"] | None = None
    is_depthwise: bool = False  # each of its channels meets only its own patches
    is_distance: bool = False  # each step adds a squared difference
    columns: Columns | None = None
    turn: Turn | None = None

    @classmethod
    def asked(cls, split_k: Any, split_k_mode: Any, algorithm: Any) -> Product:
        split_k = at_least(1, split_k, "split_k")
        if split_k_mode not in ("parallel", "serial"):
            raise ValueError(f"split_k_mode is {split_k_mode!r}; choose 'parallel' or 'serial'")
        if algorithm is not None and algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm is {algorithm!r}; choose None or one of {ALGORITHMS}")
        return cls(split_k, split_k_mode == "serial", algorithm)


_PLAIN = Product()


def matmul(a: Node, b: Node, dtype: DType | None = None, how: Product = _PLAIN) -> Node:
    """`a @ b`, summed in `dtype` if that is given."""
    shape = matrix_shape(a.shape, b.shape)
    left = views.expand_dims(a, 0) if a.ndim == 1 else a
    right = views.expand_dims(b, 1) if b.ndim == 1 else b
    product = _product([left, right], shape, dtype, how)
    return views.squeeze(product, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


def ragged_matmul(
    a: Node, b: Node, ends: Node, dtype: DType | None, how: Product, may_pad: bool = False
) -> Node:
    """The ranks of the operands tell which axis `ends` cuts.

    Rows may go on past the last end. The gradients of such a product `may_pad` on any axis.
    """
    if (a.ndim, b.ndim) not in ((2, 3), (3, 2), (2, 2)):
        raise ValueError(
            f"with `ends`, shapes {a.shape} and {b.shape} must be (M, K) by (G, K, N), "
            "(G, M, K) by (K, N), or (M, K) by (K, N)"
        )
    *groups, m, n = matrix_shape(a.shape, b.shape)
    cut_length = m if b.ndim == 3 else n if a.ndim == 3 else a.shape[1]
    tracing.use_ends(ends, groups[0] if groups else None, cut_length, may_pad or b.ndim == 3)
    if not groups:
        return _product([a, b, ends], (ends.size, m, n), dtype, how._replace(cut="depth"))
    if b.ndim == 3:
        return _product([a, b, ends], (m, n), dtype, how._replace(cut="rows"))
    transposed = [coding.transposed(b), coding.transposed(a), ends]
    return views.transpose(_product(transposed, (n, m), dtype, how._replace(cut="rows")))


def per_group(values: Node, ends: Node, axis: int) -> Node:
    axis = normalize_axis_index(axis, values.ndim)
    length = tracing.use_ends(ends, values.shape[axis], None)
    shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
    return node("repeat", [values, ends], shape, values.dtype, axis)


def dtype_of(a: Node, b: Node, depth: int | None = None) -> DType:
    """`depth` is the most terms that a sum can have. By default it is K, the last size of `a`."""
    left, right = (None if coding.is_quantized(x) else x.dtype for x in (a, b))
    return dtypes.of_product(left, right, math.prod(a.shape[-1:]) if depth is None else depth)


def summed_in(dtype: DType) -> DType:
    return dtypes.INT32 if dtype.itemsize == 1 and not dtypes.is_float(dtype) else dtype


def asks_for_tcgen05(x: Node) -> bool:
    return x.op in ("matmul", "conv") and (x.detail.algorithm or "").startswith("tcgen05")


def check_algorithm(algorithm: str | None, dtype: DType) -> None:
    if algorithm == "3m" and dtype.kind != "c":
        raise ValueError(f"algorithm '3m' is for complex products, and this one is {dtype}")
    if algorithm not in (None, "3m", "tcgen05") and dtype != dtypes.FLOAT32:
        raise ValueError(
            f"algorithm {algorithm!r} is for float32 products, and this one is {dtype}"
        )


def _product(args: list[Node], shape: Shape, dtype: DType | None, how: Product) -> Node:
    dtype = dtype or dtype_of(args[0], args[1])
    check_algorithm(how.algorithm, dtype)
    if how.split_k:
        how = how._replace(split_k=min(how.split_k, max(args[0].shape[-1], 1)))
    if coding.is_quantized(args[1]):
        args = [kept_quantized(args[0]), *args[1:]]
    operands, scales = zip(*(coding.unscaled(rounded(x)) for x in args), strict=True)
    if dtypes.real_part(dtype) == dtypes.FLOAT64:
        wide = dtypes.FLOAT64
        operands = tuple(
            coding.with_dtype(x, wide) if coding.is_quantized(x) else x for x in operands
        )
    product = convert(node("matmul", operands, shape, summed_in(dtype), how), dtype)
    for side, own in enumerate(scales):
        for scale in own:
            product = coding.times_global_scale(product, side, convert(scale, dtype))
    return product


def matrix_shape(a: Shape, b: Shape) -> Shape:
    """The product's shape, with a vector counted as one row or one column."""

    def problem() -> str:
        return f"cannot multiply shapes {a} and {b}"

    if not a or not b:
        raise ValueError(f"{problem()}: a matrix product takes no scalars, so use `*`")
    *a_batch, m, k = (1, *a) if len(a) == 1 else a
    *b_batch, depth, n = (*b, 1) if len(b) == 1 else b
    if k != depth:
        raise ValueError(f"{problem()}: the inner sizes {k} and {depth} differ")
    try:
        return (*broadcast(tuple(a_batch), tuple(b_batch)), m, n)
    except ValueError:
        raise ValueError(f"{problem()}: their batches cannot be broadcast together") from None
