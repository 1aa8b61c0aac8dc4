"""Takes over a linear layer whose logits only `cross_entropy` reads, so that they are never stored.

The gradients are computed along with the loss, while each chunk of logits is at hand. The backward
pass only scales them.
"""

from __future__ import annotations

import json
import operator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from gemmsmith.graph import views
from gemmsmith.graph.gradients import pulled_back
from gemmsmith.graph.nodes import Node, constant, substituted
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.compiler.declarations import declared
from gemmsmith.interop.torch.compiler.examples import are_equal, example_of, is_plain, size_of
from gemmsmith.interop.torch.compiler.writes import are_unwritten
from gemmsmith.interop.torch.functions import FUNCTIONS
from gemmsmith.interop.torch.functions.losses import cross_entropy
from gemmsmith.interop.torch.functions.products import linear
from gemmsmith.interop.torch.promotion import cast

_PARAMETERS = (
    *("input", "target", "weight", "size_average", "ignore_index", "reduce"),
    *("reduction", "label_smoothing"),
)
_RESHAPES = ("view", "reshape", "flatten", "contiguous")
_CASTS = ("float", "double", "to", "type", "type_as")
_SCALINGS = {"mul": "mul", "div": "div", "truediv": "div"}
_NAMES = {
    getattr(home, name): name
    for home in (operator, torch, F)
    for name in (*_RESHAPES, *_SCALINGS, "tanh", "getitem", "linear", "matmul", "mm")
    if callable(getattr(home, name, None))
}


class _Logits(NamedTuple):
    """Some `rows` of a product, after element-wise `steps`: each is a name and its argument."""

    product: fx.Node
    rows: list[Any]  # what it is indexed with, in turn
    steps: list[tuple[str, Any]]


def take_over(graph: fx.Graph) -> None:
    """In Dynamo's graph. The operator stands where the loss did, and reads the layer's operands."""
    for node in graph.find_nodes(op="call_function", target=F.cross_entropy):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        tensors = [given.pop(name, None) for name in _PARAMETERS[:3]]
        settings = {name: value for name, value in given.items() if value is not None}
        if any(isinstance(x, fx.Node) for x in settings.values()):
            continue
        if not ((logits := _logits(tensors[0])) and _suits(node, logits.product, *tensors)):
            continue
        x, w, bias = (*logits.product.args, None)[:3]
        steps = [*logits.steps, ("to", _dtype_of(node))]
        program = json.dumps([steps, settings])
        form = _name(logits.product) == "linear", example_of(logits.product).dtype, logits.rows
        args = x, w, bias, *tensors[1:], program, *form, example_of(node).requires_grad
        node.target, node.args, node.kwargs = _loss, args, {}


def _name(node: Any) -> str | None:
    if not isinstance(node, fx.Node) or not node.op.startswith("call"):
        return None
    return node.target if node.op == "call_method" else _NAMES.get(node.target)  # type: ignore[return-value]


def _dtype_of(node: fx.Node) -> str:
    return str(example_of(node).dtype).removeprefix("torch.")


def _logits(node: Any) -> _Logits | None:
    """Walks back to the product. Each step must keep the classes whole, along the last axis."""
    rows: list[Any] = []
    steps: list[tuple[str, Any]] = []
    while (name := _name(node)) and is_plain(y := example_of(node)) and _has_one_reader(node):
        if name in ("linear", "matmul", "mm"):
            return None if node.kwargs else _Logits(node, rows[::-1], steps[::-1])
        source, *others = node.args or [None]
        if name == "mul" and others and not isinstance(source, fx.Node):
            source, others = others[0], [source]
        if not is_plain(x := example_of(source), y) or not y.is_floating_point():
            break
        is_by_number = len(others) == 1 and type(others[0]) in (int, float) and not node.kwargs
        is_reshape = name in _RESHAPES and x.dtype == y.dtype  # `view` also takes a dtype
        if name in _CASTS:
            steps.append(("to", _dtype_of(node)))
        elif name == "tanh" or (name in _SCALINGS and is_by_number):
            steps.append((_SCALINGS.get(name, name), others[0] if others else None))
        elif name == "getitem" and _picks_rows(others[0], x.ndim):
            rows.append(others[0])
        elif not is_reshape or (rows and not are_equal(x.shape, y.shape)):
            break
        if not (x.is_floating_point() and x.ndim and are_equal(x.shape[-1:], y.shape[-1:])):
            break
        node = source
    return None


def _has_one_reader(node: fx.Node) -> bool:
    """Dynamo leaves behind the calls of `size` that it has answered itself."""
    return sum(bool(x.users or x.target != "size") for x in node.users) == 1


def _picks_rows(index: Any, ndim: int) -> bool:
    parts, whole = index if isinstance(index, tuple) else (index,), slice(None)
    spares_last = parts[-1] == whole or (len(parts) < ndim and ... not in parts)
    return spares_last and all(x is ... or type(x) in (int, slice) for x in parts)


def _suits(loss: fx.Node, product: Any, *tensors: Any) -> bool:
    z, target, weight, y = *map(example_of, tensors), example_of(loss)
    x, w, *biases = (example_of(each) for each in product.args if each is not None)
    if not is_plain(y, target, x, w, *biases, *[weight] * (weight is not None)):
        return False
    if (z.ndim, w.ndim, target.dtype) != (2, 2, torch.int64) or not size_of(product):
        return False
    # In float16, gradients could underflow before they are scaled.
    if y.requires_grad and (y.ndim or example_of(product).dtype == torch.float16):
        return False
    return all(each.ndim == 1 for each in biases) and are_unwritten(loss.graph, [x, w, *biases])


def _loss(x: Tensor, w: Tensor, bias: Any, target: Tensor, weight: Any, *settings: Any) -> Any:
    program, is_transposed, dtype, rows, is_trained = settings
    for index in rows:
        x = x[index]
    layer = x.reshape(-1, x.shape[-1]), w if is_transposed else w.T, bias
    with torch.set_grad_enabled(is_trained):
        narrow = [each if each is None else each.to(dtype) for each in layer]
        wanted = [is_trained and each is not None and each.requires_grad for each in narrow]
        return _Loss.apply(*narrow, target, weight, program, wanted)  # type: ignore[no-untyped-call]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        (loss, *gradients), context.wanted = LOSS(*args), args[-1]
        context.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(context: Any, seed: Tensor) -> tuple[Any, ...]:
        scaled = (x * seed for x in context.saved_tensors)
        return *(next(scaled) if is_wanted else None for is_wanted in context.wanted), *[None] * 4


def _trace(x: Any, w: Any, bias: Any, target: Any, weight: Any, program: str, wanted: Any) -> Any:
    """It is traced on inputs of its own, since the layer's operands may be one array."""
    layer, (steps, settings) = (
        [each for each in (x, w, bias) if each is not None],
        json.loads(program),
    )
    own = [Node("input", (), each.shape, each.dtype) for each in layer]
    z = linear(*map(Traced, own))
    for name, argument in steps:
        if name == "to":
            z = cast(z, getattr(torch, argument))
        else:
            z = np.tanh(z) if name == "tanh" else FUNCTIONS[getattr(torch, name)](z, argument)
    loss = cross_entropy(z, target, weight, **settings).node
    seed = views.broadcast_to(constant(1, loss.dtype), loss.shape)
    found = [loss, *pulled_back([loss], [seed], list(compress(own, wanted)))]
    known = {each: given.node for each, given in zip(own, layer, strict=True)}
    return list(map(Traced, substituted(found, known, lambda _: False)))


def _blanks(x: Tensor, w: Tensor, bias: Any, target: Tensor, *others: Any) -> list[Tensor]:
    (steps, settings), wanted = json.loads(others[-2]), others[-1]
    is_reduced = settings.get("reduce", settings.get("reduction") != "none")
    loss = x.new_empty(() if is_reduced else target.shape, dtype=getattr(torch, steps[-1][1]))
    return [loss, *(each.new_empty(each.shape) for each in compress((x, w, bias), wanted))]


LOSS = declared(
    "linear_loss(Tensor x, Tensor w, Tensor? bias, Tensor target, Tensor? weight, str program, "
    "bool[] wanted) -> Tensor[]",
    _trace,
    _blanks,
)
STAND_INS = {LOSS: _trace}
