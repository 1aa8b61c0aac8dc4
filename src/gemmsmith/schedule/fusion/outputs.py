"""Decides which members of a fusion group its kernel stores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gemmsmith.graph.nodes import Node
from gemmsmith.schedule.fusion.group import FusionGroup, is_inlined


def outputs_of(group: FusionGroup, goals: Sequence[Node], largest_result: int) -> list[Node]:
    """The members that are goals, or that a later kernel reads.

    If every result of the call is smaller than the group's domain, as when only reductions are
    returned, a later kernel computes the product again rather than have it stored. So it does
    after a reduction, if the rules find that cheaper.
    """
    later = group.downstream - group.members.keys() - group.partial.keys()
    size = math.prod(group.domain)
    operands = (arg for node in later if node.op == "matmul" for arg in node.args)
    is_cheaper = largest_result < size or (
        group.rules.recomputes and (group.partial or group.reduced)
    )
    if is_cheaper and not any(x in group.downstream and x.size >= size for x in operands):
        outputs = _needed(group, goals, later, recompute=True)
        if outputs or group.partial:  # otherwise the kernel would make no progress
            return outputs
    return _needed(group, goals, later, recompute=False)


def _needed(
    group: FusionGroup, goals: Sequence[Node], later: set[Node], recompute: bool
) -> list[Node]:
    """With `recompute`, leave out the full-width members that their readers can compute again."""
    stored, recomputed = set(goals), set[Node]()
    for node in (*later, *reversed(group.members)):
        if node in later or (node in recomputed and node not in stored):
            can_recompute = recompute and (is_inlined(node) or node.op == "reduce")
            for arg in group.members.keys() & node.args:
                (recomputed if can_recompute and group.is_wide(arg) else stored).add(arg)
    for node in reversed(group.members):
        if node.op == "axes" and node in stored:  # a view of its source will do
            stored.add(node.args[0])
    return [node for node in group.members if node in stored and node.op != "axes"]
