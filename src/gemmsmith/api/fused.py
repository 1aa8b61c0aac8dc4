"""`fuse`: a function that is traced, compiled and remembered."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gemmsmith.cpu import targets
from gemmsmith.cuda import targets as gpu_targets
from gemmsmith.dispatch.calls import Call, traced
from gemmsmith.dispatch.handle import Handle, Settings, active, current
from gemmsmith.dispatch.outputs import Outputs
from gemmsmith.dispatch.plan import Plan
from gemmsmith.dispatch.programs import NativeProgram
from gemmsmith.dispatch.together import Prepared, run_together
from gemmsmith.dispatch.tuner import tune
from gemmsmith.graph.errors import FusionError, refusal
from gemmsmith.graph.purity import proved
from gemmsmith.operands import dynamo
from gemmsmith.operands.arguments import InsideTrace, contents, describe, values_in
from gemmsmith.operands.foreign import Foreign, adapter_among, adapter_of

MOST_CALLS = 2048
"""A function keeps so many entries, two for each trace. The oldest goes first, but not its code."""


class Fused:
    """A function compiled by `fuse`. Call it as the original, with `out=` if you wish."""

    __module__ = "gemmsmith"
    _subject: Callable[..., Any] | None = None  # the user's function; our own operations have none

    @dynamo.eager
    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"fuse takes a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._function = self._subject = fn
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._calls: dict[object, Call] = {}
        self._for_tensors: dict[object, Fused] = {}  # by PyTorch's modes
        self._shortcuts: dict[object, Any] = {}  # for tensors too

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if dynamo.is_tracing():
            return dynamo.in_graph(self, args, kwargs if out is None else {**kwargs, "out": out})
        if adapter := args and adapter_of(args[0]):  # sooner than `describe` would say so
            return adapter.call(self, args, kwargs, out)
        handle = active.handle or current()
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
            call.run_into(handle, arrays, outs)
            return out
        if adapter:
            return adapter.call(self, args, kwargs, out)
        _refuse_inner_out(out)
        return self._function(*args, **kwargs)

    def grouped(self, /, *lists: Sequence[Any]) -> list[Any]:
        """`[f(*args) for args in zip(*lists)]`, in one launch. Shapes may differ between groups."""
        for position, given in enumerate(lists, 1):
            if not hasattr(given, "__len__") or isinstance(given, str | dict):
                raise TypeError(f"argument {position} must be a list, with an entry for each group")
            if len(given) != len(lists[0]):
                raise ValueError(f"the lists' lengths {len(lists[0])} and {len(given)} differ")
        if dynamo.is_tracing():
            return [self(*args) for args in zip(*lists, strict=True)]
        return self._grouped(lists, None)

    def _grouped(self, lists: Sequence[Sequence[Any]], out: Sequence[Any] | None) -> list[Any]:
        handle = current()
        settings = handle._settings._replace(workspace_limit=None, is_uniform=True)
        calls: list[Prepared] = []
        try:
            for group, args in enumerate(zip(*lists, strict=True)):
                outs = None if out is None else Outputs.of(out[group])
                calls.append((*self._prepare(args, {}, outs, settings), outs and outs.arrays))
        except Foreign as found:
            return found.adapter.grouped(self, lists, out)
        except InsideTrace:
            _refuse_inner_out(out)
            return [self._function(*args) for args in zip(*lists, strict=True)]
        except (ValueError, TypeError) as error:
            if type(error) in (ValueError, TypeError, FusionError):
                error.args = (f"group {len(calls)}: {error}",)
            raise
        return run_together(self._name, handle, calls)

    @dynamo.eager
    def tune(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Time the plans that give the same bits, and remember the best, on disk too."""
        handle = current()
        try:
            call, arrays = self._prepare(args, kwargs, None, handle._settings)
        except Foreign as found:
            return found.adapter.on_plain(self, "tune", args, kwargs)
        if isinstance(call.program, NativeProgram):
            tune(call.program, handle, arrays)
        elif hasattr(call.program, "device"):
            from gemmsmith.dispatch import device_tuner

            device_tuner.tune(call.program, handle, arrays)  # type: ignore[arg-type]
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
        settings = current()._settings
        if target is not None:
            name = (
                target
                if target in gpu_targets.TARGETS
                else targets.named(target, others=gpu_targets.TARGETS).name
            )
            settings = settings._replace(provider="native", target=name, device=None)
        try:
            outs = None if out is None else Outputs.of(out)
            call, arrays = self._prepare(args, kwargs, outs, settings)
        except Foreign as found:
            return found.adapter.on_plain(
                self, "plan", args, {**kwargs, "target": target, "out": out}
            )
        if plan_for := getattr(call.program, "plan_for", None):  # alignment counts on a GPU
            return plan_for([*arrays, *(outs.arrays if outs else ())])  # type: ignore[no-any-return]
        return call.program.plan

    def _prepare(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> tuple[Call, list[Any]]:
        arrays: list[Any] = []
        key = (
            settings,
            *[describe(arg, arrays) for arg in args],
            describe(kwargs, arrays) if kwargs else None,
            outs and outs.describe(),
        )
        call = self._calls.get(key)
        if call is None or not call.is_fresh(arrays):
            call = self._trace(key, call, (args, kwargs), arrays, outs, settings)
        return call, arrays

    def _trace(
        self,
        key: object,
        latest: Call | None,
        given: tuple[tuple[Any, ...], dict[str, Any]],
        arrays: list[Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> Call:
        """Only a graph that is new is planned. What had no proof before is not tried again."""
        proof = None if latest and not latest.proof else proved([self._subject, *values_in(given)])
        graph = traced(self._run, self._name, given, arrays, latest.graph if latest else None)
        call = self._calls.get(known := (key, graph.inputs, graph.identity))
        if call is None:
            call = Call(graph, self._name, given, arrays, outs, settings)
            remember(self._calls, known, call)
        call.proof = proof
        if call is not latest:
            remember(self._calls, key, call)
        return call

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """A trace gets copies of lists and dictionaries, so a change to one would be lost."""
        before = contents((args, kwargs))
        returned = self._function(*args, **kwargs)
        after = contents((args, kwargs))
        if len(before) != len(after) or not all(map(operator.is_, before, after)):
            raise FusionError(
                f"cannot fuse {self._name}: it changes a list or a dictionary that it was given\n"
                "Change a copy, or do that outside the fused function."
            )
        return returned

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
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
    fused._name, fused._subject = name, None
    return fused


def _refuse_inner_out(out: Any) -> None:
    if out is not None:
        raise refusal("`out=` on a call inside a fused function", "Give it to the outer call.")


def remember(cache: dict[object, Any], key: object, value: Any) -> None:
    if len(cache) >= MOST_CALLS:
        with suppress(KeyError, RuntimeError):  # another thread is making room too
            del cache[next(iter(cache))]
    cache[key] = value
