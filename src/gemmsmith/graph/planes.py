"""Rewrites complex arithmetic as real arithmetic on two planes, which is all that kernels know.

A complex product becomes four real products that share a kernel, or three, or with a real
operand two. A conjugate's sign moves past them into the epilogue, so it costs no copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph import dtypes, views
from gemmsmith.graph.elementwise import apply, combine, convert
from gemmsmith.graph.nodes import VIEWS, Node, constant, in_order, node, value_of, with_args
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.graph.traced import Traced

_ON_BOTH_PLANES = ("repeat", "reduce", "scan", "assemble", "where", "indexed", "scattered")


class Planes(NamedTuple):
    real: Node
    imag: Node


def split(roots: Iterable[Node], inputs: Mapping[Node, Planes]) -> list[Node | Planes]:
    """Each root with no complex node left beneath it. `inputs` has the complex inputs' planes."""
    done: dict[Node, Node | Planes] = dict(inputs)
    for old in in_order(roots, stop=inputs.__contains__):
        if old not in done:
            done[old] = _rewrite(old, [done[arg] for arg in old.args])
    return [done[root] for root in roots]


def _rewrite(old: Node, args: list[Node | Planes]) -> Node | Planes:
    if old.op == "tied" or (old.op == "detach" and old.dtype.kind == "c"):  # only for gradients
        return args[0]
    real_args = [arg for arg in args if isinstance(arg, Node)]
    if len(real_args) == len(args) and old.dtype.kind != "c":
        return with_args(old, real_args)
    part = dtypes.real_part(old.dtype)
    if old.op == "constant":
        return Planes(constant(value_of(old).real, part), constant(value_of(old).imag, part))
    if old.op == "complex":
        return Planes(*real_args)
    if old.op in ("matmul", "conv"):
        return _product(old, args[0], args[1], real_args[-1:] if old.detail.cut else [])
    if old.op in ("cast", "round"):
        return _cast(old, args[0])
    if old.op in (*VIEWS, *_ON_BOTH_PLANES):
        planes = ([arg if isinstance(arg, Node) else arg[i] for arg in args] for i in (0, 1))
        return Planes(*(_linear(old, plane) for plane in planes))
    if old.op in ("real", "imag"):
        return args[0][old.op == "imag"]  # type: ignore[index]
    formula = OPERATIONS[old.op].on_complex
    assert formula is not None
    result = formula(*(Traced(plane) for arg in args if isinstance(arg, Planes) for plane in arg))
    return result.node if isinstance(result, Traced) else Planes(result[0].node, result[1].node)


def _linear(old: Node, args: list[Node]) -> Node:
    """A negation is kept outermost, where a product can see it."""
    part = dtypes.real_part(old.dtype)
    is_negated = False
    while old.op in VIEWS and args[0].op == "negative":
        args, is_negated = list(args[0].args), not is_negated
    plane = node(old.op, args, old.shape, part, old.detail)
    return apply(np.negative, plane) if is_negated else plane


def _cast(old: Node, x: Node | Planes) -> Node | Planes:
    part = dtypes.real_part(old.dtype)
    if isinstance(x, Node):
        return Planes(convert(x, part), views.broadcast_to(constant(0, part), x.shape))
    if old.dtype.kind == "c":
        return Planes(convert(x.real, part), convert(x.imag, part))
    if old.dtype == dtypes.BOOL:
        return apply(np.logical_or, *x)
    return combine(old.op, [x.real], old.dtype)


def _product(old: Node, a: Node | Planes, b: Node | Planes, ends: list[Node]) -> Planes:
    part, is_3m = dtypes.real_part(old.dtype), old.detail.algorithm == "3m"
    how = old.detail._replace(algorithm=None) if is_3m else old.detail

    def times(x: Node, y: Node) -> Any:
        (x, x_negated), (y, y_negated) = _bare(x), _bare(y)
        product = Traced(node(old.op, [x, y, *ends], old.shape, part, how))
        return -product if x_negated != y_negated else product

    if isinstance(a, Node) and isinstance(b, Node):
        return Planes(times(a, b).node, views.broadcast_to(constant(0, part), old.shape))
    if isinstance(a, Node):
        return Planes(*(times(a, plane).node for plane in b))  # type: ignore[union-attr]
    if isinstance(b, Node):
        return Planes(*(times(plane, b).node for plane in a))
    reals, imaginaries = times(a.real, b.real), times(a.imag, b.imag)
    if is_3m:
        sums = (apply(np.add, convert(x.real, part), convert(x.imag, part)) for x in (a, b))
        mixed = times(*sums) - reals - imaginaries
    else:
        mixed = times(a.real, b.imag) + times(a.imag, b.real)
    return Planes((reals - imaginaries).node, mixed.node)


def _bare(x: Node) -> tuple[Node, bool]:
    """An operand without the widening that a product does anyway, and whether it was negated.

    An integer keeps its negation, which may wrap around.
    """
    is_negated = False
    while x.op in ("negative", "cast") and dtypes.is_float(x.args[0].dtype):
        is_wider = dtypes.is_float(x.dtype) and x.dtype.itemsize > x.args[0].dtype.itemsize
        if x.op == "cast" and not is_wider:
            break
        x, is_negated = x.args[0], is_negated != (x.op == "negative")
    return x, is_negated
