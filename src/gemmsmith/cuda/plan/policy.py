"""The GPU's fusion policy: what one kernel can take, and when K is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial

from gemmsmith.backend.requests import Request
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, WARP_ROWS
from gemmsmith.cuda.plan import ampere, atoms, chains, costs, crowded, heads, splits
from gemmsmith.cuda.plan.costs import Workload
from gemmsmith.cuda.plan.images import channel_unit
from gemmsmith.cuda.plan.scales import scale_results
from gemmsmith.cuda.plan.splits import Extents, Runs
from gemmsmith.cuda.plan.tcgen05 import lower_algorithms
from gemmsmith.cuda.targets import LARGEST_CLUSTER, Target
from gemmsmith.graph import coding, dtypes, tapes
from gemmsmith.graph.elementwise import combine, convert
from gemmsmith.graph.nodes import Node, constant, in_order, node, numbers_of, with_args
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.graph.states import ROUNDING
from gemmsmith.kernel.operators import APPROXIMATE, UNBOUNDED
from gemmsmith.kernel.problem import ReductionSplits
from gemmsmith.schedule.fusion.group import FusionGroup, FusionRules
from gemmsmith.schedule.fusion.heads import whole_of
from gemmsmith.schedule.fusion.policy import FusionPolicy, Splitter
from gemmsmith.schedule.selections import lower_selections
from gemmsmith.schedule.split_k import even_slices

_SMALL_WEIGHT = 1 << 20
"""Up to this size of B, a few blocks that hold whole rows are faster than a second kernel."""


_CHEAP_STAGES, _HELD_IN_L2 = 4, 1 << 23
"""A product of so few stages, and more values, is faster to repeat than to read from memory."""

_WORTH_MAPS = 1 << 27
"""In a list, a product of fewer multiply-adds takes less time than its tensor maps."""

_LEAST_CHUNK_ROWS = 512
"""Each chunk reads all of B. With fewer rows, that would take longer than multiplying."""


def fusion_policy(target: Target, request: Request) -> FusionPolicy:
    """With a packed operand, no sum's order may depend on the number of rows.

    K is split unasked unless there is one, or the kernels must be uniform.
    """
    is_uniform, has_packed = request.limits.is_uniform, bool(request.packed)
    kinds = {x.detail.kind for x in in_order(request.graph.results) if x.op == "reduce"}
    reduces, ignores_rows = bool(kinds), has_packed and not kinds.isdisjoint(ROUNDING)

    def extents(seeds: Sequence[Node]) -> Extents:
        return _extents(seeds, match_of(seeds), target, is_uniform, has_packed)

    def k_slices(product: Node, is_packed: bool) -> Sequence[int]:
        may_choose = not (is_uniform or is_packed or has_packed)
        if (match := match_of([product])) is None:
            return even_slices(product, is_packed, may_choose)
        *batch, rows, columns = product.shape
        depth, stage = product.args[0].shape[-1], match.atom.depth
        steps, count = -(-depth // stage), product.detail.split_k
        if count is None and may_choose:
            sizes = math.prod(batch), *map(costs.in_whole_tiles, (rows, columns)), steps
            count = tapes.decided(_best_split, *sizes, match, target)
        each = -(-steps // (count or 1)) * stage
        return [*(each * i for i in range(1, -(-depth // each))), depth]

    def match_of(seeds: Sequence[Node]) -> atoms.Match | None:
        """The `wgmma` that serves all these products."""
        if seeds[0].op != "matmul":
            return None
        first, *others = (atoms.of_node(whole_of(seed), target) for seed in seeds)
        if is_uniform and (reduces or not _suits_list(seeds, first)):
            return None
        return first if all(other == first for other in others) else None

    def rules(seeds: Sequence[Node], columns: int) -> FusionRules:
        match = match_of(seeds)
        return FusionRules(
            reduces=match is None or _can_reduce(seeds, match, ignores_rows),
            scans=False,
            finishes_rows=columns <= extents(seeds).whole_row,
            groups_start_splits=match is not None and seeds[0].detail.cut == "rows",
            keeps_several=False,
            adopts_groups=match is None,
            recomputes=match is not None and _is_cheap(seeds, match),
            sums_products=match is not None and _can_sum(seeds, match, target),
        )

    def split_reductions(group: FusionGroup, _: bool) -> tuple[FusionGroup, ReductionSplits]:
        return splits.split_reductions(group, extents(group.seeds), has_packed)

    def takes_pairs(product: Node) -> bool:
        match = match_of([product])
        return match is not None and match.atom.splits

    def splitter(product: Node) -> Splitter:
        if target.architecture.has_tcgen05 and product.detail.algorithm == "tf32x3":
            return "copies" if product.op == "matmul" and product.detail.cut != "depth" else "loads"
        return "main loop" if takes_pairs(product) else "loads"

    def takes_heads(parts: Sequence[Node], _: bool) -> bool:
        return not is_uniform and heads.are_worthwhile(parts, match_of(parts), target, has_packed)

    return FusionPolicy(
        rewrite=lambda roots: _approximate_narrow_results(scale_results(lower_algorithms(roots))),
        k_slices=k_slices,
        max_products=4,
        max_accumulator_bytes=16,  # a thread's accumulators then take at most 128 registers
        rules=rules,
        takes_heads=takes_heads,
        takes_pairs=takes_pairs,
        splitter=splitter,
        joins_sections=heads.may_join,
        split_reductions=split_reductions,
        channel_unit=lambda x: channel_unit(x, target.architecture),
        lower_selections=lower_selections,
        has_guards=True,
        chunk_rows=None if is_uniform or has_packed else partial(_chunk_rows, target),
        chain_tiling=lambda x: None if is_uniform else chains.chain_tiling(x, target, has_packed),
    )


def _chunk_rows(target: Target, columns: int, most: int) -> int:
    """The most rows for each wave of large tiles. A chunk's launches cost a part of a wave."""
    tile, across = 2 * SLAB_ROWS, -(-columns // costs.WIDEST)
    at_once = target.room_for(1) or 128  # only a device that has clusters is asked
    options = range(_LEAST_CHUNK_ROWS, max(most, _LEAST_CHUNK_ROWS) + 1, tile)
    return max(options, key=lambda rows: rows / (-(-rows // tile * across // at_once) + 0.2))


def _suits_list(seeds: Sequence[Node], match: atoms.Match | None) -> bool:
    """The kernel for lists has no clusters, no groups, and no registers to promote with."""
    is_plain = not any(x.detail.cut or x.detail.split_k for x in seeds)
    is_large = seeds[0].size * seeds[0].args[0].shape[-1] >= _WORTH_MAPS
    unfolds = any(x.op == "patches" for seed in seeds for x in seed.args)
    return match is not None and not match.atom.period and is_plain and is_large and not unfolds


def _can_reduce(seeds: Sequence[Node], match: atoms.Match, ignores_rows: bool) -> bool:
    if match.atom.scales:
        return costs.widest(len(seeds), has_scales=True) >= costs.SPLIT_COLUMNS
    return not match.atom.codes or crowded.reduces_decoded(seeds, match.must_swap, ignores_rows)


def _can_sum(seeds: Sequence[Node], match: atoms.Match, target: Target) -> bool:
    """Scales that come last, and transposing, need each product's own sums."""
    return target.architecture.has_wgmma and not (match.atom.codes or _has_scales(seeds))


def _is_cheap(seeds: Sequence[Node], match: atoms.Match) -> bool:
    stages = sum(-(-x.args[0].shape[-1] // match.atom.depth) for x in seeds)
    return not match.atom.period and stages <= _CHEAP_STAGES and seeds[0].size > _HELD_IN_L2


def _has_scales(seeds: Sequence[Node]) -> bool:
    return any(coding.is_quantized(x) for seed in seeds for x in seed.args)


def _extents(
    seeds: Sequence[Node],
    match: atoms.Match | None,
    target: Target,
    is_uniform: bool,
    is_packed: bool,
) -> Extents:
    first = seeds[0]
    if match is None:
        return ampere.extents(first, is_uniform)
    widest = costs.widest(len(seeds) + bool(match.atom.period), bool(match.atom.scales))
    widest = max(widest, costs.SPLIT_COLUMNS * bool(match.atom.period))
    largest = max(size for size in range(1, LARGEST_CLUSTER + 1) if target.room_for(size))
    shape = first.shape[-1:] if is_packed else first.shape  # the rows must then change nothing
    keeps_all_busy = math.prod(shape) >= SLAB_ROWS * widest * target.room_for(1) // 4
    is_small = max(shape[-2:]) * first.args[0].shape[-1] <= _SMALL_WEIGHT
    held = costs.SPLIT_COLUMNS if match.atom.period and _has_scales(seeds) else widest
    held = widest if match.atom.codes else held
    # A step of decoding would need another cluster for every 32 keys that it adds.
    is_decoding = first.args[1].ndim > 2 and not is_packed and first.shape[-2] < WARP_ROWS
    longest = held * (1 if is_decoding else largest) if keeps_all_busy or is_small else 0
    units = (crowded.SQUARE,) if match.atom.codes else (widest, costs.SPLIT_COLUMNS)
    runs = Runs(2 * SLAB_ROWS, target.room_for(1), units)
    return Extents(WARP_ROWS, costs.SPLIT_COLUMNS, longest, held, runs, True, True)


@lru_cache(maxsize=1024)
def _best_split(
    matrices: int, rows: int, columns: int, steps: int, match: atoms.Match, target: Target
) -> int:
    """The number of slices of K that the cost model finds fastest for this shape."""
    fill = target.room_for(1) / (matrices * -(-rows // 128) * -(-columns // costs.WIDEST))
    if fill < 0.5 or steps < 8:
        return 1

    def seconds(count: int) -> float:
        passes, size = ((1, -(-steps // count)),), matrices * rows * columns
        work = Workload(
            matrices * count,
            rows,
            columns,
            passes,
            epilogue_bytes=2 + 2 * (count > 1),
            is_split=count > 1,
        )
        works = (
            work._replace(unit=16),
            work._replace(rows=columns, columns=rows, unit=16, scattered=1),
        )
        possible = [works[match.must_swap]] if match.atom.codes or match.atom.splits else works
        atomic = (x.multiplied_by(match.atom) for x in possible)
        least = min(costs.seconds(x, y, target) for x in atomic for y in costs.tilings(x, target))
        return least + (count > 1) * costs.merge_seconds(size * count)

    counts = {1, 2, 3, 4, 6, 8, *(int(fill / share) for share in (1, 2, 4))}
    return min(sorted(count for count in counts if 1 <= count <= steps // 4), key=seconds)


def _approximate_narrow_results(roots: Sequence[Node]) -> list[Node]:
    """Use the hardware's approximate functions for values that only reach narrow floats."""
    precise = set(in_order(x for x in roots if not dtypes.is_narrow(x.dtype)))
    rebuilt: dict[Node, Node] = {}
    for old in in_order(roots):
        new = with_args(old, [rebuilt[arg] for arg in old.args])
        is_single = dtypes.carried(old.dtype) == dtypes.FLOAT32
        is_quick = old.op in OPERATIONS and OPERATIONS[old.op].approximate
        if is_quick and is_single and old not in precise:
            new = node(new.op, new.args, new.shape, new.dtype, APPROXIMATE)
        elif _undoes_a_bound(new):
            new = node(new.args[2].op, new.args[2].args, new.shape, new.dtype, UNBOUNDED)
        elif _is_mean_of_narrower_floats(new):  # float64 would wait for the tensor cores
            single = [
                convert(new.args[0], dtypes.FLOAT32),
                constant(numbers_of(new.args[1])[0], dtypes.FLOAT32),
            ]
            new = convert(combine("divide", single, dtypes.FLOAT32), new.dtype)
        rebuilt[old] = new
    return [rebuilt[root] for root in roots]


def _undoes_a_bound(x: Node) -> bool:
    """Whether it is `where(z == -inf, nan, f(z))`, as PyTorch's gated activations are traced."""
    if x.op != "where" or x.args[2].detail != APPROXIMATE:
        return False
    if not OPERATIONS[x.args[2].op].approximate_gate:
        return False
    test, fill, (z,) = *x.args[:2], x.args[2].args
    is_test = test.op == "equal" and test.args == (z, constant(-math.inf, z.dtype))
    return is_test and fill is constant(math.nan, x.dtype)


def _is_mean_of_narrower_floats(x: Node) -> bool:
    """Whether it divides a float64 sum of narrower floats. Only a mean does, which rounds it."""
    if (
        x.op != "divide"
        or x.args[0].op != "reduce"
        or x.args[1].op != "constant"
        or x.args[1].shape
    ):
        return False
    return x.args[0].detail.kind == "sum" and x.args[0].args[0].dtype.itemsize < x.dtype.itemsize
