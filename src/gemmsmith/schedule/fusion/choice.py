"""Chooses the next kernel on the way to a node: its seeds, its orientation and its splits."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.states import SELECTIONS
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import ReductionSplits
from gemmsmith.schedule.fusion.group import FusionGroup, frame, is_inlined
from gemmsmith.schedule.policy import FusionPolicy


def next_group(
    goals: Sequence[Node],
    nodes: Sequence[Node],
    stored: Mapping[Node, Layout],
    taken: Container[Node],
    packed: Container[Node],
    policy: FusionPolicy,
) -> tuple[FusionGroup, ReductionSplits]:
    """A step towards the first goal, which may serve the others too.

    `nodes` is all that remains to compute, in order. Those `taken` wait for another kernel.
    """
    seeds = _seeds(goals, nodes, stored, taken, policy)
    is_packed = any(seed.op == "matmul" and seed.args[1] in packed for seed in seeds)
    # A plain reduction that feeds some other kernel should leave it the work on whole arrays.
    is_ahead = goals[0].op == seeds[0].op == "reduce"
    options = []
    for orientation in _orientations(seeds, stored):
        rules = policy.rules(seeds, frame(seeds[0])[orientation[1]])
        if is_ahead:
            rules = replace(rules, holds_whole_rows=False)
        options.append(FusionGroup(seeds, orientation, nodes, taken, rules))
    return policy.split_reductions(_best(options, is_packed), is_packed)


def _seeds(
    goals: Sequence[Node],
    nodes: Sequence[Node],
    stored: Container[Node],
    taken: Container[Node],
    policy: FusionPolicy,
) -> list[Node]:
    """The last products that the first goal needs; else its first reductions; else itself."""

    def needs(node: Node) -> set[Node]:
        return {n for n in in_order(node.args, stop=stored.__contains__) if n not in stored}

    root, reachable = goals[0], reach(goals[0], stored)
    split = [node.args[0] for node in nodes if node.op == "total"]
    if root in split:  # no goal reaches its siblings, which lie behind totals of their own
        reachable += [n for n in split if n not in stored and n not in taken and n not in reachable]
    if products := {node: needs(node) for node in reachable if node.op == "matmul"}:
        for others in (reach(goal, stored) for goal in goals[1:] if goal not in taken):
            operands = {arg for product in products for arg in product.args}
            if any(node.op == "matmul" and operands & {*node.args} for node in others):
                found = {node: needs(node) for node in others if node.op == "matmul"}
                products |= {
                    node: found[node] for node in found if found[node].isdisjoint(products)
                }
        chosen: list[Node] = []
        for product in sorted(products, key=lambda node: -len(products[node])):
            kinds = {
                (node.shape, carried(node.dtype), node.detail[3:], node.args[2:], _is_narrow(node))
                for node in (product, *chosen)
            }
            if len(kinds) == 1 and not any(product in products[node] for node in chosen):
                chosen.append(product)
        most = min(
            policy.max_products, policy.max_accumulator_bytes // carried(chosen[0].dtype).itemsize
        )
        return [node for node in products if node in chosen[:most]]

    first = next((node for node in reachable if node.op == "reduce"), None)
    if first is None:  # others may want the values that an operand is rounded from
        can_share = root.op == "round" and root.args[0] in reachable and root.args[0] not in taken
        return [root.args[0] if can_share and root.args[0].is_elementwise else root]
    earlier = needs(first)
    return [
        node
        for node in nodes
        if node.op == "reduce"
        and node not in taken
        and node not in earlier
        and _reduced_axis(node) == _reduced_axis(first)
        and (node.args == first.args or not any(n.op in ("reduce", "matmul") for n in needs(node)))
    ]


def reach(goal: Node, stored: Container[Node]) -> list[Node]:
    """What remains to compute of a goal, as far back as one kernel could go."""

    def is_barrier(node: Node) -> bool:
        is_pick = node.op == "slice" and node.args[0].op == "reduce"
        can_follow = is_inlined(node) or is_pick or node.op in ("reduce", "spread", "scan")
        return node in stored or not can_follow

    return [node for node in in_order([goal], stop=is_barrier) if node not in stored]


def _is_narrow(product: Node) -> bool:
    """Whether it may have instructions of its own, which it must not lose to its company."""
    return all(format_of(x.dtype).fits_bfloat16 or x.op == "dequantize" for x in product.args[:2])


def _reduced_axis(node: Node) -> object:
    return node.args[0].shape, node.detail.axis, node.detail.block


def _orientations(seeds: Sequence[Node], stored: Mapping[Node, Layout]) -> list[tuple[int, int]]:
    """The axes of the frame that could be rows and columns, the natural pair first."""
    seed, shape = seeds[0], frame(seeds[0])
    last = len(shape) - 1
    if seed.op not in ("reduce", "repeat"):
        can_transpose = (
            seed.op == "matmul" and seed.detail.cut != "rows" and not seed.detail.is_depthwise
        )
        return [(last - 1, last), (last, last - 1)][: 1 + can_transpose]
    axis = (seed.detail if seed.op == "repeat" else seed.detail.axis) + len(shape) - seed.ndim
    other = max((i for i in range(len(shape)) if i != axis), key=lambda i: (shape[i] > 1, i))
    if seed.op == "repeat":
        return [(axis, other)]
    along_rows = other, axis
    if other < axis or shape[other] == 1 or any(n.detail.kind in SELECTIONS for n in seeds):
        return [along_rows]
    sources = in_order(seed.args, stop=stored.__contains__)
    strides = (stored[x].strides for x in sources if x in stored and x.shape == shape)
    is_across_memory = shape[other] >= 16 and any(0 < abs(s[other]) < abs(s[axis]) for s in strides)
    return [(axis, other)] if seed.detail.block or is_across_memory else [(axis, other), along_rows]


def _best(options: Sequence[FusionGroup], is_packed: bool) -> FusionGroup:
    """The natural orientation, unless the other has reductions to gain."""
    natural, transposed = options[0], options[-1]

    def reductions(group: FusionGroup) -> set[Node]:
        return {node for node in (*group.members, *group.partial) if node.op == "reduce"}

    if reductions(transposed) > reductions(natural):
        return transposed
    if is_packed or reductions(transposed) < reductions(natural) or natural.reduced:
        return natural
    is_thin = natural.domain[-1] < 16 <= natural.domain[-2]
    return (
        transposed if transposed.reduced and (is_thin or transposed.needs_whole_rows) else natural
    )
