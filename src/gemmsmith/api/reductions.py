"""The reductions that NumPy lacks. On plain arrays each runs as a kernel of its own."""

from __future__ import annotations

from typing import Any

from gemmsmith.api.activations import as_argument
from gemmsmith.api.fused import named
from gemmsmith.graph import reductions
from gemmsmith.graph.traced import Traced, as_node
from gemmsmith.operands import dynamo


@dynamo.operation
def logsumexp(x: Any, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, without overflow."""
    return _logsumexp(as_argument(x), axis, keepdims)


@dynamo.operation
def topk(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Any, Any]:
    """The `k` largest or smallest values along an axis, and their indices.

    The best comes first, and ties go to the lowest index. NaN counts as largest, as in `np.sort`.
    """
    values, indices = _topk(as_argument(x), k, axis, largest)
    return values, indices


_logsumexp = named("logsumexp", lambda x, *args: Traced(reductions.logsumexp(as_node(x), *args)))
_topk = named(
    "topk", lambda x, *args: [Traced(part) for part in reductions.topk(as_node(x), *args)]
)
