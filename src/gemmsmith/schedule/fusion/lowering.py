"""Writes a fusion group out as a `Problem`: its products, its views and its epilogue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.graph.dtypes import FLOAT32, DType, carried
from gemmsmith.graph.nodes import Node, bits_of, in_order
from gemmsmith.graph.states import fields_of
from gemmsmith.kernel.layout import Axes, Layout
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Cut, Problem, ReductionSplits, Term
from gemmsmith.kernel.program import LOOKUPS, SCANS, Instruction
from gemmsmith.kernel.rulers import ruler_of
from gemmsmith.kernel.views import View
from gemmsmith.schedule.adapters import SHARED, factors, summed
from gemmsmith.schedule.fusion import heads, indexed, quantized
from gemmsmith.schedule.fusion.group import FusionGroup, argument_axes, axes_of, is_inlined
from gemmsmith.schedule.fusion.locator import Locator
from gemmsmith.schedule.fusion.stages import Width, in_stages
from gemmsmith.schedule.packed_inputs import require_plain

Use = tuple[Node, Axes]
"""A node, and the axes of the domain that it is read along."""


class Partial(NamedTuple):
    """A reduction that a kernel only begins, and where each field of its splits' states goes."""

    reduction: Node
    fields: Sequence[Layout]


def lower(
    group: FusionGroup,
    outputs: Sequence[tuple[Node, Layout]],
    partials: Sequence[Partial],
    splits: ReductionSplits,
    stored: Container[Node],
    place: Callable[[Node], Layout],
) -> tuple[Problem, list[Node]]:
    """The problem that stores these outputs and partial states, and the products in it.

    `place(node)` gives the layout of a node in memory, and schedules whatever must compute it.
    """
    return _Lowering(group, stored, place).run(outputs, partials, splits)


class _Lowering:
    """Collects the terms, views and instructions of one kernel."""

    def __init__(
        self, group: FusionGroup, stored: Container[Node], place: Callable[[Node], Layout]
    ) -> None:
        self._group = group
        self._stored = stored
        self._place = place
        self._locator = Locator(len(group.domain), stored, place)
        self._terms: list[Term] = []
        self._views: list[View] = []
        self._column_states: list[View] = []
        self._flat: list[Instruction] = []
        self._widths: dict[int, Width] = {}
        self._positions: dict[Use, int] = {}
        self._reductions: dict[Any, int] = {}
        self._cut: Cut | None = None
        self._sums: set[Node] = set()  # the sums of products that are accumulators
        self._written = 0  # some buffer that the kernel has, for views that need none

    def run(
        self,
        outputs: Sequence[tuple[Node, Layout]],
        partials: Sequence[Partial],
        splits: ReductionSplits,
    ) -> tuple[Problem, list[Node]]:
        group = self._group
        written = [layout for _, layout in outputs] + [x.fields[0] for x in partials]
        self._written = written[0].buffer
        roots = [(node, group.members[node]) for node, _ in outputs]
        roots += [use for reduction, _ in partials for use in self._sources(reduction)]
        products = [node for node in self._order(roots) if self._is_own(node, "matmul")]
        sums = self._shared_sums(roots, products)
        products = [product for total in sums for product in summed(total)] or products
        for product in products:
            self._add_product(product)
        for number, x in enumerate(sums or products):
            self._positions[x, group.members[x]] = self._emit("accumulator", x.dtype, detail=number)
        self._sums = set(sums)
        for node, axes in self._needed(roots):
            self._positions[node, axes] = self._compute(node, axes)
        for partial in partials:
            self._add_partial(partial)
        self._store_all(outputs)  # last, so that a result may overwrite an argument

        turns = [product.detail.turn for product in products if product.detail.turn]
        scale = factors(sums[0].args[0])[1] if sums else None
        problem = Problem(
            shape=group.domain,
            dtype=carried(products[0].dtype) if products else FLOAT32,
            terms=tuple(self._terms),
            views=tuple(self._views),
            epilogue=in_stages(self._flat, self._widths, len(sums or products), len(self._views)),
            column_states=tuple(self._column_states),
            splits=splits,
            cut=self._cut,
            adopts_groups=bool(self._cut and products) and not products[0].detail.cut,
            slices=max((product.detail.split_k or 1 for product in products), default=1),
            is_distance=any(product.detail.is_distance for product in products),
            turns=tuple(turn.T if group.is_transposed else turn for turn in turns),
            sums_terms=bool(sums),
            first_scale=None if scale is None else Runtime(bits_of(scale)),
            is_depthwise=any(product.detail.is_depthwise for product in products),
        )
        is_narrow = products and heads.has_heads(products[0])
        return heads.widened(problem, products) if is_narrow else problem, products

    def _shared_sums(self, roots: Sequence[Use], products: Sequence[Node]) -> list[Node]:
        """The sums that are to be accumulators: none, unless all add the same two products."""
        order = self._order(roots)
        marked = (x for x in order if x.op == "add" and x.detail is SHARED and not self._is_leaf(x))
        sums = [x for x in marked if {*summed(x)} <= {*products}]
        hidden = {*products, *(x.args[0] for x in sums)}
        outside = (x for x in order if not (x in sums or x in hidden or self._is_leaf(x)))
        is_hidden = hidden.isdisjoint([*(y for x in outside for y in x.args), *dict(roots)])
        pairs = {(*map(heads.whole_of, summed(x)), factors(x.args[0])[1]) for x in sums}
        is_one = len(sums) == 1 or (len(pairs) == 1 and heads.has_heads(products[0]))
        return sums if self._group.rules.sums_products and is_hidden and is_one else []

    def _is_own(self, node: Node, *ops: str) -> bool:
        return node.op in ops and node in self._group.members

    def _is_leaf(self, node: Node) -> bool:
        """Whether the epilogue reads this node, from memory or an accumulator, as it is."""
        is_own = self._is_own(node, "reduce", "slice") or node in self._group.reduced
        return node in self._stored or node in self._sums or not (is_inlined(node) or is_own)

    def _is_decoded_on_load(self, node: Node) -> bool:
        return node.op in quantized.OPS and node not in self._stored and self._is_leaf(node)

    def _order(self, roots: Sequence[Use]) -> list[Node]:
        return in_order([node for node, _ in roots], stop=self._is_leaf)

    def _arguments(self, node: Node, axes: Axes) -> list[Use]:
        column_axis = self._group.column_axis
        return [(arg, argument_axes(node, axes, arg, column_axis)) for arg in node.args]

    def _sources(self, reduction: Node) -> list[Use]:
        along = self._group.partial[reduction]
        return [(arg, axes_of(arg.shape, along)) for arg in reduction.args]

    def _needed(self, roots: Sequence[Use]) -> list[Use]:
        """Each node that the roots need, once for each set of axes that it is read along."""
        for node in self._order(roots):
            if node.op in ("total", "repeat") and node not in self._stored:
                self._place(node.args[0])
            elif node.op in LOOKUPS and node not in self._stored:
                for source in node.args:
                    self._place(source)
            elif self._is_leaf(node) and (picked := indexed.source_of(node, self._stored)):
                for source in picked.args:
                    self._place(source)
            elif self._is_decoded_on_load(node):
                for source in quantized.sources(node):
                    self._place(source)
            elif self._is_leaf(node) and not (node in self._group.members or _is_free(node)):
                self._place(node)  # its kernel may store more of what is needed here
        order = self._order(roots)
        uses: dict[Node, dict[Axes, None]] = defaultdict(dict)
        for node, axes in roots:
            uses[node][axes] = None
        for node in reversed(order):
            for axes in () if self._is_leaf(node) else uses[node]:
                for arg, along in self._arguments(node, axes):
                    uses[arg][along] = None
        return [
            (node, axes)
            for node in order
            for axes in uses[node]
            if not _is_number(node) and (node, axes) not in self._positions
        ]

    def _compute(self, node: Node, axes: Axes) -> int:
        if self._is_leaf(node):
            return self._load(node, axes)
        arguments = self._arguments(node, axes)
        if node.op in ("reduce", "spread"):
            return self._field(node, arguments)
        if node.op == "scan":
            return self._scan(node, self._position(*arguments[0]))
        if node.op == "slice":
            ((source, along),) = arguments
            start, step = node.detail[along.index(self._group.column_axis)]
            step *= self._group.width(node) > 1
            reduction = self._flat[self._positions[source, along]].inputs
            detail = source.detail.field, start, step
            return self._emit("field", node.dtype, *reduction, detail=detail)
        inputs = [self._position(*argument) for argument in arguments]
        if node.op == "axes" or (node.op == "cast" and node.dtype == node.args[0].dtype):
            return inputs[0]
        return self._emit(node.op, node.dtype, *inputs, detail=node.detail)

    def _load(self, node: Node, axes: Axes) -> int:
        """Read a leaf. Slices of K are added, and `per_group` values looked up, on the way."""
        if node.op == "total" and node not in self._stored:
            slices = self._place(node.args[0])
            self._views.append(self._locator.over_domain(slices, (None, *axes)))
            detail = len(self._views) - 1, Runtime(slices.shape[0]), Runtime(slices.strides[0])
            return self._emit("total", node.dtype, detail=detail)
        if node.op in LOOKUPS and node not in self._stored:
            return self._look_up(node, axes)
        if node.op == "repeat" and node not in self._stored and self._follows_groups(node, axes):
            values, axis = self._place(node.args[0]), node.detail
            self._views.append(self._locator.by_group(values, axis, axes))
        elif ruler := ruler_of(node):
            view = self._locator.over_domain(ruler, axes)
            self._views.append(replace(view, buffer=self._written, is_ruler=True))
        elif gathered := self._locator.gathered(node, axes):
            self._views.append(gathered)
        elif self._is_decoded_on_load(node) and quantized.can_view(axes, len(self._group.domain)):
            self._views.append(quantized.view_of(node, axes, self._locator.view))
        else:
            self._views.append(self._locator.view(node, axes))
        return self._emit("load", node.dtype, detail=len(self._views) - 1)

    def _look_up(self, node: Node, axes: Axes) -> int:
        values, indices, axis = node.args[0], node.args[-1], node.detail
        across = (*axes[:axis], None, *axes[axis + 1 :])

        def view(layout: Layout, along: Axes) -> int:
            self._views.append(self._locator.over_domain(layout, axes_of(layout.shape, along)))
            return len(self._views) - 1

        def searched(array: Node) -> tuple[int, int]:
            layout = require_plain(self._place(array))
            return view(layout, across), Runtime(layout.strides[axis])

        def ruler() -> int:
            steps = tuple(int(other == axis) for other in range(node.ndim))
            return view(
                replace(self._place(indices), shape=node.shape, strides=steps, offset=0), axes
            )

        length = Runtime(values.shape[axis])
        if node.op == "gather":
            index = self._emit("load", indices.dtype, detail=view(self._place(indices), axes))
            return self._emit("gather", node.dtype, index, detail=(*searched(values), length))
        detail = searched(values), searched(indices), ruler(), length
        return self._emit("scatter", node.dtype, detail=detail)

    def _follows_groups(self, repeat: Node, axes: Axes) -> bool:
        """Whether the kernel's rows are in the same ragged groups. Adopts them if it has none."""
        domain, axis = self._group.domain, repeat.detail
        if repeat.shape[axis] != domain[-2] or axes[axis] not in (None, len(domain) - 2):
            return False
        if self._cut is None and not self._group.rules.adopts_groups:
            return False
        cut = self._locator.cut("rows", repeat.args[1])
        self._cut = self._cut or cut
        return self._cut == cut

    def _field(self, node: Node, arguments: Sequence[Use]) -> int:
        """One field of a row reduction's state. All its fields share one "reduce"."""
        kind, axis, size, field, block = node.detail
        key = kind, size, block, *arguments
        if key not in self._reductions:
            inputs = [self._position(*argument) for argument in arguments]
            widths = tuple(self._width(arg.shape[axis]) for arg in node.args)
            detail = kind, widths, _size(size), block
            self._reductions[key] = self._emit("reduce", node.args[0].dtype, *inputs, detail=detail)
        return self._emit(
            "field", node.dtype, self._reductions[key], detail=(field, 0, int(size > 1))
        )

    def _scan(self, node: Node, values: int) -> int:
        """A scan is lowered as a reduction whose one field is as long as the row."""
        kind = SCANS[node.detail.exclusive + 2 * node.detail.reverse]
        detail = kind, (None,), Runtime(node.detail.size), 0
        reduction = self._emit("reduce", node.dtype, values, detail=detail)
        return self._emit("field", node.dtype, reduction, detail=(0, 0, 1))

    def _add_partial(self, partial: Partial) -> None:
        node, fields = partial
        along, sources = self._group.partial[node], self._sources(node)
        if self._group.stores_itself(node):
            targets = range(len(self._views), len(self._views) + len(fields))
            self._views += [self._locator.over_domain(layout, along) for layout in fields]
            detail = node.detail.kind, (None,), Runtime(node.detail.size), 0, *targets
            self._emit("reduce", node.args[0].dtype, self._position(*sources[0]), detail=detail)
            return
        if along[node.detail.axis] == self._group.column_axis:
            for field, layout in zip(fields_of(node), fields, strict=True):
                self._store([self._field(field, sources)], layout, along, node.detail.size)
            return
        first = len(self._column_states)
        self._column_states += [self._locator.over_domain(layout, along) for layout in fields]
        states = node.detail.kind, tuple(range(first, len(self._column_states)))
        value = self._position(*sources[0])
        self._widths[self._emit("accumulate", node.args[0].dtype, value, detail=states)] = None

    def _store_all(self, outputs: Sequence[tuple[Node, Layout]]) -> None:
        """The two planes of an interleaved complex result go in one store."""
        members = self._group.members
        waiting = {(layout, members[node]): node for node, layout in outputs}
        for layout, axes in sorted(waiting, key=lambda place: place[0].offset):
            if (node := waiting.pop((layout, axes), None)) is not None:
                beside = replace(layout, offset=layout.offset + layout.dtype.itemsize)
                planes = [node, waiting.pop((beside, axes), None)]
                values = [self._position(plane, axes) for plane in planes if plane]
                self._store(values, layout, axes, self._group.width(node))

    def _store(self, values: Sequence[int], layout: Layout, axes: Axes, width: int) -> None:
        self._views.append(self._locator.over_domain(layout, axes))
        values = [self._unrounded(value, layout.dtype) for value in values]
        position = self._emit("store", layout.dtype, *values, detail=len(self._views) - 1)
        self._widths[position] = self._width(width)

    def _unrounded(self, position: int, dtype: DType) -> int:
        """The value before a last rounding that a store in this dtype does anyway."""
        op, own, inputs, _ = self._flat[position]
        is_repeated = (op, own) == ("round", dtype) and self._flat[inputs[0]].dtype.itemsize <= 4
        return inputs[0] if is_repeated else position

    def _width(self, width: int) -> Width:
        return None if width == self._group.domain[-1] else _size(width)

    def _position(self, node: Node, axes: Axes) -> int:
        """Each use of a number is its own parameter: two that are equal now may differ later."""
        if _is_number(node):
            return self._emit("constant", node.dtype, detail=Runtime(bits_of(node)))
        return self._positions[node, axes]

    def _emit(self, op: str, dtype: DType, *inputs: int, detail: Any = 0) -> int:
        self._flat.append(Instruction(op, dtype, inputs, detail))
        return len(self._flat) - 1

    def _add_product(self, product: Node) -> None:
        """Add a term: AB, or B'A' if the group is transposed."""
        left, right, *ends = product.args
        if ends:
            self._cut = self._locator.cut(product.detail.cut, ends[0])
        a = self._locator.operand(left, -1)
        b = self._locator.operand(right, -2, by_group=product.detail.cut == "rows")
        if (columns := product.detail.columns) and not columns.in_epilogue:
            b = heads.from_column(b, *columns[:3])
        if self._group.is_transposed:
            a, b = b.T, a.T
        self._terms.append(Term(a, b, left.shape[-1]))


def _is_number(node: Node) -> bool:
    return node.op == "constant" and not node.shape


def _is_free(node: Node) -> bool:
    """Whether a kernel has its values without reading memory."""
    return _is_number(node) or ruler_of(node) is not None


def _size(count: int) -> int:
    """One value is a scalar in the generated code. Any other count is left to the launch."""
    return 1 if count == 1 else Runtime(count)
