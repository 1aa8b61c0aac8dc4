"""A chain as a part of a graph, and how it is written out as a `ChainProblem`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.graph.dtypes import INT32, DType, carried
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Node, Shape, bits_of, constant, in_order
from gemmsmith.kernel.chains import (
    ChainProblem,
    ChainSizes,
    ChainTiling,
    Coordinate,
    Second,
    Stage,
    Statistic,
    Tile,
)
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Term
from gemmsmith.kernel.program import Instruction
from gemmsmith.kernel.views import View
from gemmsmith.schedule.chains import fills
from gemmsmith.schedule.chains.frames import Frame, SecondProduct
from gemmsmith.schedule.chains.masks import Skipping
from gemmsmith.schedule.fusion.kernels import fuse_into_kernels
from gemmsmith.schedule.fusion.policy import FusionPolicy
from gemmsmith.schedule.routines import Routine
from gemmsmith.schedule.steps import Temporary, Work

_ALIGNMENT = 16


class _Store(NamedTuple):
    value: Node
    dtype: DType
    target: View | Tile


@dataclass(frozen=True, eq=False)
class Chain(Routine):
    """Its nodes are aligned. `leaves` has the one that stands for each of its arguments.

    Its `results` are element-wise work on the `states`: each second product, the peak and the
    total. With split keys, these have a first axis for the splits.
    """

    sizes: ChainSizes
    tiling: ChainTiling
    policy: FusionPolicy
    firsts: Sequence[Node]
    tiles: Sequence[Node]
    skipping: Skipping
    seconds: Sequence[SecondProduct]
    scale: float
    states: Sequence[Node]
    results: Sequence[Node]
    leaves: Sequence[Node]
    loaded: frozenset[Node]  # the leaves that element-wise work reads

    @classmethod
    def of(
        cls,
        frame: Frame,
        sizes: ChainSizes,
        tiling: ChainTiling,
        policy: FusionPolicy,
        tiles: Sequence[Node],
        skipping: Skipping,
        seconds: Sequence[SecondProduct],
        scale: float,
    ) -> Chain:
        *outer, keys = sizes.shape
        splits = [tiling.splits or -(-keys // tiling.split_keys)] if tiling.split_keys else []
        widths = (*sizes.widths, 1, 1)
        states = [Node("input", (), (*splits, *outer, width), sizes.dtype) for width in widths]
        work = frame.work_for(tiles)
        firsts, loaded = ([x for x in work if x in own] for own in (frame.firsts, frame.sources))
        operands = [*(arg for x in firsts for arg in x.args), *(x.b for x in seconds)]
        leaves = list(dict.fromkeys([*operands, *loaded, *filter(None, [skipping.ranges])]))
        parts = firsts, tiles, skipping, seconds, scale
        return cls(sizes, tiling, policy, *parts, states, states, leaves, frozenset(loaded))

    def giving(self, results: Sequence[Node], leaves: Sequence[Node]) -> Chain:
        """With other results, which may read further leaves."""
        loaded = self.loaded.union(leaves[len(self.leaves) :])
        return replace(self, results=results, leaves=leaves, loaded=loaded)

    def kernels(
        self, sources: Sequence[Layout], targets: Sequence[Layout], first_temporary: int
    ) -> tuple[list[Work], list[Temporary]]:
        lowering = _Lowering(self, dict(zip(self.leaves, sources, strict=True)), first_temporary)
        lowering.add_chain(targets)
        return lowering.work, lowering.temporaries


class _Lowering:
    def __init__(self, chain: Chain, layouts: Mapping[Node, Layout], first_temporary: int) -> None:
        self._chain, self._layouts, self._first_temporary = chain, dict(layouts), first_temporary
        self._is_split = bool(chain.tiling.split_keys)
        self._readable: dict[Layout, Layout] = {}
        self.work: list[Work] = []
        self.temporaries: list[Temporary] = []

    def add_chain(self, targets: Sequence[Layout]) -> None:
        """If it skips finite fills, it runs again on the rows that turn out to have needed them."""
        chain, results = self._chain, list(zip(self._chain.results, targets, strict=True))
        if (floor := chain.skipping.floor) is None:
            problem = self._problem(results)
            self.work.append(problem)
            return
        peak = chain.states[-2]
        peaks = self._temporary(peak.shape, peak.dtype)
        problem = replace(self._problem([*results, (peak, peaks)]), is_repeated=True)
        self.work.append(problem)
        ranges = fills.ranges_to_repeat(peak, floor, problem.tile_rows, problem.keys)
        self._add_kernels(ranges, {peak: peaks}, table := self._temporary(ranges.shape, INT32))
        self.work.append(replace(problem, ranges=self._view(table)))

    def _problem(self, results: Sequence[tuple[Node, Layout]]) -> ChainProblem:
        chain, sizes, tiling = self._chain, self._chain.sizes, self._chain.tiling
        (*sums, _, _), (whole, ranges, _) = chain.states, chain.skipping
        stores: dict[Node | None, list[_Store]] = {x: [] for x in (*sums, None)}
        for value, target in results:
            owner = next((x for x in in_order([value]) if x in sums), None)
            stores[owner].append(_Store(value, target.dtype, self._target(target)))
        firsts = (
            Term(self._operand(a), self._operand(b, is_transposed=True), a.shape[-1])
            for a, b in (x.args for x in chain.firsts)
        )
        distinct = list(dict.fromkeys(chain.tiles))
        seconds = (
            Second(distinct.index(tile), self._operand(y.b), width, self._stage(stores[x], [x]))
            for tile, y, width, x in zip(
                chain.tiles, chain.seconds, sizes.widths, sums, strict=True
            )
        )
        return ChainProblem(
            shape=(*sums[0].shape[: self._is_split], *sizes.shape),
            dtype=sizes.dtype,
            firsts=tuple(firsts),
            middle=self._middle(chain.tiles),
            whole=self._middle(whole),
            seconds=tuple(seconds),
            row_epilogue=self._stage(stores[None], []),
            is_online=sizes.is_online,
            scale=bits_of(constant(chain.scale, sizes.dtype)),
            tile_rows=tiling.rows,
            tile_keys=tiling.keys,
            ranges=self._view(self._layouts[ranges]) if ranges else None,
            split_keys=tiling.split_keys,
            distances=tuple(i for i, x in enumerate(chain.firsts) if x.op == "distance"),
        )

    def _middle(self, tiles: Sequence[Node]) -> Stage:
        chain, sizes, stores = self._chain, self._chain.sizes, dict[Node, _Store]()
        for name, tile, second in zip(chain.tiles, tiles, chain.seconds, strict=True):
            dtype = sizes.dtype if sizes.is_online else second.weights.dtype
            value = tile if carried(tile.dtype) == carried(dtype) else convert(tile, dtype)
            stores.setdefault(name, _Store(value, dtype, Tile(len(stores))))
        return self._stage(list(stores.values()), chain.firsts)

    def _stage(self, stores: Sequence[_Store], accumulators: Sequence[Node]) -> Stage:
        chain, steps = self._chain, list[Instruction]()
        operands: list[View | Coordinate | Tile | Statistic] = []
        positions: dict[Node, int] = {}

        def emit(op: str, dtype: DType, *inputs: int, detail: object = 0) -> int:
            steps.append(Instruction(op, dtype, inputs, detail))
            return len(steps) - 1

        def access(
            op: str, dtype: DType, operand: View | Coordinate | Tile | Statistic, *inputs: int
        ) -> int:
            operands.append(operand)
            return emit(op, dtype, *inputs, detail=len(operands) - 1)

        def position(x: Node) -> int:
            """Each use of a number is its own parameter, since equal ones may differ later."""
            if x.op == "constant" and x not in chain.loaded:
                return emit("constant", x.dtype, detail=Runtime(bits_of(x)))
            return positions[x]

        def is_read(x: Node) -> bool:
            return x in chain.loaded or x in accumulators

        values = [x.value if is_read(x.value) else _before_rounding(x) for x in stores]
        for x in in_order(values, stop=is_read):
            if x in accumulators:
                positions[x] = emit("accumulator", chain.sizes.dtype, detail=accumulators.index(x))
                if carried(x.dtype) != chain.sizes.dtype:
                    positions[x] = emit("cast", x.dtype, positions[x], detail=None)
            elif x in chain.loaded:
                positions[x] = access("load", x.dtype, self._view(self._layouts[x]))
            elif x in chain.states:
                name = Statistic("peak" if x is chain.states[-2] else "total")
                positions[x] = access("load", x.dtype, name)
            elif x.op == "position":
                positions[x] = access("load", x.dtype, Coordinate(x.detail - x.ndim))
            elif x.op != "constant":
                positions[x] = emit(x.op, x.dtype, *map(position, x.args), detail=x.detail)
        for (_, dtype, target), value in zip(stores, list(map(position, values)), strict=True):
            access("store", dtype, target, value)
        return Stage(tuple(steps), tuple(operands))

    def _view(self, layout: Layout) -> View:
        strides = (
            stride * (size > 1) for size, stride in zip(layout.shape, layout.strides, strict=True)
        )
        return replace(View.of(layout), strides=(*[0] * self._is_split, *strides))

    def _target(self, layout: Layout) -> View:
        across = layout.strides[-1] if layout.shape[-1] > 1 else layout.dtype.itemsize
        return replace(View.of(layout), strides=(*layout.strides[:-1], across))

    def _operand(self, x: Node, is_transposed: bool = False) -> View:
        """Its view, or that of a copy if the back end cannot read it where it is."""
        layout = _transposed(self._layouts[x]) if is_transposed else self._layouts[x]
        if layout not in self._readable:
            can_read = self._chain.tiling.can_read(self._matrices(layout))
            self._readable[layout] = layout if can_read else self._copy(layout)
        view = self._matrices(self._readable[layout])
        return view.T if is_transposed else view

    def _matrices(self, layout: Layout) -> View:
        """A lone row or column has the strides of a padded, contiguous matrix."""
        view, (*_, rows, columns) = self._view(layout), layout.shape
        down = view.row_stride if rows > 1 else _padded(columns, layout.dtype) * view.itemsize
        across = view.column_stride if columns > 1 else view.itemsize
        return replace(view, strides=(*view.strides[:-2], down, across))

    def _copy(self, layout: Layout) -> Layout:
        pairs = zip(layout.shape[:-2], layout.strides, strict=False)
        shape = (*(size if stride else 1 for size, stride in pairs), *layout.shape[-2:])
        room = (*shape[:-1], _padded(shape[-1], layout.dtype))
        target = replace(self._temporary(room, layout.dtype), shape=shape)
        source = Node("input", (), shape, layout.dtype)
        self._add_kernels(source, {source: replace(layout, shape=shape)}, target)
        return target

    def _temporary(self, shape: Shape, dtype: DType) -> Layout:
        self.temporaries.append(Temporary(shape, dtype))
        return Layout.contiguous(self._first_temporary + len(self.temporaries) - 1, dtype, shape)

    def _add_kernels(self, value: Node, stored: Mapping[Node, Layout], target: Layout) -> None:
        policy, first = self._chain.policy, self._first_temporary + len(self.temporaries)
        roots = policy.lower_selections([value], stored)
        work, more = fuse_into_kernels(roots, stored, [target], first, policy)
        self.work += work
        self.temporaries += more


def _before_rounding(store: _Store) -> Node:
    """The value, without a last rounding that the store does anyway."""
    value = store.value
    is_rounding = value.op == "round" and value.dtype == store.dtype
    return value.args[0] if is_rounding and value.args[0].dtype.itemsize <= 4 else value


def _transposed(layout: Layout) -> Layout:
    shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (layout.shape, layout.strides))
    return replace(layout, shape=shape, strides=strides)


def _padded(columns: int, dtype: DType) -> int:
    unit = _ALIGNMENT // dtype.itemsize
    return -(-columns // unit) * unit
