"""`algorithm="tcgen05"`: the target for a call that asks for it, and a pass over its products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.cuda.targets import Architecture, Target
from gemmsmith.graph import coding, dtypes, views
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.graph.errors import FusionError
from gemmsmith.graph.nodes import Node, constant, node, rewritten
from gemmsmith.graph.products import asks_for_tcgen05
from gemmsmith.graph.traced import Traced

ARCHITECTURE = Architecture(100, 87, has_tcgen05=True)


def with_tcgen05(target: Target) -> Target:
    """Later GPUs take the PTX of sm_100, but not these instructions. They have no `clusters`."""
    if target.architecture.capability != ARCHITECTURE.capability or not target.room_for(2):
        raise FusionError(
            'algorithm "tcgen05" needs a GPU of compute capability 10.0, such as a B200\n'
            "Leave `algorithm` out."
        )
    return target._replace(architecture=ARCHITECTURE)


def lower_algorithms(roots: Sequence[Node]) -> list[Node]:
    """Give the products that ask for it operands that the instructions take."""
    return rewritten(roots, lambda x: _lowered(x) if asks_for_tcgen05(x) else x)


def _lowered(product: Node) -> Node:
    a, b, *ends = product.args

    def times(a: Node, b: Node, algorithm: str | None) -> Node:
        how = product.detail._replace(algorithm=algorithm)
        return node(product.op, [a, b, *ends], product.shape, product.dtype, how)

    if product.detail.algorithm == "tcgen05-tf32":
        return times(a, b, "tf32")
    if product.op == "matmul" and coding.is_quantized(a) and coding.is_quantized(b):
        return times(_paired_along(a, -1), _paired_along(b, -2), None)
    is_single = dtypes.real_part(product.dtype) == FLOAT32 and (_is_wide(a) or _is_wide(b))
    is_plain = product.op == "matmul" and product.detail.cut != "depth"
    if is_single and is_plain and not any(map(coding.is_quantized, (a, b))):
        return times(a, b, "tf32x3")
    return times(a, b, None)


def _is_wide(x: Node) -> bool:
    if x.op == "complex" or (x.op == "cast" and x.args[0].dtype.itemsize < x.dtype.itemsize):
        return any(map(_is_wide, x.args))
    return x.dtype.itemsize >= FLOAT32.itemsize


def _paired_along(x: Node, k: int) -> Node:
    """A quantised operand whose 4-bit codes share a byte along K, which is axis `k`."""
    (codes, *others), how, other = x.args, x.detail, -3 - k
    if getattr(how.format, "bits", 8) != 4 or how.paired == k or x.shape[k] % 2:
        return x
    if how.paired:
        shifts = constant([[0], [4]] if other == -2 else [0, 4], codes.dtype)
        both: Any = (Traced(views.expand_dims(codes, other)) >> Traced(shifts)) & 15
        shape = list(codes.shape)
        shape[other] *= 2
        codes = views.part(views.reshape(both.node, shape), x.ndim + other, slice(x.shape[other]))
    low, high = (Traced(views.part(codes, x.ndim + k, slice(i, None, 2))) for i in (0, 1))
    pairs: Any = low | high << 4
    return node(x.op, [pairs.node, *others], x.shape, x.dtype, how._replace(paired=k))
