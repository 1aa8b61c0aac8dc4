"""Chooses the next kernel on the way to a node: its seeds, its orientation and its splits."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.nodes import VIEWS, Node, in_order
from gemmsmith.graph.states import SELECTIONS
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import ReductionSplits
from gemmsmith.schedule.fusion import heads
from gemmsmith.schedule.fusion.group import FusionGroup, frame, is_inlined
from gemmsmith.schedule.fusion.policy import FusionPolicy

_MOST_TWINS = 3


def next_group(
    goals: Sequence[Node],
    stored: Mapping[Node, Layout],
    taken: Container[Node],
    packed: Container[Node],
    policy: FusionPolicy,
) -> tuple[FusionGroup, ReductionSplits]:
    """A group that brings the first goal nearer, and may serve the others too.

    What is `stored` needs no kernel, and what is `taken` belongs to another.
    """
    nodes = _remaining(goals, stored)
    seeds = _seeds(goals, nodes, stored, taken, policy)
    is_packed = any(seed.op == "matmul" and seed.args[1] in packed for seed in seeds)
    if heads.has_heads(seeds[0]):  # a head's reductions are never split
        rules = replace(heads.RULES, sums_products=policy.rules(seeds, 0).sums_products)
        group = FusionGroup(seeds, _orientations(seeds, stored)[0], nodes, taken, rules)
        return group, policy.split_reductions(group.regrown(reduces=False), is_packed)[1]
    # A reduction that only feeds another kernel leaves the full-width work to that kernel.
    only_reduces = goals[0].op == seeds[0].op == "reduce"
    options = []
    for orientation in _orientations(seeds, stored):
        rules = policy.rules(seeds, frame(seeds[0])[orientation[1]])
        if only_reduces:
            rules = replace(rules, holds_whole_rows=False)
        options.append(FusionGroup(seeds, orientation, nodes, taken, rules))
    return policy.split_reductions(_best(options, is_packed), is_packed)


def fusable_into(goal: Node, stored: Container[Node]) -> list[Node]:
    """What remains to compute of a goal, as far back as one kernel could go."""

    def is_barrier(node: Node) -> bool:
        is_pick = node.op == "slice" and node.args[0].op == "reduce"
        can_follow = is_inlined(node) or is_pick or node.op in ("reduce", "spread", "scan")
        return node in stored or not can_follow

    return [node for node in in_order([goal], stop=is_barrier) if node not in stored]


def _remaining(goals: Sequence[Node], stored: Container[Node]) -> list[Node]:
    """The goals and all that they need, in order, without what is in memory."""
    return [node for node in in_order(goals, stop=stored.__contains__) if node not in stored]


def _seeds(
    goals: Sequence[Node],
    nodes: Sequence[Node],
    stored: Mapping[Node, Layout],
    taken: Container[Node],
    policy: FusionPolicy,
) -> list[Node]:
    """The last products that the first goal needs; else its first reductions; else itself."""
    goal, fusable = goals[0], fusable_into(goals[0], stored)
    split = [_beneath_views(node.args[0]) for node in nodes if node.op == "total"]
    if goal in split:  # other split products can share its kernel, though their totals hide them
        fusable += [n for n in split if n not in stored and n not in taken and n not in fusable]
    if needs := _products(fusable, stored):
        wholes = set(map(heads.whole_of, needs))  # the policy has only been asked about these heads
        for others in (fusable_into(other, stored) for other in goals[1:] if other not in taken):
            operands = {arg for product in needs for arg in product.args}
            if any(node.op == "matmul" and operands & {*node.args} for node in others):
                found = _products(others, stored)  # they share an operand, so read it only once
                known = (x for x in found if not heads.has_heads(x) or heads.whole_of(x) in wholes)
                needs |= {node: found[node] for node in known if found[node].isdisjoint(needs)}
        return _compatible_products(needs, policy)
    if first := next((node for node in fusable if node.op == "reduce"), None):
        return _compatible_reductions(first, [n for n in nodes if n not in taken], stored)
    # Start before a rounding, since other goals may want the unrounded values too.
    can_share = goal.op == "round" and goal.args[0] in fusable and goal.args[0] not in taken
    if can_share and goal.args[0].is_elementwise:
        return [goal.args[0]]
    twins = (x for x in dict.fromkeys(goals) if x not in taken and _are_twins(goal, x, stored))
    return [goal, *islice(twins, _MOST_TWINS)]


def _beneath_views(x: Node) -> Node:
    while x.op in (*VIEWS, "total"):
        (x,) = x.args
    return x


def _are_twins(goal: Node, other: Node, stored: Mapping[Node, Layout]) -> bool:
    """Whether two goals are made from the same arrays, as two pieces of one result may be."""

    def sources(copy: Node) -> set[Node | int]:
        read = in_order([copy], stop=lambda x: x in stored or not is_inlined(x))
        found = {_beneath_views(x) for x in read if x in stored or not is_inlined(x)}
        return {stored[x].buffer if x in stored else x for x in found if x.op != "constant"}

    if other is goal or other in stored or other.shape != goal.shape:
        return False
    if not all(x.op == "cast" and x.dtype == x.args[0].dtype for x in (goal, other)):
        return False
    is_plain = all(x.op not in ("reduce", "matmul", "scan") for x in fusable_into(other, stored))
    return is_plain and sources(other) == sources(goal) != set()


def _products(nodes: Sequence[Node], stored: Container[Node]) -> dict[Node, set[Node]]:
    """The products among these nodes, each with all that must be computed before it."""
    return {node: set(_remaining(node.args, stored)) for node in nodes if node.op == "matmul"}


def _compatible_products(needs: Mapping[Node, set[Node]], policy: FusionPolicy) -> list[Node]:
    """The latest product, and those like it that it does not depend on, as many as fit."""
    chosen: list[Node] = []
    for product in sorted(needs, key=lambda node: -len(needs[node])):
        if all(_kind(product) == _kind(node) and product not in needs[node] for node in chosen):
            chosen.append(product)
    fitting = policy.max_accumulator_bytes // carried(chosen[0].dtype).itemsize
    if heads.has_heads(chosen[0]):  # the parts of a head are one accumulator
        wholes = [*dict.fromkeys(map(heads.whole_of, chosen))][: min(policy.max_products, fitting)]
        return [node for node in needs if node in chosen and heads.whole_of(node) in wholes]
    return [node for node in needs if node in chosen[: min(policy.max_products, fitting)]]


def _kind(product: Node) -> object:
    """What products must have in common to share a main loop.

    Narrow operands may have instructions of their own, which wide company would rule out.
    """
    operands, ends, how = product.args[:2], product.args[2:], product.detail
    is_narrow = all(format_of(x.dtype).fits_bfloat16 or x.op == "dequantize" for x in operands)
    start, step, width, _ = how.columns if heads.has_heads(product) else (0, 0, 1, False)
    section = start // width, step, width
    return (
        product.shape,
        carried(product.dtype),
        how.cut,
        (how.is_depthwise, how.is_distance, bool(how.turn)),
        ends,
        is_narrow,
        section,
    )


def _compatible_reductions(
    first: Node, nodes: Sequence[Node], stored: Container[Node]
) -> list[Node]:
    """The reductions along the same axis as `first` that need no other kernel before them."""

    def is_ready(node: Node) -> bool:
        needed = _remaining(node.args, stored)
        return not any(n.op == "reduce" or (n.op == "matmul" and n not in earlier) for n in needed)

    earlier = set(_remaining(first.args, stored))
    return [
        node
        for node in nodes
        if node.op == "reduce"
        and node not in earlier
        and _reduced_axis(node) == _reduced_axis(first)
        and (node.args == first.args or is_ready(node))
    ]


def _reduced_axis(node: Node) -> object:
    return node.args[0].shape, node.detail.axis, node.detail.block


def _orientations(seeds: Sequence[Node], stored: Mapping[Node, Layout]) -> list[tuple[int, int]]:
    """The axes of the frame that could be rows and columns, the natural pair first."""
    seed, shape = seeds[0], frame(seeds[0])
    last = len(shape) - 1
    if seed.op not in ("reduce", "repeat"):
        is_fixed = seed.op != "matmul" or seed.detail.cut == "rows" or seed.detail.is_depthwise
        return [(last - 1, last)] if is_fixed else [(last - 1, last), (last, last - 1)]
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
    """The natural orientation, unless the transposed one fuses more reductions or suits them."""
    natural, transposed = options[0], options[-1]

    def reductions(group: FusionGroup) -> set[Node]:
        return {node for node in (*group.members, *group.partial) if node.op == "reduce"}

    if reductions(transposed) > reductions(natural):
        return transposed
    if is_packed or reductions(transposed) < reductions(natural) or natural.reduced:
        return natural
    is_thin = natural.domain[-1] < 16 <= natural.domain[-2]
    gains = transposed.reduced and (is_thin or transposed.needs_whole_rows)
    return transposed if gains else natural
