"""Pass: turns the products that read a middle into chains, if the back end takes them all."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Node, substituted, with_args
from gemmsmith.kernel.chains import ChainSizes, ChainTiling
from gemmsmith.schedule.chains import masks, merging, statistics
from gemmsmith.schedule.chains.coordinates import narrowed
from gemmsmith.schedule.chains.epilogues import absorb_epilogues
from gemmsmith.schedule.chains.frames import Frame, Misaligned, SecondProduct
from gemmsmith.schedule.chains.lowering import Chain
from gemmsmith.schedule.chains.middles import Middle, find_middles
from gemmsmith.schedule.chains.rebuilding import rearranged, replaced
from gemmsmith.schedule.chains.reshapes import drop_reshapes
from gemmsmith.schedule.chains.statistics import Weights
from gemmsmith.schedule.fusion.policy import FusionPolicy

_FEWEST_KEYS = 32
_STAYS_IN_CACHE = 1 << 16  # elements of a middle
_CHEAPER_THAN_MEMORY = 128  # multiply-adds, against writing an element and reading it back
_MOST_PRODUCTS = 2  # on each side of one chain


class _Candidate(NamedTuple):
    frame: Frame
    products: tuple[SecondProduct, ...]
    weights: tuple[Weights, ...]


def fuse_chains(roots: Sequence[Node], packed: Container[Node], policy: FusionPolicy) -> list[Node]:
    """A product can be in only one chain, so those with reductions and the largest choose first."""
    roots = drop_reshapes(roots, packed)
    middles, levels = find_middles(roots, packed, lambda x: not x.is_delicate)
    replacements: dict[Node, Node] = {}
    taken: set[Node] = set()
    for middle in sorted(middles, key=lambda x: (not x.reductions, -math.prod(x.shape))):
        products = {*middle.firsts, *middle.seconds}
        if taken.isdisjoint(products) and (found := _chains_of(middle, levels, policy)):
            replacements |= found
            taken |= products
    return absorb_epilogues(replaced(roots, replacements)) if replacements else list(roots)


def _chains_of(
    middle: Middle, levels: Mapping[Node, int], policy: FusionPolicy
) -> dict[Node, Node]:
    """What takes the place of the middle's readers. Nothing, unless it then needs no memory."""
    try:
        candidates = list(_candidates(middle, levels, policy))
    except Misaligned:
        return {}
    tilings = [_tiling(candidate, policy) for candidate in candidates]
    served = {x for each in candidates for weights in each.weights for x in weights.statistics}
    # Other kernels compute the middle once more, for the reductions that no chain serves.
    is_long = all(x.frame.shape[-1] >= 8 * middle.depth for x in candidates)
    is_cheap = is_long and middle.depth * len(candidates) <= _CHEAPER_THAN_MEMORY
    if not all(tilings) or not (is_cheap or served.issuperset(middle.reductions)):
        return {}
    found: dict[Node, Node] = {}
    for candidate, tiling in zip(candidates, tilings, strict=True):
        assert tiling is not None
        if math.prod(middle.shape) > tiling.most_crossed and not found:
            found = _uncrossed(middle, [x for x in middle.reductions if x not in served])
        found = _fused(candidate, tiling, policy) | found
    return found


def _uncrossed(middle: Middle, reductions: Sequence[Node]) -> dict[Node, Node]:
    """If they go both ways, those down the columns get a transposed middle of their own."""
    *batch, rows, keys = range(len(middle.shape))
    try:
        frame = Frame(middle, [*batch, keys, rows])
    except Misaligned:
        return {}
    down = [x for x in reductions if frame.reduced_axis(x) == frame.keys]
    if all(frame.reduced_axis(x) != frame.rows for x in reductions):
        return {}
    turned = (frame.reduction(x) for x in down)
    return {
        x: rearranged(
            with_args(y, substituted(y.args, frame.sources, lambda _: False)),
            frame.axes_of_reduction(x),
        )
        for x, y in zip(down, turned, strict=True)
    }


def _candidates(
    middle: Middle, levels: Mapping[Node, int], policy: FusionPolicy
) -> Iterator[_Candidate]:
    """One for each second product, but for pairs that can share their first products."""
    by_keys: dict[bool, list[Node]] = defaultdict(list)
    *batch, rows, keys = range(len(middle.shape))
    natural = Frame(middle, [*batch, rows, keys])
    for y in middle.seconds:
        by_keys[natural.second(y).over_rows].append(y)
    for is_transposed, seconds in by_keys.items():
        order = [*batch, keys, rows] if is_transposed else [*batch, rows, keys]
        frame = _with_more_rows(middle, order, seconds)
        frame = frame or (Frame(middle, order) if is_transposed else natural)
        waiting = None
        for product in map(frame.second, seconds):
            weights = statistics.weights_of(frame, product, levels)
            single = _Candidate(frame, (product,), (weights,))
            if weights.statistics:
                yield single
            elif waiting and (pair := _paired(waiting, single, levels)) and _tiling(pair, policy):
                yield pair
                waiting = None
            else:
                yield from filter(None, [waiting])
                waiting = single
        yield from filter(None, [waiting])


def _with_more_rows(middle: Middle, order: list[int], seconds: Sequence[Node]) -> Frame | None:
    """In place of a single row, an axis of the batch along which the keys' operands are shared."""
    *batch, rows, keys = order
    for axis in reversed(batch) if middle.shape[rows] == 1 else ():
        if middle.shape[axis] > 1:
            try:
                frame = Frame(middle, [*(rows if i == axis else i for i in batch), axis, keys])
                list(map(frame.second, seconds))
            except Misaligned:
                continue
            return frame
    return None


def _paired(x: _Candidate, y: _Candidate, levels: Mapping[Node, int]) -> _Candidate | None:
    """Both at once, if neither needs the other's result."""
    is_alike = levels[x.products[0].original] == levels[y.products[0].original]
    return _Candidate(x.frame, x.products + y.products, x.weights + y.weights) if is_alike else None


def _firsts(candidate: _Candidate) -> list[Node]:
    frame, tiles = candidate.frame, [weights.tile for weights in candidate.weights]
    return [x for x in frame.work_for(tiles) if x in frame.firsts]


def _sizes(candidate: _Candidate) -> ChainSizes:
    (frame, products, weights), firsts = candidate, _firsts(candidate)
    summed = [*firsts, *(x.original for x in products), *(x.tile for x in weights if x.is_online)]
    operands = [arg for x in firsts for arg in x.args]
    operands += [operand for x in products for operand in (x.weights, x.b)]
    return ChainSizes(
        frame.shape,
        max((carried(x.dtype) for x in summed), key=lambda dtype: dtype.itemsize),
        frozenset(x.dtype for x in operands),
        tuple(x.args[0].shape[-1] for x in firsts),
        tuple(x.b.shape[-1] for x in products),
        weights[0].is_online,
        bool(masks.masks_of(frame, [x.tile for x in weights], weights[0].is_online, 1, True)),
        any(x.op == "distance" for x in firsts),
        any(x.shape[-2:] == frame.shape[-2:] for x in frame.sources),
    )


def _tiling(candidate: _Candidate, policy: FusionPolicy) -> ChainTiling | None:
    """Without a softmax, a middle that is small, or as narrow as its operands, is just stored."""
    sizes = _sizes(candidate)
    keys, widest = sizes.shape[-1], max((*sizes.depths, *sizes.widths))
    is_large = keys >= 2 * widest and math.prod(sizes.shape) >= _STAYS_IN_CACHE
    is_worthwhile = keys >= _FEWEST_KEYS and (sizes.is_online or is_large)
    fits = len(sizes.depths) <= _MOST_PRODUCTS
    return policy.chain_tiling(sizes) if is_worthwhile and fits else None


def _fused(candidate: _Candidate, tiling: ChainTiling, policy: FusionPolicy) -> dict[Node, Node]:
    (frame, products, weights), sizes = candidate, _sizes(candidate)
    tiles, scale = [x.tile for x in weights], statistics.Scale()
    if sizes.is_online:
        tiles[0], scale = statistics.without_scale(frame, tiles[0])
    skipping = masks.analyse(frame, tiles, sizes.is_online, scale.factor, tiling)
    tiles, skips = narrowed(frame, tiles), skipping._replace(whole=narrowed(frame, skipping.whole))
    chain = Chain.of(frame, sizes, tiling, policy, tiles, skips, products, scale.factor)
    states = chain.on([frame.sources.get(x, x) for x in chain.leaves])
    if tiling.split_keys:
        states = merging.merged(states, scale.factor, sizes.is_online)
    *sums, peak, total = states
    peak = scale.applied(peak)
    found: dict[Node, Node] = {}
    for product, own, summed in zip(products, weights, sums, strict=True):
        value, reductions = own.finish(summed, peak, total)
        found[product.original] = rearranged(convert(value, product.original.dtype), product.axes)
        for x in (x for x in frame.middle.sums if x.args[0] is product.original):
            if (axis := product.axes[x.detail.axis]) is not None:  # before any transpose
                found[x] = rearranged(convert(merging.summed(value, axis), x.dtype), product.axes)
        found |= {x: rearranged(y, frame.axes_of_reduction(x)) for x, y in reductions.items()}
    return found
