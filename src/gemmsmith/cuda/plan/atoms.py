"""Finds the atom for a product: in a graph for the policy, and in a problem for the planner."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemmsmith.cuda.codegen.blackwell import atoms as blackwell
from gemmsmith.cuda.codegen.hopper import atoms as hopper
from gemmsmith.cuda.codegen.hopper.atoms import TF32, WORTH_SPLITTING, Atom, Operand
from gemmsmith.cuda.plan.gathers import picks_matrices
from gemmsmith.cuda.plan.images import can_unfold
from gemmsmith.cuda.plan.scales import levels_of
from gemmsmith.cuda.plan.tensor_maps import LONGEST_AXIS
from gemmsmith.cuda.targets import Target
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import VIEWS, Node, numbers_of
from gemmsmith.graph.rounding import is_rounded
from gemmsmith.kernel.formats import COMPLEX_PAIRS, FORMATS, format_of
from gemmsmith.kernel.problem import Term, slice_depth
from gemmsmith.kernel.views import View


class Match(NamedTuple):
    """If it `must_swap`, B is the operand to decode, so the kernel must compute B'A'."""

    atom: Atom
    must_swap: bool


def of_node(product: Node, target: Target) -> Match | None:
    left, right, *ends = product.args
    depth, how = left.shape[-1], product.detail
    sizes = depth, *product.shape, math.prod(product.shape[:-2])
    if not (target.architecture.has_tma_kernel and all(0 < size <= LONGEST_AXIS for size in sizes)):
        return None
    if how.is_distance or picks_matrices(product):
        return None
    a, b = _from_node(left, -1), _from_node(right, -2)
    found = a and b and _either_way(a, b, dtypes.carried(product.dtype), target)
    if not found or how.is_depthwise or (found.atom.a is TF32 and how.algorithm != "tf32"):
        return None  # TMA rounds to TF32 in its own way, which the lesser pieces would not match
    if found.atom.codes and "patches" in (left.op, right.op):
        return None
    if found.atom.b.bits == 4 and depth % 2:  # the last bytes' spare codes would meet
        return None
    if found.atom.splits:
        return (
            found
            if depth >= found.atom.depth and depth * product.shape[-1] >= WORTH_SPLITTING
            else None
        )
    if how.cut == "depth" and (found.atom.period or not found.atom.can_transpose):
        each = slice_depth(numbers_of(ends[0])) if ends[0].op == "constant" else 0
        return found if each and each % found.atom.depth == 0 else None
    return found


def of_term(term: Term, accumulator: dtypes.DType, target: Target) -> Match:
    """For a product that `of_node` has accepted."""
    found = _either_way(_from_view(term.a), _from_view(term.b.T), accumulator, target)
    assert found is not None
    return found


def _either_way(a: Operand, b: Operand, accumulator: dtypes.DType, target: Target) -> Match | None:
    atom_for = blackwell.atom_for if target.architecture.has_tcgen05 else hopper.atom_for
    if atom := atom_for(a, b, accumulator):
        return Match(atom, False)
    return (atom := atom_for(b, a, accumulator)) and Match(atom, True)


def _from_node(x: Node, k: int) -> Operand | None:
    """`k` is K's axis."""
    if x.op == "patches":
        return _from_node(x.args[0], k) if can_unfold(x) and x.args[0].op != "dequantize" else None
    if x.op != "dequantize":
        is_stored = is_rounded(_original(x)) or not dtypes.is_narrow(x.dtype)
        return Operand(format_of(x.dtype)) if is_stored else None
    x, overall = levels_of(x)
    (codes, *others), coding = x.args, x.detail
    format: Any = coding.format or format_of(codes.dtype)
    if format is COMPLEX_PAIRS:
        return Operand(format_of(x.dtype))
    if (format.bits == 4) != (coding.paired == k) or not (coding.format or _from_node(codes, k)):
        return None
    if not others:
        return Operand(format)
    block = coding.block[k] if any(part.shape[k] > 1 for part in others) else 0
    scales = coding.scale_format or format_of(others[0].dtype)
    return Operand(format, scales, block, len(others) > 1, overall is not None)


def _original(x: Node) -> Node:
    """Beneath its views and copies."""
    while x.op in VIEWS or (x.op == "cast" and x.args[0].dtype == x.dtype):
        x = x.args[0]
    return x


def _from_view(view: View) -> Operand:
    """Its columns are K."""
    if view.scales is None:
        return Operand(FORMATS["float32"] if view.format is COMPLEX_PAIRS else view.format)
    block = view.scales.block[1] if any(x.column_stride for x in view.parts[1:]) else 0
    return Operand(
        view.format, view.scales.format, block, bool(view.zeros), bool(view.scales.scales)
    )
