"""What must hold for a graph of Dynamo's to serve again, where it has a call of ours."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables.base import AttributeMutationNew

from gemmsmith.dispatch.objects import ObjectCall
from gemmsmith.graph import holders
from gemmsmith.graph.purity import Proof
from gemmsmith.graph.trace import Graph
from gemmsmith.graph.witness import Unproved, Witness
from gemmsmith.interop.torch.watchers import Unrecordable
from gemmsmith.operands.arguments import OPERANDS, values_in
from gemmsmith.operands.objects import Objects

Path = tuple[tuple[bool, Any], ...]
"""For each step, whether it takes an attribute or else an item, and its name."""


def guard(hold: Callable[[], bool], meaning: str) -> None:
    def fused_function(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["hold()"], [meaning], {"hold": hold})

    install_guard(GlobalStateSource().make_guard(fused_function))


def is_changed(proof: Proof, effects: Any) -> bool:
    """Dynamo puts off assignments until its graph has run, so our trace would not see them."""
    names = {name for _, name, _ in (*proof.entries, *proof.attributes)}
    for variable, stores in effects.store_attr_mutations.items():
        is_new = isinstance(variable.mutation_type, AttributeMutationNew)
        if not is_new and not names.isdisjoint(stores):
            return True
    mappings = [mapping for mapping, *_ in proof.entries]
    mappings += [vars(owner) for owner, *_ in proof.attributes if hasattr(owner, "__dict__")]
    mappings += [x for pair in getattr(proof, "tables", ()) for x in pair]
    return any_modified(mappings, effects)


def any_modified(values: Sequence[Any], effects: Any) -> bool:
    variables = (effects.id_to_variable.get(id(value)) for value in values)
    return any(x is not None and effects.is_modified(x) for x in variables)


def guard_state(objects: Objects) -> None:
    """Of one object. Dynamo guards its tensors, and any other operands must stay the same."""
    found, key = weakref.ref(objects.roots[0]), objects.key
    operands = [x for x in objects.operands if type(x) in OPERANDS]

    def hold() -> bool:
        now = Objects([found()])
        own = (x for x in now.operands if type(x) in OPERANDS)
        return now.key == key and all(map(operator.is_, own, operands))

    guard(hold, f"the state of {type(found()).__name__} is unchanged")


def paths_in(objects: Objects) -> dict[int, Path]:
    """By `id`, the way from its one root to each value."""
    paths: dict[int, Path] = {id(objects.roots[0]): ()}
    for holder, tables in objects.holders:
        for table in tables if id(holder) in paths else ():
            if type(table) is not tuple:
                steps = [((table is not holder, x), y) for x, y in holders.entries(table).items()]
            elif isinstance(holder, tuple):
                steps = [((False, i), value) for i, value in enumerate(table)]
            else:
                steps = [((True, x), y) for x, y in zip(_part_names(holder), table, strict=False)]
            for step, value in steps:
                paths.setdefault(id(value), (*paths[id(holder)], step))
    return paths


def _part_names(holder: Any) -> tuple[str, ...]:
    if isinstance(holder, partial):
        return "func", "args", "keywords"
    if isinstance(holder, MethodType):
        return ("__self__",)
    return ("_function",) if hasattr(holder, "_function") else ()


@contextmanager
def rehearsing(
    function: Any, args: Any, kwargs: Any, graphs: list[Graph], effects: Any
) -> Iterator[None]:
    """Guard all that the call inside this reads. If that cannot be done, it has had no effect."""
    call = ObjectCall("", None, (function, *args), kwargs)
    before = [(table, holders.entries(table)) for table in call.tables()]
    witness = Witness(values_in(call.arguments), is_rehearsal=True)
    try:
        with witness.watching():
            yield
    except Unproved as stop:
        raise Unrecordable(f"{function!r:.80} may read state with no guard: {stop}") from None
    finally:
        changed = [pair for pair in before if not holders.is_unchanged(*pair)]
        for table, contents in changed:
            holders.refill(table, contents, lambda value: value)
    if witness.obstacle:
        raise Unrecordable(f"{function!r:.80} may read state with no guard: {witness.obstacle}")
    if changed or not all(graph.findings.is_repeatable for graph in graphs):
        raise Unrecordable(f"{function!r:.80} changes an object, or reads a tensor's values")
    if is_changed(witness, effects):
        raise Unrecordable(f"{function!r:.80} reads a variable that this graph has assigned to")
    guard(witness.hold, f"what {function!r:.80} reads is unchanged")
