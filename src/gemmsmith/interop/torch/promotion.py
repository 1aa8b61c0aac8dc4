"""Element-wise operations on traced arrays, with PyTorch's rules for their dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.traced import Traced, as_term
from gemmsmith.interop.torch.tensors import numpy_dtype, torch_dtype


def promoted(*operands: Any, to_float: bool = False) -> list[Any]:
    """The operands in their common dtype. FP8, which PyTorch cannot promote, counts as float32."""
    terms = [as_term(x) for x in operands]

    def example(term: Any) -> Any:
        if not isinstance(term, Node):
            return term
        dtype = dtypes.FLOAT32 if dtypes.is_float8(term.dtype) else term.dtype
        return torch.empty((0,)[: term.ndim], dtype=torch_dtype(dtype), device="meta")

    dtype = numpy_dtype(torch.result_type(example(terms[0]), example(terms[-1])))
    if to_float and not dtypes.rank(dtype):
        dtype = numpy_dtype(torch.get_default_dtype())
    return [Traced(elementwise.convert(term, dtype)) for term in terms]


def applied(ufunc: np.ufunc, *operands: Any, out: None = None) -> Any:
    gives_floats = ufunc in (np.divide, np.reciprocal) or ufunc.types[0][0] == "e"
    if ufunc.__name__ in elementwise.COMPARISONS and any(type(x) in (int, float) for x in operands):
        return ufunc(*operands)  # which rounds the number as PyTorch does
    return ufunc(*promoted(*operands, to_float=gives_floats and ufunc is not np.rint))


def activated(name: str, x: Any, *parameters: Any) -> Any:
    return Traced(
        elementwise.activation(name, promoted(x, to_float=name != "relu")[0].node, *parameters)
    )
