"""What a call of one of NumPy's ufuncs adds to a graph."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, elementwise, products
from gemmsmith.graph.elementwise import Term
from gemmsmith.graph.errors import case_refusal, refusal
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.graph.operations import ALIASES, UFUNCS


def node_for(term: Term) -> Node:
    return term if isinstance(term, Node) else constant(term, np.result_type(term.__class__))


def name_of(ufunc: Any) -> str:
    name = ufunc.__name__
    for module, prefix in (("numpy", "np"), ("scipy.special", "scipy.special")):
        if getattr(sys.modules.get(module), name, None) is ufunc:
            return f"{prefix}.{name}"
    return f"the ufunc {name}"


def call(ufunc: Any, terms: list[Term], dtype: Any = None, **others: Any) -> Node:
    for option in others:
        way_out = "Use np.where." if option == "where" else "Leave it out; `.astype` converts."
        raise case_refusal("a ufunc", f"with `{option}=`", way_out)
    return _call(ufunc, terms) if dtype is None else _call_for(dtype, ufunc, terms)


def _call(ufunc: Any, terms: list[Term]) -> Node:
    if ufunc is np.matmul:
        return products.matmul(node_for(terms[0]), node_for(terms[1]))
    if not (operation := UFUNCS.get(ufunc) or ALIASES.get(ufunc.__name__)):
        raise refusal(name_of(ufunc))
    if operation.ufunc:
        return elementwise.apply(operation.ufunc, *terms)
    return elementwise.activation(operation, node_for(terms[0]), *terms[1:])


def _call_for(dtype: Any, ufunc: Any, terms: list[Term]) -> Node:
    """What a ufunc's `dtype=` does: it picks the loop whose result has that dtype."""
    wanted = dtypes.supported(dtype, "`dtype=`")
    kinds = [term.dtype if isinstance(term, Node) else type(term) for term in terms]
    *inputs, _ = ufunc.resolve_dtypes((*kinds, None), signature=(*[None] * len(terms), wanted))
    converted = [
        elementwise.astype(term, kind) if isinstance(term, Node) else term
        for term, kind in zip(terms, inputs, strict=True)
    ]
    return elementwise.convert(_call(ufunc, converted), wanted)
