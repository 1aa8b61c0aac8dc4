"""Our calls in a program that Dynamo traces. It follows the functions here, but not into a call.

A call becomes one node of Dynamo's graph, and then the operator when AOTAutograd runs that node.
A node takes only tensors and constants, so each other object goes by a token, and is guarded.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import is_dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.variables import ConstantVariable

from gemmsmith.api.fused import Fused
from gemmsmith.graph.holders import blank
from gemmsmith.graph.purity import is_constant, proved
from gemmsmith.interop.torch.recording import capture, guards
from gemmsmith.interop.torch.stand_ins import fixed
from gemmsmith.interop.torch.watchers import Unrecordable, is_recorded
from gemmsmith.operands import arguments, dynamo
from gemmsmith.operands.objects import Objects, is_object

_CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
_OBJECT, _PARAMETER = "gemmsmith object", "gemmsmith parameter"

_objects: dict[str, Callable[[], Any]] = {}
_tensors = SimpleNamespace()
"""By token, those that share an object's arrays. Dynamo finds them here, as inputs of its graph."""

_unproved = threading.local()
"""It has Dynamo's `effects` if the next call needs a rehearsal, which Dynamo's own run of it is."""


def in_graph(function: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # the graph broke here
        return function(*args, **kwargs)
    comptime(_forget_effects)
    results = _call(_marked(function), _marked(args), _marked(kwargs))
    return results if kwargs.get("out") is None else kwargs["out"]


def _forget_effects(context: Any) -> None:
    vars(_unproved).clear()


def outside_graph(function: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(f"gemmsmith's {function.__qualname__} cannot be part of a graph")
    return function(*args, **kwargs)


def _marked(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {_PARAMETER: value} if isinstance(value, torch.nn.Parameter) else value
    if isinstance(value, np.ndarray):
        torch._dynamo.graph_break("in a graph, gemmsmith takes tensors, but not NumPy's values")
    if type(value) in _CONSTANTS:
        return value
    if type(value) in (tuple, list, torch.Size):
        items = [_marked(item) for item in value]
        return items if type(value) is list else tuple(items)
    if type(value) is dict:
        return {key: _marked(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return {_OBJECT: _token(type(value))[0], "fields": [_marked(item) for item in value]}
    if is_dataclass(type(value)) and not isinstance(value, dict) and hasattr(value, "__dict__"):
        attributes = {name: _marked(item) for name, item in value.__dict__.items()}
        return {_OBJECT: _token(type(value))[0], "attributes": attributes}
    token, *paths = _token(value)
    held = [_at(value, path) for path in paths]
    return {_OBJECT: token, "tensors": list(getattr(_tensors, token)), "held": held}


def _token(value: Any) -> Any:
    """Its token, and then the paths to the tensors that it holds."""
    found = ()
    comptime(_enrol)
    return found


def _at(value: Any, path: guards.Path) -> Any:
    for is_attribute, name in path:
        value = getattr(value, name) if is_attribute else value[name]
    return value


def _enrol(context: Any) -> None:
    """Runs inside Dynamo, for `_token`. It guards the `value`, and sets what is `found`."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variable = tracer.symbolic_locals["value"].realize()
    if variable.source is not None:
        frame = {"G": tracer.output.global_scope, "L": tracer.output.local_scope}
        scope = {**_get_closure_vars(), **frame}
        value = variable.source.get_value(scope, {}, weakref.WeakKeyDictionary())
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    elif not (
        variable.is_python_constant() and is_constant(value := variable.as_python_constant())
    ):
        context.graph_break("gemmsmith is given a function or an object that is made in the graph")
    arrays: list[Any] = []
    paths: list[guards.Path] = []
    effects = tracer.output.side_effects
    if type(value) in arguments.OPERANDS:
        arguments.describe(value, arrays)
    elif (proof := proved([value])) is None:
        _unproved.effects = effects
        if is_object(value) and not _is_function(value):
            arrays, paths = _enrol_object(value, context, effects)
    elif guards.is_changed(proof, effects):
        context.graph_break(f"{value!r:.80} reads a variable that this graph has assigned to")
    elif proof.entries or proof.attributes:
        guards.guard(proof.hold, f"what {value!r:.80} reads is unchanged")
    if any(min(getattr(array, "strides", ()), default=0) < 0 for array in arrays):
        context.graph_break(f"{value!r:.80} has an array with negative strides")
    tracer.symbolic_locals["found"] = ConstantVariable.create((_remember(value, arrays), *paths))


def _is_function(value: Any) -> bool:
    return isinstance(value, FunctionType) or (isinstance(value, Fused) and not value._is_object)


def _enrol_object(value: Any, context: Any, effects: Any) -> tuple[list[Any], list[guards.Path]]:
    """Its arrays that are not tensors, and the paths to those that are."""
    objects = Objects([value])
    paths, arrays = guards.paths_in(objects), list[Any]()
    tensors = [x for x in objects.operands if type(x) not in arguments.OPERANDS]
    if not objects.is_known or not hasattr(value, "__weakref__"):
        context.graph_break(f"{value!r:.80} may read state that can change, which has no guard")
    if not all(isinstance(x, Tensor) and id(x) in paths for x in tensors):
        context.graph_break("in a graph, gemmsmith takes tensors, but not NumPy's values")
    if guards.any_modified([*(x for x, _ in objects.holders), *objects.tables()], effects):
        context.graph_break(f"{value!r:.80} reads a variable that this graph has assigned to")
    guards.guard_state(objects)
    arguments.describe([x for x in objects.operands if type(x) in arguments.OPERANDS], arrays)
    return arrays, [paths[id(x)] for x in tensors]


def _remember(value: Any, arrays: list[Any]) -> str:
    token = f"object_{id(value)}"
    setattr(_tensors, token, tuple(map(capture.constant_tensor, arrays)))
    if token not in _objects:
        try:
            _objects[token] = weakref.ref(value)
            weakref.finalize(value, _forget, token).atexit = False
        except TypeError:  # a dtype or a slice
            _objects[token] = lambda: value
    return token


def _forget(token: str) -> None:
    del _objects[token]
    delattr(_tensors, token)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(function: Any, args: Any, kwargs: Any) -> Any:
    known, effects = capture.Known({}, set(), {}, []), vars(_unproved).pop("effects", None)
    function, args, kwargs = _unmarked((function, args, kwargs), known)
    is_first = effects is not None and is_recorded()
    first = guards.rehearsing(function, args, kwargs, known.graphs, effects) if is_first else None
    try:
        with first or nullcontext(), capture.knowing(known):
            results = function(*args, **kwargs)
    except (TypeError, ValueError, IndexError) as error:
        if not is_recorded():
            raise
        raise Unrecordable(str(error)) from error  # the eager call then raises it as it is
    return results if kwargs.get("out") is None else ()


def _unmarked(value: Any, known: capture.Known) -> Any:
    if isinstance(value, tuple | list):
        items = [_unmarked(item, known) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, dict):
        return fixed(value)
    if _PARAMETER in value:
        known.parameters.add(id(value[_PARAMETER]))
        return value[_PARAMETER]
    if _OBJECT not in value:
        return {key: _unmarked(item, known) for key, item in value.items()}
    found = _objects[value[_OBJECT]]()
    if "fields" in value:
        return found._make(_unmarked(value["fields"], known))
    if "attributes" in value:
        made = blank(found)
        vars(made).update(_unmarked(value["attributes"], known))
        return made
    operands = Objects([found]).operands if value["held"] or value["tensors"] else []
    tensors = (x for x in operands if type(x) not in arguments.OPERANDS)
    known.replaced.update(zip(map(id, tensors), value["held"], strict=True))
    if value["tensors"]:
        arrays: list[Any] = []
        arguments.describe([x for x in operands if type(x) in arguments.OPERANDS], arrays)
        known.tensors.update(zip(map(id, arrays), value["tensors"], strict=True))
    return found


_SKIP = eval_frame._FrameAction.SKIP
for _function in (Fused.__call__, dynamo.in_graph, in_graph, outside_graph):
    # Where the graph breaks, these run as plain Python, and so does all that they call.
    eval_frame.set_code_exec_strategy(
        _function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )
