"""Gives each chain the element-wise work that follows it, and drops results that nothing reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import VIEWS, Node, in_order, node
from gemmsmith.schedule.chains.lowering import Chain
from gemmsmith.schedule.chains.middles import levels_of
from gemmsmith.schedule.chains.rebuilding import final_values, replaced

_LONGEST = 128


def absorb_epilogues(roots: Sequence[Node]) -> list[Node]:
    order = in_order(roots)
    levels = levels_of(order, lambda x: x.op == "routine")
    epilogues: dict[Chain, _Epilogue] = {}
    owners: dict[Node, _Epilogue] = {}
    outputs: dict[_Epilogue, dict[Node, bool]] = defaultdict(dict)  # each with whether it is final
    final = final_values(roots)
    for x in order:
        inside = [owners[arg] for arg in x.args if arg in owners]
        if x.op == "routine" and isinstance(chain := x.detail[0], Chain):
            owners[x] = epilogues.setdefault(chain, _Epilogue(chain, x.args, levels[x]))
            owners[x].add_result(x)
        elif owner := next((each for each in inside if each.tries(x, levels)), None):
            owners[x] = owner
        for arg in x.args:
            if arg in owners and owners[arg] is not owners.get(x):
                is_final = x.op in VIEWS and x in final
                outputs[owners[arg]][arg] = outputs[owners[arg]].get(arg, True) and is_final
    for root in filter(owners.__contains__, roots):
        outputs[owners[root]].setdefault(root, True)
    return replaced(roots, {x: y for each in outputs for x, y in each.fused(outputs[each])})


class _Epilogue:
    """The nodes that follow one chain, each rebuilt on what the chain's kernel has at hand."""

    def __init__(self, chain: Chain, args: Sequence[Node], level: int) -> None:
        self._chain, self._level = chain, level
        self._sources = dict(zip(chain.leaves, args, strict=True))
        self._values: dict[Node, Node] = {}
        self._seconds: dict[Node, set[int]] = {}  # the second product that each one needs, if any

    def add_result(self, x: Node) -> None:
        number = x.detail[1]
        self._values[x] = self._chain.results[number]
        self._seconds[x] = {number} if number < len(self._chain.seconds) else set()

    def tries(self, x: Node, levels: Mapping[Node, int]) -> bool:
        """Add a node, if it has a value for each row or for each element of one second product."""
        inside = [arg for arg in x.args if arg in self._values]
        others = [arg for arg in x.args if arg not in self._values]
        seconds = set[int]().union(*(self._seconds[arg] for arg in inside))
        if not x.is_elementwise or self._chain.tiling.split_keys or len(self._values) > _LONGEST:
            return False
        if len(seconds) > 1 or x.shape != self._chain.results[min(seconds, default=-1)].shape:
            return False
        if any(levels[arg] >= self._level for arg in others):
            return False  # it may need the chain's results
        args = [self._values.get(arg) or self._leaf(arg, x.ndim) for arg in x.args]
        self._values[x], self._seconds[x] = node(x.op, args, x.shape, x.dtype, x.detail), seconds
        return True

    def _leaf(self, x: Node, ndim: int) -> Node:
        if x.op == "constant" and not x.shape:
            return x
        source = views.expand_dims(x, range(ndim - x.ndim))
        self._sources[leaf := Node("input", (), source.shape, x.dtype)] = source
        return leaf

    def fused(self, outputs: Mapping[Node, bool]) -> list[tuple[Node, Node]]:
        """What takes the place of each output. A narrow float stays wide until it is rounded."""
        results = [
            convert(self._values[x], x.dtype if is_final or x.op == "round" else carried(x.dtype))
            for x, is_final in outputs.items()
        ]
        chain = self._chain.giving(results, list(self._sources))
        made = chain.on(list(self._sources.values()))
        return [(x, convert(y, x.dtype)) for x, y in zip(outputs, made, strict=True)]
