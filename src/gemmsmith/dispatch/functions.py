"""From a function and its arguments to their `Call`: look it up, or trace it and look that up."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from gemmsmith.backend.support import Unsupported
from gemmsmith.dispatch.cache import CallCache
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.outputs import Outputs
from gemmsmith.dispatch.settings import Settings
from gemmsmith.dispatch.shapes import Family, Sizes
from gemmsmith.graph import dtypes, tracing
from gemmsmith.graph.errors import FusionError, case_refusal
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.purity import Proof, proved
from gemmsmith.graph.trace import Graph, trace
from gemmsmith.graph.witness import Witness
from gemmsmith.operands.arguments import Described, contents, describe, substitute, values_in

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
        will_run: bool = True,
    ) -> tuple[Call, list[Any]]:
        """The call for these arguments, and their arrays. Only if it `will_run` may it compile."""
        arrays: list[Any] = []
        key = (
            self._dialect,
            settings,
            *[describe(arg, arrays) for arg in args],
            describe(kwargs, arrays) if kwargs else None,
            outs and outs.describe(),
        )
        call = self._calls.get(key)
        if call is None and will_run:
            call = self._for_new_shape(key, (args, kwargs), arrays, outs, settings)
        elif call is None or not call.is_fresh(arrays):
            call = self._refresh(key, (args, kwargs), arrays, outs, settings)
        return call, call.among(arrays)

    def _for_new_shape(
        self,
        key: tuple[Any, ...],
        given: Given,
        arrays: list[Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> Call:
        def plan(given: Given, arrays: list[Any], outs: Outputs | None) -> Call:
            return Call(self._trace(given, arrays), self._name, given, arrays, outs, settings)

        sizes = Sizes(given, arrays, outs)
        family = self._calls.families.get(name := (self._dialect, settings, sizes.family))
        if call := family and family.replayed(sizes.numbers, arrays):
            return self._calls.keep_briefly(key, call)  # type: ignore[no-any-return]
        call = self._refresh(key, given, arrays, outs, settings)
        is_plain = call.proof and not call.proof.asks_types and call.gives_plain_arrays
        if is_plain and call.program.backend.takes_addresses:
            (family or self._calls.keep_family(name, Family())).learn(sizes, call, plan)
        return call

    def _refresh(
        self,
        key: tuple[Any, ...],
        given: Given,
        arrays: list[Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> Call:
        """Only a graph that is new is planned, whatever the state of any objects."""
        objects = next((x for x in given[0] if isinstance(x, Described)), None)
        layouts = tuple(x for x in key if type(x) is not tuple or x[:1] != (Described,))
        latest: Call | None = self._calls.get(layouts)
        doubts = latest.doubts if latest else 0
        retrace = partial(self._trace, given, arrays, latest.traced if latest else None)
        if doubts & (doubts - 1):  # what has had no proof is tried ever more rarely
            graph, proof = retrace(), None
        else:
            roots = [self._subject, *values_in(given)]
            graph, proof = _with_proof(retrace, roots, objects.kinds() if objects else ())
        call: Call | None = self._calls.get(known := (layouts, graph.inputs, graph.identity))
        if call is None:
            try:
                call = Call(graph, self._name, given, arrays, outs, settings)
            except Unsupported as error:
                raise self._blamed(error, given, arrays, graph) from None
            self._calls.keep(known, call, call.nbytes)
        call.proof, call.doubts = None if objects else proof, 0 if proof else doubts + 1
        if call is not latest:
            self._calls.keep(layouts, call, call.nbytes)
        if objects and proof:
            call = self._calls.keep(key, copy.copy(call), call.nbytes)
            call.proof = proof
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
        return run_checked(self._function, self._name, args, kwargs)


def run_checked(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """A trace gets copies of lists and dictionaries, so a change to one would be lost."""
    before = contents((args, kwargs))
    returned = function(*args, **kwargs)
    after = contents((args, kwargs))
    if len(before) != len(after) or not all(map(operator.is_, before, after)):
        raise FusionError(
            f"cannot fuse {name}: it changes a list or a dictionary that it was given\n"
            "Change a copy, or do that outside the fused function."
        )
    return returned


def _with_proof(
    retrace: Callable[[], Graph], roots: list[Any], kinds: Iterable[type]
) -> tuple[Graph, Proof | None]:
    if proof := proved(roots):
        graph = retrace()
    else:
        with (witness := Witness(roots, kinds)).watching():
            graph = retrace()
        proof = None if witness.obstacle else witness
    return graph, proof if graph.findings.is_repeatable else None
