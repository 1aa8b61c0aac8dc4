"""Finds the dot-product instruction, if there is one, that takes a problem's operands exactly."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.cpu.codegen.atoms import WordAtom
from gemmsmith.cpu.codegen.scaling import scales_accumulators
from gemmsmith.cpu.instructions import DotProduct
from gemmsmith.cpu.targets import Target
from gemmsmith.graph.dtypes import FLOAT32, INT32, DType
from gemmsmith.kernel.formats import FORMATS
from gemmsmith.kernel.problem import Problem, Term
from gemmsmith.kernel.views import View

_BYTES = (FORMATS["int8"], FORMATS["uint8"])


def word_atom(problem: Problem, target: Target, rows: int = 2) -> WordAtom | None:
    """The best that all terms can use, of those that take at most this many rows at once."""
    if not scales_accumulators(problem):
        return None
    first, *others = (list(_atoms(term, problem.dtype, target)) for term in problem.terms)
    shared = (atom for atom in first if all(atom in atoms for atoms in others))
    return next((atom for atom in shared if atom.rows <= rows), None)


def _atoms(term: Term, result: DType, target: Target) -> Iterator[WordAtom]:
    """Best first: in the target's order, but those that need no offset ahead of their equals."""
    lanes, (a, b, _) = target.vector_bytes // 4, term
    found = [
        atom
        for instruction in target.instructions
        if instruction.x.whole
        for atom in _on_integers(instruction, a, b, result, lanes)
    ]
    yield from sorted(found, key=lambda atom: (-atom.depth, atom.offset != 0))
    if result == FLOAT32 and a.format.fits_bfloat16 and b.format.fits_bfloat16:
        for dot in target.instructions:
            if not dot.x.whole:
                yield WordAtom(FLOAT32, lanes, dot.depth, dot, dot.x, dot.y, 0)


def _on_integers(
    dot: DotProduct, a: View, b: View, result: DType, lanes: int
) -> Iterator[WordAtom]:
    """A's zero points are taken off as it is packed. B's are taken off the accumulators."""
    a_values, b_values = a.format.whole, b.format.whole
    if a_values is None or b_values is None or b_values.stop - b_values.start > dot.span:
        return
    may_wrap = result.kind in "iu" and result.itemsize <= 4
    if max(a.format.bits, b.format.bits) > (16 if may_wrap else 8):
        return
    if a.zeros:
        a_values = range(1 - len(a_values), len(a_values))
    for for_a, for_b in dict.fromkeys([(dot.x, dot.y), (dot.y, dot.x)]):
        assert for_a.whole
        assert for_b.whole
        if not _holds(for_a.whole, a_values):
            continue
        if _holds(for_b.whole, b_values):
            yield WordAtom(INT32, lanes, dot.depth, dot, for_a, for_b, 0)
        elif b.format.bits <= for_b.bits == 8:
            own = _BYTES[b_values.start == 0]
            yield WordAtom(INT32, lanes, dot.depth, dot, for_a, own, for_b.whole[0] - b_values[0])


def _holds(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop
