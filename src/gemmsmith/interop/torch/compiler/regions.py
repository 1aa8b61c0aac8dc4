"""Groups each product of an ATen graph with those of its neighbours that then cost no pass."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from itertools import accumulate, chain
from typing import Any

import torch
from torch import fx

from gemmsmith.graph.errors import FusionError
from gemmsmith.interop.torch.compiler import batches, costs
from gemmsmith.interop.torch.compiler.examples import are_equal, example_of, first_tensor, size_of
from gemmsmith.interop.torch.compiler.operators import (
    ELEMENTWISE,
    FOLLOWERS,
    PRODUCTS,
    WHOLE_VIEWS,
    aten,
    is_fusible,
    is_view,
)
from gemmsmith.interop.torch.compiler.subgraphs import REGION, Subgraph, inputs_of

Core = frozenset[fx.Node]
"""Products, and nodes that are computed from them. A region also copies some of what they read."""

_MOST_OPERATORS = 64
"""A longer epilogue takes long to compile, and saves little more."""

_LONGEST_COPIED = 12
"""Of the steps from a saved value to the factor that a gradient takes, as for GELU."""


def fuse(graph: fx.Graph, rest_is_fused: bool = False) -> None:
    """The last product chooses first, so a sum of two joins the later one."""
    batches.restore(graph)
    finder = _Finder(graph, rest_is_fused)
    for node in reversed(list(graph.nodes)):
        if node.target in PRODUCTS and node.users and finder.can_take(node):
            finder.replace(finder.best_core(node))
    graph.eliminate_dead_code()


class _Finder:
    def __init__(self, graph: fx.Graph, rest_is_fused: bool) -> None:
        self._rest_is_fused = rest_is_fused
        self._graph, self._is_fusible = graph, cache(is_fusible)
        self._source = cache(self._find_source)
        writes = accumulate(map(_writes, graph.nodes))
        self._writes_before = dict(zip(graph.nodes, writes, strict=True))
        self._fresh: set[fx.Node] = set()  # what some product's region could compute
        for node in graph.nodes:
            follows = node.target in FOLLOWERS and not self._fresh.isdisjoint(node.all_input_nodes)
            if follows or node.target in PRODUCTS:
                self._fresh.add(node)
        self._passes: dict[object, float] = {}

    def can_take(self, node: fx.Node, seed: fx.Node | None = None) -> bool:
        """No region reaches across a write, which Inductor's graphs may have."""
        before = self._writes_before
        return node in before and before[node] == before[seed or node] and self._is_fusible(node)

    def best_core(self, seed: fx.Node) -> Core:
        """The one that leaves the least to read again, if it takes no more passes than the seed."""
        alone, size = frozenset([seed, *_items(seed)]), size_of(seed)

        def is_free(core: Core) -> bool:
            return core == alone or self._cost(core, size) <= self._cost(alone, size) < _NEVER

        starts = (alone | more for more in (self._prologue(seed), self._sibling(seed)) if more)
        for start in filter(is_free, chain(starts, [alone])):
            for core in sorted(self._grown(start, seed), key=self._rank):
                if self._rest_is_fused and any(map(_is_sum_for_a_norm, _outputs(core))):
                    continue
                if self._has_a_place(core) and is_free(core):
                    return core
        return alone

    def replace(self, core: Core) -> None:
        graph, (nodes, outputs) = self._graph, self._region(core)
        inputs, key = inputs_of(nodes), Subgraph(nodes, outputs).register()
        count = sum(isinstance(example_of(x), torch.Tensor) for x in inputs)
        place = max([*inputs, min(core)]).next
        while place.op == "placeholder":
            place = place.next
        with graph.inserting_before(place):
            call = graph.call_function(REGION, (key, inputs[:count], inputs[count:]))
            call.meta["val"] = [example_of(x) for x in outputs]
            call.meta["eager_input_vals"] = fx.map_arg((call.args, {}), example_of)  # and strides
            for position, node in enumerate(outputs):
                picked = graph.call_function(operator.getitem, (call, position))
                picked.meta["val"] = example_of(node)
                node.replace_all_uses_with(picked, lambda x: x not in core or is_view(x))
        for node in sorted({*nodes, *core}, reverse=True):
            if not node.users:
                graph.erase_node(node)
            if node in core:
                del self._writes_before[node]
        for view in sorted((x for x in core if x.users and x < call), reverse=True):
            picked.append(view)  # it is now taken of an output

    def _grown(self, start: Core, seed: fx.Node) -> Iterator[Core]:
        """The `start`, and what it becomes as each follower joins it."""
        yield (core := start)
        waiting, passed = sorted(_readers(core)), set[fx.Node]()
        while waiting and len(core) < _MOST_OPERATORS:
            if (node := heapq.heappop(waiting)) in core or node in passed:
                continue
            larger = core | {node, *_items(node)}
            if (
                node.target in FOLLOWERS
                and self.can_take(node, seed)
                and self._has_a_place(larger, node)
            ):
                for reader in _readers(larger) - _readers(core):
                    heapq.heappush(waiting, reader)
                core = larger
                if not is_view(node):
                    yield core
            else:
                passed.add(node)

    def _rank(self, core: Core) -> tuple[int, int]:
        """First by the bytes of its outputs and large inputs that a later pass reads again."""
        nodes, seed = set(self._with_sources(core)), _last_product(core)
        gone = _walk_back(set(core), lambda x, inside: x in nodes and inside.issuperset(x.users))
        operands = (x.all_input_nodes for x in core if x.target in PRODUCTS)
        again = {x for x, readers in _outputs(core).items() if any(map(_is_pass, readers))}
        for x in set(inputs_of(sorted(nodes))) - set(map(_beneath_views, chain(*operands))):
            others = _readers(_reach(x, is_view)) - gone if _is_as_large(x, seed) else ()
            if any(seed < y and _is_pass(y) for y in others):
                again.add(x)
        return sum(map(_bytes, again)), -len(core)

    def _has_a_place(self, core: Core, latest: fx.Node | None = None) -> bool:
        """Whether its inputs all come before its readers, or those up to its `latest` member."""
        readers = [x for x in _readers(core) if latest is None or x < latest]
        return not readers or all(x < min(readers) for x in inputs_of(self._with_sources(core)))

    def _prologue(self, seed: fx.Node) -> set[fx.Node]:
        """An earlier product that only the seed reads, with the work between: perhaps a chain."""
        found = _walk_back(
            {seed},
            lambda x, inside: (
                x in self._fresh and self.can_take(x, seed) and inside.issuperset(x.users)
            ),
            lambda x: x is not seed and x.target in PRODUCTS,
        )
        middles = [x for x in found if x is not seed and x.target in PRODUCTS]
        return found if len(middles) == 1 and size_of(middles[0]) > size_of(seed) else set()

    def _sibling(self, seed: fx.Node) -> set[fx.Node]:
        """A like product of the same operand, whose result meets the seed's: a gated pair."""
        for operand in map(_beneath_views, seed.all_input_nodes):
            for other in sorted(_readers(_reach(operand, is_view)), reverse=True):
                if other is seed or other.target not in PRODUCTS or not self.can_take(other, seed):
                    continue
                is_alike = are_equal(first_tensor(other).shape, first_tensor(seed).shape)
                cones = (_reach(x, lambda y: y.target in FOLLOWERS) for x in (seed, other))
                if is_alike and set.intersection(*cones):
                    return {other, *_items(other)}
        return set()

    def _with_sources(self, core: Iterable[fx.Node]) -> list[fx.Node]:
        """With the views that it reads, and the element-wise work that then need not be stored."""
        seed = _last_product(core)

        def is_copied(x: fx.Node, _: object) -> bool:
            if x.target in ELEMENTWISE and self.can_take(x, seed) and x.all_input_nodes:
                source = self._source(x)
                return (
                    source is not x and _bytes(source) <= _bytes(x) and size_of(x) == size_of(seed)
                )
            return (x.target in WHOLE_VIEWS or x.target in ELEMENTWISE) and self.can_take(x, seed)

        return sorted(_walk_back(set(core), is_copied))

    def _find_source(self, node: fx.Node, depth: int = 0) -> fx.Node:
        """The one large array that it is an element-wise function of; or else itself."""
        node = _beneath_views(node, WHOLE_VIEWS)
        if node.target not in ELEMENTWISE or node in self._fresh or not self.can_take(node):
            return node
        if depth > _LONGEST_COPIED or not all(map(_is_pass, node.users)):  # it is stored anyway
            return node
        large = [x for x in node.all_input_nodes if _is_as_large(x, node)]
        sources = {self._source(x, depth + 1) for x in large}
        return sources.pop() if len(sources) == 1 else node

    def _region(self, core: Core) -> tuple[list[fx.Node], list[fx.Node]]:
        """Its nodes and its outputs. A view that others read is taken of an output."""
        outputs = sorted(_outputs(core))
        needed = _walk_back(set(outputs), lambda x, _: x in core)
        return self._with_sources(needed), outputs

    def _cost(self, core: Core, size: int) -> float:
        nodes, outputs = self._region(core)
        subgraph, examples = Subgraph(nodes, outputs), list(map(example_of, inputs_of(nodes)))
        arrays, sizes = subgraph.outlines(examples)
        key = subgraph.key, size, *sizes, *((x.shape, x.dtype, x.strides) for x in arrays)
        if key not in self._passes:
            try:
                plan = subgraph.planned(arrays, sizes)
            except FusionError:
                return _NEVER
            self._passes[key] = costs.passes(plan, size)
        return self._passes[key]


_NEVER = float("inf")


def _writes(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def _last_product(nodes: Iterable[fx.Node]) -> fx.Node:
    return max(x for x in nodes if x.target in PRODUCTS)


def _items(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.users if x.target is operator.getitem]


def _readers(nodes: Core | set[fx.Node]) -> set[fx.Node]:
    return {x for node in nodes for x in node.users if x not in nodes}


def _bytes(node: fx.Node) -> int:
    return size_of(node) * first_tensor(node).dtype.itemsize  # type: ignore[no-any-return]


def _is_as_large(node: fx.Node, other: fx.Node) -> bool:
    is_tensor = isinstance(example_of(node), torch.Tensor)
    return is_tensor and size_of(_beneath_views(node, WHOLE_VIEWS)) >= size_of(other)


def _beneath_views(node: Any, kinds: Container[Any] | None = None) -> fx.Node:
    while is_view(node) if kinds is None else node.target in kinds:
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def _reach(node: fx.Node, goes_on: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The node, and the nearest that are computed from it in such steps."""
    found, waiting = {node}, [node]
    for each in waiting:
        if len(found) < _MOST_OPERATORS:
            waiting += (new := [x for x in each.users if x not in found and goes_on(x)])
            found.update(new)
    return found


def _walk_back(
    inside: set[fx.Node],
    joins: Callable[[fx.Node, set[fx.Node]], bool],
    is_last: Callable[[fx.Node], bool] = lambda _: False,
) -> set[fx.Node]:
    """Adds the nodes that those inside read, each after any of its readers."""
    waiting = {x for node in inside for x in node.all_input_nodes} - inside
    while waiting:
        waiting.remove(node := max(waiting))
        if joins(node, inside):
            inside.add(node)
            waiting.update(() if is_last(node) else set(node.all_input_nodes) - inside)
    return inside


def _outputs(core: Core) -> dict[fx.Node, set[fx.Node]]:
    """The members that others read, perhaps through views, with those readers."""
    found: dict[fx.Node, set[fx.Node]] = {}
    for node in core:
        if readers := node.users.keys() - core:
            found.setdefault(_beneath_views(node), set()).update(readers)
    return found


def _is_sum_for_a_norm(node: fx.Node) -> bool:
    """Whether a norm's own kernel could add it, from as many bytes, and so never round it."""
    readers = [x.target for x in node.users]
    if node.target is not aten.add.Tensor or readers != [aten.native_layer_norm.default]:
        return False
    return example_of(node).dtype in (torch.bfloat16, torch.float16)


def _is_pass(node: fx.Node) -> bool:
    """Whether a kernel with no product will run it."""
    if is_view(node):
        return any(map(_is_pass, node.users))
    is_size = isinstance(example_of(node), torch.SymInt)
    return not (is_size or node.op == "output" or node.target is REGION or node.target in PRODUCTS)
