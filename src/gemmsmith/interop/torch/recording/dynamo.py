"""Our calls in a program that Dynamo traces. It follows the functions here, but not into a call.

A call becomes one node of Dynamo's graph, and then the operator when AOTAutograd runs that node.
A node takes only tensors and constants, so each other object goes by a token, and is guarded.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.base import AttributeMutationNew

from gemmsmith.api.fused import Fused
from gemmsmith.graph.purity import Proof, is_constant, proved
from gemmsmith.interop.torch.recording import capture
from gemmsmith.interop.torch.symbols import fixed
from gemmsmith.interop.torch.watchers import Unrecordable, is_recorded
from gemmsmith.operands import arguments, dynamo

_CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
_OBJECT, _PARAMETER = "gemmsmith object", "gemmsmith parameter"

_objects: dict[str, Callable[[], Any]] = {}
_tensors = SimpleNamespace()
"""By token, those that share an object's arrays. Dynamo finds them here, as inputs of its graph."""


def in_graph(function: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # the graph broke here
        return function(*args, **kwargs)
    results = _call(_marked(function), _marked(args), _marked(kwargs))
    return results if kwargs.get("out") is None else kwargs["out"]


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
        return {_OBJECT: _token(type(value)), "fields": [_marked(item) for item in value]}
    token = _token(value)
    return {_OBJECT: token, "tensors": list(getattr(_tensors, token))}


def _token(value: Any) -> str:
    token = ""
    comptime(_enrol)
    return token


def _enrol(context: Any) -> None:
    """Runs inside Dynamo, for `_token`. It guards the `value`, and sets the `token`."""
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
    if type(value) in arguments.OPERANDS:
        arguments.describe(value, arrays)
    elif (proof := proved([value])) is None:
        context.graph_break(f"{value!r:.80} may read state that can change, which has no guard")
    elif _is_changed(proof, tracer.output.side_effects):
        context.graph_break(f"{value!r:.80} reads a variable that this graph has assigned to")
    elif proof.entries or proof.attributes:
        _guard(proof, f"what {value!r:.80} reads is unchanged")
    if any(min(getattr(array, "strides", ()), default=0) < 0 for array in arrays):
        context.graph_break(f"{value!r:.80} has an array with negative strides")
    tracer.symbolic_locals["token"] = ConstantVariable.create(_remember(value, arrays))


def _is_changed(proof: Proof, effects: Any) -> bool:
    """Dynamo puts off assignments until its graph has run, so our trace would not see them."""
    names = {name for _, name, _ in (*proof.entries, *proof.attributes)}
    for variable, stores in effects.store_attr_mutations.items():
        is_new = isinstance(variable.mutation_type, AttributeMutationNew)
        if not is_new and not names.isdisjoint(stores):
            return True
    mappings = [mapping for mapping, *_ in proof.entries]
    mappings += [vars(owner) for owner, *_ in proof.attributes if hasattr(owner, "__dict__")]
    variables = (effects.id_to_variable.get(id(mapping)) for mapping in mappings)
    return any(x is not None and effects.is_modified(x) for x in variables)


def _guard(proof: Proof, meaning: str) -> None:
    def fused_function(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["hold()"], [meaning], {"hold": proof.hold})

    install_guard(GlobalStateSource().make_guard(fused_function))


def _remember(value: Any, arrays: list[Any]) -> str:
    if (token := f"object_{id(value)}") not in _objects:
        setattr(_tensors, token, tuple(map(capture.constant_tensor, arrays)))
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
    known = capture.Known({}, set())
    function, args, kwargs = _unmarked((function, args, kwargs), known)
    try:
        with capture.knowing(known):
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
    if value["tensors"]:
        arrays: list[Any] = []
        arguments.describe(found, arrays)
        known.tensors.update(zip(map(id, arrays), value["tensors"], strict=True))
    return found


_SKIP = eval_frame._FrameAction.SKIP
for _function in (Fused.__call__, dynamo.in_graph, in_graph, outside_graph):
    # Where the graph breaks, these run as plain Python, and so does all that they call.
    eval_frame.set_code_exec_strategy(
        _function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )
