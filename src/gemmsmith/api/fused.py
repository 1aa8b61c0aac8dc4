"""`fuse`: a function that is traced, compiled and remembered."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from gemmsmith.backend.plans import Plan
from gemmsmith.dispatch.functions import Function
from gemmsmith.dispatch.groups import Group, run_together
from gemmsmith.dispatch.handle import Handle, active, current
from gemmsmith.dispatch.objects import ObjectCall, on_arrays, share_objects
from gemmsmith.dispatch.outputs import Outputs
from gemmsmith.dispatch.tuner import tune
from gemmsmith.graph.errors import FusionError
from gemmsmith.graph.purity import proved
from gemmsmith.operands import dynamo
from gemmsmith.operands.arguments import HasObjects, InsideTrace
from gemmsmith.operands.arrays import inner_out_refusal
from gemmsmith.operands.foreign import (
    Adapter,
    Foreign,
    adapter_among,
    adapter_for,
    adapter_of,
    map_tree,
)
from gemmsmith.operands.objects import is_object


class Fused(Function):
    """A function compiled by `fuse`. Call it as the original, with `out=` if you wish."""

    __module__ = "gemmsmith"

    @dynamo.eager
    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"fuse takes a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        super().__init__(fn)
        self._is_object = type(fn) is not FunctionType and not _is_proved(fn)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if dynamo.is_tracing():
            return dynamo.in_graph(self, args, kwargs if out is None else {**kwargs, "out": out})
        if not self._is_object:
            try:
                if adapter := args and adapter_of(args[0]):  # sooner than `describe` would say so
                    return adapter.call(self, args, kwargs, out)
                return self._call(args, kwargs, out)
            except HasObjects:
                pass
        objects = self._objects(args, kwargs)
        if objects.is_inside_trace:
            _refuse_inner_out(out)
            return self._function(*args, **kwargs)
        objects.has_out = out is not None
        try:
            return objects.finish(self._on_arrays(*objects.arguments, out=out), _copy)
        except BaseException:
            objects.abandon()
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        handle = active.handle or current()
        adapter: Adapter | None
        try:
            outs = None if out is None else Outputs.of(out)
            call, arrays = self._prepare(args, kwargs, outs, handle._settings)
        except Foreign as found:
            adapter = found.adapter
        except InsideTrace:
            adapter = adapter_among((args, kwargs))
        else:
            if outs is None:
                return call.run(handle, arrays)
            call.run_into(handle, arrays, outs.arrays)
            return out
        if adapter:
            return adapter.call(self, args, kwargs, out)
        _refuse_inner_out(out)
        return self._function(*args, **kwargs)

    def _objects(self, args: Sequence[Any], kwargs: dict[str, Any]) -> ObjectCall:
        return ObjectCall(self._name, self._function if self._is_object else None, args, kwargs)

    def _planned(self, method: Callable[..., Plan], args: Any, kwargs: Any, **options: Any) -> Plan:
        objects = self._objects(args, kwargs)
        try:
            return method(*objects.arguments, **options)
        finally:
            objects.abandon()

    def _has_objects(self, given: Any) -> bool:
        found: list[bool] = []
        map_tree(given, lambda value: found.append(is_object(value)))
        return self._is_object or any(found)

    @property
    def _on_arrays(self) -> Fused:
        """The same function for the arguments of an `ObjectCall`."""
        if (found := self._calls.get(on_arrays)) is None:
            function = None if self._is_object else self._function
            found = named(self._name, functools.partial(on_arrays, function))
            found._subject = on_arrays if self._is_object else self._subject
            self._calls.keep(on_arrays, found)
        return found

    def grouped(self, /, *lists: Sequence[Any]) -> list[Any]:
        """`[f(*args) for args in zip(*lists)]`, in one launch. Shapes may differ between groups."""
        for position, given in enumerate(lists, 1):
            if not hasattr(given, "__len__") or isinstance(given, str | dict):
                raise TypeError(f"argument {position} must be a list, with an entry for each group")
            if len(given) != len(lists[0]):
                raise ValueError(f"the lists' lengths {len(lists[0])} and {len(given)} differ")
        if dynamo.is_tracing():
            return [self(*args) for args in zip(*lists, strict=True)]
        if not self._has_objects(list(map(list, lists))):
            return self._grouped(lists, None)
        calls = [self._objects(args, {}) for args in zip(*lists, strict=True)]
        given = [call.arguments for call in calls]
        if len(set(map(len, given))) > 1 or any(call.is_inside_trace for call in calls):
            return [self(*args) for args in zip(*lists, strict=True)]
        results = self._on_arrays._grouped(list(zip(*given, strict=True)), None)
        if share_objects(calls, results):  # so each must wait for the one before
            for call in reversed(calls):
                call.abandon()
            return [self(*args) for args in zip(*lists, strict=True)]
        return [call.finish(result, _copy) for call, result in zip(calls, results, strict=True)]

    def _grouped(self, lists: Sequence[Sequence[Any]], out: Sequence[Any] | None) -> list[Any]:
        handle = current()
        settings = handle._settings.limited(workspace=None, is_uniform=True)
        calls: list[Group] = []
        try:
            for group, args in enumerate(zip(*lists, strict=True)):
                outs = None if out is None else Outputs.of(out[group])
                call, arrays = self._prepare(args, {}, outs, settings, will_run=False)
                calls.append(Group(call, arrays, outs.arrays if outs else ()))
        except Foreign as found:
            return found.adapter.grouped(self, lists, out)
        except InsideTrace:
            _refuse_inner_out(out)
            return [self._function(*args) for args in zip(*lists, strict=True)]
        except (ValueError, TypeError) as error:
            if type(error) in (ValueError, TypeError, FusionError):
                error.args = (f"group {len(calls)}: {error}",)
            raise
        return run_together(self._name, handle, calls, self._calls)

    @dynamo.eager
    def tune(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Time the plans that give the same bits, and remember the best, on disk too."""
        if self._has_objects((args, kwargs)):
            return self._planned(self._on_arrays.tune, args, kwargs)
        handle = current()
        try:
            call, arrays = self._prepare(args, kwargs, None, handle._settings, will_run=False)
        except Foreign as found:
            return found.adapter.on_plain(self, "tune", args, kwargs)
        tune(call.program, handle, arrays)
        self._calls.clear()
        return self.plan(*args, **kwargs)

    @dynamo.eager
    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the call should give: its traced graph, evaluated by NumPy."""
        with Handle(provider="reference"):
            return self(*args, **kwargs)

    @dynamo.eager
    def plan(
        self, /, *args: Any, target: str | None = None, out: Any = None, **kwargs: Any
    ) -> Plan:
        """What the call would run, here or on `target`. No kernel of it is compiled or run."""
        if self._has_objects((args, kwargs)):
            return self._planned(self._on_arrays.plan, args, kwargs, target=target, out=out)
        settings = current()._settings
        if target is not None:
            settings = settings.planning_for(target)
        try:
            outs = None if out is None else Outputs.of(out)
            call, _ = self._prepare(args, kwargs, outs, settings, will_run=False)
        except Foreign as found:
            options = {**kwargs, "target": target, "out": out}
            return found.adapter.on_plain(self, "plan", args, options)
        return call.program.plan

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None and dynamo.is_tracing():
            return lambda *args, **kwargs: self(instance, *args, **kwargs)
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """By name if this replaced its function, as a decorator does, and else by the function."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (Fused, (self._function,))

    def __repr__(self) -> str:
        return f"<fused function {self._name}>"


class _Method(functools.partial[Any]):
    """A fused method of one object."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        if name == "grouped":
            return lambda *lists: found(self.args * len(lists[0]), *lists)
        is_operation = callable(found) and not name.startswith("_")
        return functools.partial(found, *self.args) if is_operation else found


def fuse(fn: Callable[..., Any]) -> Fused:
    """Compile a NumPy function of a matrix product, and the work around it, into one kernel.

    The result takes `fn`'s arguments, plus `out=`. It gives what `fn` would give at that
    moment, whatever state that reads. What cannot be compiled raises `FusionError`.
    """
    return Fused(fn)


def named(name: str, fn: Callable[..., Any]) -> Fused:
    """One of the library's own operations, under the name that plans and errors should show."""
    fused = Fused(fn)
    fused._name, fused._subject, fused._is_object = name, None, False
    return fused


_copy = named("copy", lambda x: x)


def _is_proved(fn: Callable[..., Any]) -> bool:
    """PyTorch's functions are known to be pure only once its adapter has been imported."""
    proof = proved([fn])
    if proof is None and (torch := sys.modules.get("torch")):
        adapter_for(torch.Tensor)
        proof = proved([fn])
    return proof is not None


def _refuse_inner_out(out: Any) -> None:
    if out is not None:
        raise inner_out_refusal()
