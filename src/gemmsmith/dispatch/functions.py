"""From a function and its arguments to their `Call`: look it up, or trace it and look that up."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from gemmsmith.backend.support import Unsupported
from gemmsmith.dispatch.cache import CallCache
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.outputs import Outputs
from gemmsmith.dispatch.settings import Settings
from gemmsmith.graph import dtypes, tracing
from gemmsmith.graph.errors import FusionError, case_refusal
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.purity import proved
from gemmsmith.graph.trace import Graph, trace
from gemmsmith.operands.arguments import contents, describe, substitute, values_in

Given = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's arguments and its keyword arguments."""


class Function:
    """A Python function of arrays, with its call cache."""

    _subject: Callable[..., Any] | None = None  # the user's function; our own operations have none
    _dialect: object = None  # tells apart the functions that share a cache

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = self._subject = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._calls = CallCache()

    def _prepare(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> tuple[Call, list[Any]]:
        """The call for these arguments, and their arrays."""
        arrays: list[Any] = []
        key = (
            self._dialect,
            settings,
            *[describe(arg, arrays) for arg in args],
            describe(kwargs, arrays) if kwargs else None,
            outs and outs.describe(),
        )
        call = self._calls.get(key)
        if call is None or not call.is_fresh(arrays):
            call = self._refresh(key, call, (args, kwargs), arrays, outs, settings)
        return call, arrays

    def _refresh(
        self,
        key: object,
        latest: Call | None,
        given: Given,
        arrays: list[Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> Call:
        """Only a graph that is new is planned. What had no proof before is not tried again."""
        proof = None if latest and not latest.proof else proved([self._subject, *values_in(given)])
        graph = self._trace(given, arrays, latest.graph if latest else None)
        call: Call | None = self._calls.get(known := (key, graph.inputs, graph.identity))
        if call is None:
            try:
                call = Call(graph, self._name, given, arrays, outs, settings)
            except Unsupported as error:
                raise self._blamed(error, given, arrays, graph) from None
            self._calls.keep(known, call)
        call.proof = proof
        if call is not latest:
            self._calls.keep(key, call)
        return call

    def _trace(self, given: Given, arrays: list[Any], like: Graph | None = None) -> Graph:
        """`arrays` are those of the arguments."""

        def on_arrays(*traced: Any) -> Any:
            args, kwargs = substitute(given, iter(traced))
            return self._run(*args, **kwargs)

        for number, array in enumerate(() if like else arrays, 1):
            dtypes.supported(array.dtype, f"array argument {number} of {self._name}")
        return trace(on_arrays, arrays, self._name, like)

    def _blamed(
        self, error: Unsupported, given: Given, arrays: list[Any], graph: Graph
    ) -> Exception:
        """Trace again, and refuse as the node is made, so that the error has the user's line."""
        seen: set[Node] = set()

        def refuse(made: Node) -> None:
            seen.update(in_order([made], stop=seen.__contains__))
            if error.node in seen:
                raise case_refusal(*error.parts)

        try:
            with tracing.watching(refuse):
                self._trace(given, arrays, graph)
        except FusionError as found:
            return found
        return FusionError(*error.args)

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
