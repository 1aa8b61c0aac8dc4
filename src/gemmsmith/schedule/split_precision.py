"""Pass: computes a float32 product as a sum of narrower ones, where `algorithm=` asks for it.

Each operand is the sum of a few TF32 or bfloat16 pieces, from the most significant down.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from gemmsmith.graph import joins
from gemmsmith.graph.coding import Coding
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import VIEWS, Node, constant, node, rewritten
from gemmsmith.kernel.formats import SPLITS, Format, Split, format_of
from gemmsmith.schedule.fusion.policy import Splitter


def split_precision(
    roots: Sequence[Node], splitter: Callable[[Node], Splitter] = lambda _: "loads"
) -> list[Node]:
    def change(old: Node) -> Node:
        if old.op not in ("matmul", "conv") or old.detail.algorithm not in SPLITS:
            return old
        split = SPLITS[old.detail.algorithm]
        if len(split.pairs) == 1:  # it keeps its name, since a back end may round for itself
            a, b = (_pieces(x, split)[0] for x in old.args[:2])
            return _times(old, a, b, old.detail.algorithm)
        return _FORMS[splitter(old)](old, split)

    return rewritten(roots, change)


def _as_terms(product: Node, split: Split) -> Node:
    a, b = (_pieces(x, split) for x in product.args[:2])
    terms = [_times(product, a[i], b[j]) for i, j in split.pairs if i < len(a) and j < len(b)]
    leading, total = terms[-1], reduce(partial(apply, np.add), terms)
    # The lesser pieces of an infinity are zeros or NaN, so only the leading product counts there.
    return where(apply(np.isfinite, leading), total, leading) if terms[1:] else leading


def _as_it_is(product: Node, split: Split) -> Node:
    a, b = (_read_as(split, x) for x in product.args[:2])
    return _times(product, a, b)


def _along_k(product: Node, split: Split) -> Node:
    """One product of stored TF32 pieces. Again only the leading ones have infinities."""

    def joined(side: int) -> Node:
        whole = convert(product.args[side], FLOAT32)
        pieces = [node("decode", [whole], whole.shape, FLOAT32, x) for x in split.pieces]
        finite = [where(apply(np.isfinite, whole), x, constant(0, FLOAT32)) for x in pieces]
        parts = [*(finite[pair[side]] for pair in split.pairs[:-1]), pieces[0]]
        return _read_as(split.pieces[0], joins.concatenate(parts, -1 - side))

    return _times(product, joined(0), joined(1), "tf32")


_FORMS = {"loads": _as_terms, "main loop": _as_it_is, "copies": _along_k}


def _times(product: Node, a: Node, b: Node, algorithm: str | None = None) -> Node:
    how = product.detail._replace(algorithm=algorithm)
    return node(product.op, [a, b, *product.args[2:]], product.shape, FLOAT32, how)


def _pieces(x: Node, split: Split) -> list[Node]:
    is_one = x.op in ("input", *VIEWS) and format_of(x.dtype).fits_bfloat16
    return [x] if is_one else [_read_as(piece, x) for piece in split.pieces]


def _read_as(format: Format, x: Node) -> Node:
    return node("dequantize", [convert(x, FLOAT32)], x.shape, FLOAT32, Coding(format))
