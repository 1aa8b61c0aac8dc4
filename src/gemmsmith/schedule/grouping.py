"""Chooses the next kernel on the way to a node: its seeds, its orientation and its splits."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.states import ROUNDING, SELECTIONS
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import ReductionSplits
from gemmsmith.schedule.fusion import FusionGroup, Rules, frame, is_inlined
from gemmsmith.schedule.splitting import Slicer, for_threads

LONGEST_WHOLE_ROW = 1 << 18
"""A strip of rows this long takes 6 MiB of each thread's scratch."""

_MOST_PARTS = 64
_PARTIAL_BYTES = 16 << 20


class Extents(NamedTuple):
    """For kernels whose reductions have splits of fixed lengths, as a GPU's do.

    They only begin a reduction, unless its rows are short enough for them to hold whole.
    """

    rows: int
    columns: int
    whole_row: int = 0  # the longest that they hold, for work that returns to the columns
    reduced_row: int = 0  # the longest that they hold only to finish its reduction


class FusionPolicy(NamedTuple):
    """What a back end's kernels can take. The defaults are the CPU's.

    Nine products serve "bf16x9". More would crowd each other in L2.
    """

    is_uniform: bool = False  # no product is split, unless that was asked for
    most_products: int = 9
    most_sum_bytes: int = 72  # for each element of the result
    extents: Callable[[Sequence[Node]], Extents] | None = None  # of the kernel for some seeds
    slices: Slicer = for_threads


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
    extents = policy.extents and policy.extents(seeds)
    options = []
    for last_two in _orientations(seeds, stored):
        columns = frame(seeds[0])[last_two[1]]
        rules = Rules(taken, returns_to_columns=not is_ahead and columns <= LONGEST_WHOLE_ROW)
        if extents:
            rules = replace(rules, follows_reductions=columns <= extents.whole_row, scans=False)
        options.append(FusionGroup.grown(seeds, last_two, nodes, rules))
    cluster = _best(options, is_packed)

    def regrown(rules: Rules) -> FusionGroup:
        return FusionGroup.grown(seeds, (cluster.order[-2], cluster.order[-1]), nodes, rules)

    if extents:
        is_long = cluster.domain[-1] > extents.reduced_row
        if cluster.reduced and is_long and not cluster.needs_whole_rows:
            cluster = regrown(replace(cluster.rules, follows_reductions=False))
        return cluster, ReductionSplits(extents.rows, None if cluster.reduced else extents.columns)

    stretch = None if cluster.needs_whole_rows else _column_stretch(cluster, is_packed)
    if stretch:
        cluster = regrown(replace(cluster.rules, follows_reductions=False))
    elif cluster.needs_whole_rows and _is_one_long_strip(cluster, seeds[0]):
        cluster = regrown(replace(cluster.rules, reduces=False))
    return cluster, ReductionSplits(_row_stretch(cluster), stretch)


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
        most = min(policy.most_products, policy.most_sum_bytes // carried(chosen[0].dtype).itemsize)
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

    def reductions(cluster: FusionGroup) -> set[Node]:
        return {node for node in (*cluster.members, *cluster.partial) if node.op == "reduce"}

    if reductions(transposed) > reductions(natural):
        return transposed
    if is_packed or reductions(transposed) < reductions(natural) or natural.reduced:
        return natural
    is_thin = natural.domain[-1] < 16 <= natural.domain[-2]
    return (
        transposed if transposed.reduced and (is_thin or transposed.needs_whole_rows) else natural
    )


def _is_one_long_strip(cluster: FusionGroup, seed: Node) -> bool:
    """A few long rows are better multiplied by all threads, and then reduced by one."""
    *rows, columns = cluster.domain
    depth = seed.args[0].shape[-1] if seed.op == "matmul" else 0
    return math.prod(rows) <= 6 and columns * depth >= 1 << 20


def _column_stretch(cluster: FusionGroup, is_packed: bool) -> int | None:
    """With few rows, threads have to share each row's reductions."""
    details = [node.detail for node in cluster.reduced if node.op == "reduce"]
    if not details or any(detail.block for detail in details):
        return None
    *outer, columns = cluster.domain
    rows, kept = max(math.prod(outer), 1), max(detail.size for detail in details)
    parts = min(4096 // rows, _MOST_PARTS, _PARTIAL_BYTES // (16 * rows * kept))
    if is_packed and any(detail.kind in ROUNDING for detail in details):
        parts = 8  # whatever the number of rows, so that a row's bits do not depend on it
    return _stretch(columns, parts, max(4096, 64 * kept), 512)


def _row_stretch(cluster: FusionGroup) -> int | None:
    if not (down := cluster.down_columns):
        return None
    if block := down[0].detail.block:
        return int(block)
    state_bytes = max(sum(8 * node.size for node in down), 1)
    parts = min(_MOST_PARTS, _PARTIAL_BYTES // state_bytes)
    return _stretch(cluster.domain[-2], parts, 256, 24) or cluster.domain[-2]


def _stretch(length: int, most_parts: int, shortest: int, unit: int) -> int | None:
    """The length of equal parts, in units that every tile divides. None for a single part."""
    parts = min(most_parts, length // shortest)
    return -(-length // (parts * unit)) * unit if parts > 1 else None
