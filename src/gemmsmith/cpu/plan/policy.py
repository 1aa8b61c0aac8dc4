"""The CPU's fusion policy: what one kernel can take, and how threads share a reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from gemmsmith.graph.nodes import Node
from gemmsmith.graph.states import ROUNDING
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.schedule.convolutions import MAX_COPIED
from gemmsmith.schedule.fusion.group import FusionGroup, FusionRules
from gemmsmith.schedule.fusion.policy import FusionPolicy
from gemmsmith.schedule.global_scales import fold_global_scales
from gemmsmith.schedule.split_k import even_slices

_LONGEST_WHOLE_ROW = 1 << 18
"""A strip of rows this long takes 6 MiB of each thread's scratch."""

_WIDEST_HEAD = 2048
"""Threads share a product by whole heads."""

_FEW_ROWS = 64
_LARGEST_PROLOGUE = 1 << 17
"""Every thread repeats it, so it must be work that one thread would have done alone."""

_SMALLEST_PREPARED_WEIGHT = 1 << 14
"""A smaller product is not worth compiling anew for each thing that comes before it."""

_LEAST_COPIED = 1 << 16
_MAX_SPLITS = 64
_MAX_PARTIAL_BYTES = 16 << 20


def fusion_policy(is_uniform: bool) -> FusionPolicy:
    """If `is_uniform`, K is split only where the caller asked for that."""
    return FusionPolicy(
        rewrite=fold_global_scales,
        k_slices=partial(even_slices, may_choose=not is_uniform),
        max_products=9,  # enough for "bf16x9"; more would crowd each other out of L2
        max_accumulator_bytes=72,
        rules=_rules,
        channel_unit=_channel_unit,
        direct_groups=(1, 2, 4, 8, 16, 32),
        takes_heads=_takes_heads,
        is_prologue=lambda *kernels: not is_uniform and _is_prologue(*kernels),
        split_reductions=_split_reductions,
    )


def _rules(seeds: Sequence[Node], columns: int) -> FusionRules:
    return FusionRules(holds_whole_rows=columns <= _LONGEST_WHOLE_ROW, sums_products=True)


def _channel_unit(conv: Node) -> int:
    """With channels first, a weight gradient would transpose each pixel once for every tap.

    A small image is left as it is, since its copies would be most of the call's workspace.
    """
    _, inputs, *taps = conv.shape
    fits = _LEAST_COPIED <= max(image.size for image in conv.args[:2]) <= MAX_COPIED
    return int(conv.detail.kind == "weight" and inputs >= 16 and math.prod(taps) >= 4 and fits)


def _takes_heads(parts: Sequence[Node], is_packed: bool) -> bool:
    """A part of under 16 columns would leave most of the lanes of its vectors idle."""
    columns, is_small = parts[0].detail.columns, not is_packed and parts[0].size <= 1 << 12
    is_wide = all(part.shape[-1] >= 16 for part in parts) or is_packed or is_small
    return bool(columns.in_epilogue and columns.head_width <= _WIDEST_HEAD and is_wide)


def _is_prologue(kernel: Problem, product: Problem) -> bool:
    """It then costs no launch, and no thread waits for another's cache."""
    weight, rows = product.columns * product.depth, product.matrices * product.rows
    if rows > _FEW_ROWS or weight < max(
        _SMALLEST_PREPARED_WEIGHT, 16 * kernel.columns * kernel.depth
    ):
        return False
    unfolds = any(view.windows for x in (kernel, product) for view in x.operands)
    return math.prod(kernel.shape) * max(kernel.depth // 8, 1) <= _LARGEST_PROLOGUE and not unfolds


def _split_reductions(group: FusionGroup, is_packed: bool) -> tuple[FusionGroup, ReductionSplits]:
    columns = None if group.needs_whole_rows else _columns_per_split(group, is_packed)
    if columns:
        group = group.regrown(finishes_rows=False)
    elif group.needs_whole_rows and _is_one_long_strip(group):
        group = group.regrown(reduces=False)
    return group, ReductionSplits(_rows_per_split(group), columns)


def _is_one_long_strip(group: FusionGroup) -> bool:
    """A few long rows are better multiplied by all threads, and then reduced by one."""
    (*rows, columns), seed = group.domain, group.seeds[0]
    depth = seed.args[0].shape[-1] if seed.op == "matmul" else 0
    return math.prod(rows) <= 6 and columns * depth >= 1 << 20


def _columns_per_split(group: FusionGroup, is_packed: bool) -> int | None:
    """With few rows, threads have to share each row's reductions."""
    details = [node.detail for node in group.reduced if node.op == "reduce"]
    if not details or any(detail.block for detail in details):
        return None
    *outer, columns = group.domain
    rows, kept = max(math.prod(outer), 1), max(detail.size for detail in details)
    splits = min(4096 // rows, _MAX_SPLITS, _MAX_PARTIAL_BYTES // (16 * rows * kept))
    if is_packed and any(detail.kind in ROUNDING for detail in details):
        splits = 8  # whatever the number of rows, so that a row's bits do not depend on it
    return _split_length(columns, splits, shortest=max(4096, 64 * kept), unit=512)


def _rows_per_split(group: FusionGroup) -> int | None:
    if not (reductions := group.column_reductions):
        return None
    if block := reductions[0].detail.block:
        return int(block)
    rows, state_bytes = group.domain[-2], max(sum(8 * node.size for node in reductions), 1)
    splits = min(_MAX_SPLITS, _MAX_PARTIAL_BYTES // state_bytes)
    return _split_length(rows, splits, shortest=256, unit=24) or rows


def _split_length(length: int, max_splits: int, shortest: int, unit: int) -> int | None:
    """The length of equal splits, in units that every tile divides. None for a single split."""
    splits = min(max_splits, length // shortest)
    return -(-length // (splits * unit)) * unit if splits > 1 else None
