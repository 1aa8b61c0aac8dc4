"""A program for a whole batch, as `vmap` wants, made from that for one of its entries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.graph import coding, views
from gemmsmith.graph.nodes import Node, in_order, node
from gemmsmith.interop.torch.recording.programs import Program


class _OneByOne(Exception):
    """No kernel has room for another axis here."""


def batched(program: Program, is_batched: Sequence[bool], size: int) -> Program | None:
    """The program with a new first axis on the batched inputs and all results, if possible."""
    made = {
        x: replace(x, shape=(size, *x.shape))
        for x, has_axis in zip(program.inputs, is_batched, strict=True)
        if has_axis
    }
    try:
        for x in in_order(program.results):
            if not made.keys().isdisjoint(x.args):
                made[x] = _batched(x, made, size)
    except _OneByOne:
        return None
    return replace(
        program,
        inputs=tuple(made.get(x, x) for x in program.inputs),
        results=tuple(_whole(x, made, size) for x in program.results),
        orders=tuple((0, *(axis + 1 for axis in order)) for order in program.orders),
    )


def _whole(x: Node, made: dict[Node, Node], size: int) -> Node:
    return made.get(x) or views.broadcast_to(x, (size, *x.shape))


def _broadcasts(y: Node, made: dict[Node, Node]) -> bool:
    if y.op == "matmul":
        return not y.detail.cut
    if y.detail is coding.GLOBAL:  # it must stay one number, and an operand must stay as it is
        return not coding.unscaled(y)[1] and not any(x in made for x in y.args if not x.shape)
    return y.op == "distance" or y.is_elementwise


def _batched(y: Node, made: dict[Node, Node], size: int) -> Node:
    shape, detail = (size, *y.shape), y.detail
    args = [_whole(x, made, size) for x in y.args]
    match y.op:
        case "axes":
            detail = (0, *(None if axis is None else axis + 1 for axis in detail))
        case "slice":
            detail = ((0, 1), *detail)
        case "assemble":
            detail = tuple(((0, 1), *steps) for steps in detail)
        case "reshape" | "tied" | "checked":
            pass
        case "reduce" | "spread":
            detail = detail._replace(axis=detail.axis + 1)
        case "scan" if made.keys().isdisjoint(y.args[detail.operands :]):
            args[detail.operands :] = y.args[detail.operands :]
            detail = detail._replace(axis=detail.axis + 1)
        case "repeat" if made.keys().isdisjoint(y.args[1:]):
            args[1:], detail = y.args[1:], detail + 1
        case "indexed" if y.args[1] not in made:
            args[1], detail = y.args[1], detail + 1
        case "indexed" if y.args[0] not in made and not detail:
            args[0] = y.args[0]
        case "scattered" if y.args[1] not in made:
            args[1], detail = y.args[1], detail + 1
        case "conv" if detail.kind != "weight" and made.keys().isdisjoint(y.args[1:]):
            images = views.reshape(args[0], (size * y.shape[0], *args[0].shape[2:]))
            folded = (images.shape[0], *y.shape[1:])
            return views.reshape(node(y.op, [images, *y.args[1:]], folded, y.dtype, detail), shape)
        case _ if _broadcasts(y, made):
            args = [
                views.expand_dims(made[x], range(1, 1 + y.ndim - x.ndim)) if x in made else x
                for x in y.args
            ]
        case _:
            raise _OneByOne
    return node(y.op, args, shape, y.dtype, detail)
