"""Pass: brings together the columns of a product that meet in its epilogue.

Slices, reshapes and concatenations stand between a product and the work on it, as in a gate from
one merged weight, or rotary embeddings. The pass writes each result as pieces of one shape, and
traces each piece back (`pieces.py`) until it is element-wise work on parts of the product
(`parts.py`). Those parts then share a kernel as any products do.

A second round does the same for the concatenations that are left, so that they are not stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gemmsmith.graph.nodes import VIEWS, Node, in_order, with_args
from gemmsmith.graph.states import SELECTIONS
from gemmsmith.schedule import parts
from gemmsmith.schedule.fusion.policy import FusionPolicy
from gemmsmith.schedule.packed_inputs import PackedInputs
from gemmsmith.schedule.picks import Unfit
from gemmsmith.schedule.pieces import Tracer

_LARGEST_REGION = 256


@dataclass(frozen=True)
class _Region:
    """The `nodes` computed from some seeds, and the `roots` among them that others read."""

    nodes: set[Node]
    roots: list[Node]


def cut_columns(roots: Sequence[Node], packed: PackedInputs, policy: FusionPolicy) -> list[Node]:
    def on_parts(region: _Region) -> Mapping[Node, Node]:
        return parts.traced(region.nodes, region.roots, packed, policy.takes_heads)

    def on_pieces(region: _Region) -> Mapping[Node, Node]:
        tracer = Tracer(region.nodes)
        return {root: tracer.in_pieces(root) for root in region.roots}

    roots = _changed(roots, parts.can_be_cut, on_parts)
    return _changed(roots, lambda x: x.op == "assemble", on_pieces)


def _changed(
    results: Sequence[Node],
    is_seed: Callable[[Node], bool],
    change: Callable[[_Region], Mapping[Node, Node]],
) -> list[Node]:
    order = in_order(results)
    if not any(x.op in ("slice", "reshape", "assemble") for x in order):
        return list(results)
    replacements: dict[Node, Node] = {}
    for region in _regions(order, results, filter(is_seed, order)):
        try:
            replacements.update(change(region))
        except Unfit:
            continue
    new: dict[Node, Node] = {}
    for old in order if replacements else ():
        wanted = replacements.get(old, old)
        for x in in_order([wanted], stop=new.__contains__):
            if x not in new:
                new[x] = with_args(x, map(new.__getitem__, x.args))
        new[old] = new[wanted]
    return [new.get(result, result) for result in results]


def _regions(
    order: Sequence[Node], results: Sequence[Node], seeds: Iterable[Node]
) -> Iterator[_Region]:
    """Seeds share a region if anything is computed from both."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for x in order:
        for arg in x.args:
            readers[arg].append(x)
    places, returned = {x: place for place, x in enumerate(order)}, set(results)
    owners: dict[Node, set[Node]] = {}
    for seed in seeds:
        cone = _cone(seed, readers)
        if _is_obstructed(sorted(cone, key=places.__getitem__), returned):
            cone = cone.union(*(owners[x] for x in cone if x in owners))
            owners.update(dict.fromkeys(cone, cone) if len(cone) <= 2 * _LARGEST_REGION else {})
    for nodes in {id(nodes): nodes for nodes in owners.values()}.values():
        own = sorted(nodes, key=places.__getitem__)
        roots = [_beneath_views(x, ("reshape",)) for x in own if x in returned]
        roots += [_beneath_views(x, ("reshape", "axes")) for x in own if {*readers[x]} - nodes]
        yield _Region(nodes, list(dict.fromkeys(roots)))


def _cone(seed: Node, readers: Mapping[Node, list[Node]]) -> set[Node]:
    """The seed and all that could be its epilogue. It is empty if that is too much."""
    cone, pending = {seed}, [seed]
    while pending:
        for x in readers[pending.pop()]:
            if x.op == "reduce" and seed.op == "assemble":
                return set()  # its kernel needs the rows whole
            if x not in cone and _can_be_traced(x):
                cone.add(x)
                pending.append(x)
            if len(cone) > _LARGEST_REGION:
                return set()
    return cone


def _can_be_traced(x: Node) -> bool:
    if x.op == "reduce":
        kind, axis, _, _, block = x.detail
        return axis == x.ndim - 1 and not block and kind not in SELECTIONS
    return bool(x.size) and (x.is_elementwise or x.op in VIEWS or x.op == "assemble")


def _is_obstructed(cone: Sequence[Node], results: set[Node]) -> bool:
    """Whether any of it would have to wait in memory, to be read back in another arrangement."""
    rearranged: set[Node] = set()
    for x in cone:
        if follows := not rearranged.isdisjoint(x.args):
            if x.op not in (*VIEWS, "assemble") or (x in results and cone[0].op != "assemble"):
                return True
        elif x.op == "slice" and x in results:
            return True
        if follows or x.op in ("slice", "reshape") or (x is cone[0] and x.op == "assemble"):
            rearranged.add(x)
    return False


def _beneath_views(x: Node, free: tuple[str, ...]) -> Node:
    """These views cost its reader nothing, and a broadcast is never worth tracing back."""
    while x.op in free or (x.op == "axes" and x.size > x.args[0].size):
        (x,) = x.args
    return x
