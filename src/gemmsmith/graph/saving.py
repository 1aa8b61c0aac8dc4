"""Which values a forward pass should keep, so that the backward pass need not multiply again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Node, in_order

_SHALLOW = 256
"""Up to this K, a product is computed again as quickly as it is written and read back."""

_MOST_TIMES_A_RESULT = 4
"""What is larger was fused so that it would never be stored."""


def worth_saving(results: Sequence[Node], gradients: Sequence[Node]) -> list[Node]:
    """The deep products that the gradients need, each with any bias or residual added."""
    forward = in_order(results)
    readers: dict[Node, list[Node | None]] = defaultdict(list, {x: [None] for x in results})
    for reader in forward:
        for arg in reader.args:
            readers[arg].append(reader)
    needed, largest = set(in_order(gradients)), max(x.size for x in results)
    saved: dict[Node, None] = {}
    for value in forward:
        is_deep = value.op == "matmul" and value.args[0].shape[-1] > _SHALLOW
        is_small = 0 < value.size <= _MOST_TIMES_A_RESULT * largest
        if is_deep and is_small and value in needed and dtypes.is_float(value.dtype):
            while (later := _sum_that_reads(value, readers[value])) and later in needed:
                value = later
            saved[value] = None
    return list(saved)


def _sum_that_reads(value: Node, readers: Sequence[Node | None]) -> Node | None:
    """Its only reader, if that adds something to it. Then no gradient needs the value itself."""
    only, *others = readers
    if only is None or others or only.op not in ("add", "subtract"):
        return None
    return only if (only.shape, only.dtype) == (value.shape, value.dtype) else None
