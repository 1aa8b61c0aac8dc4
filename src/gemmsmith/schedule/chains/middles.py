"""Finds the matrices that products make, and that only products and reductions read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import VIEWS, Node, Shape, in_order
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.graph.products import Product
from gemmsmith.kernel.layout import Axes

FIRSTS = ("matmul", "distance")

_MOST_MEMBERS = 256
_MOST_READERS = 16


@dataclass(eq=False)
class Middle:
    """Some products of one size, and the element-wise work and transposes that follow them.

    In place of products, it may start from broadcasts such as `x[:, None] - y`.
    """

    members: list[Node]  # each after its arguments
    seconds: list[Node] = field(default_factory=list)  # the products that read a member
    reductions: list[Node] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)  # of second products, along their batch
    reduced: set[Node] = field(default_factory=set)  # those, and element-wise work on them

    @property
    def shape(self) -> Shape:
        return self.members[0].shape

    @property
    def firsts(self) -> list[Node]:
        return [x for x in self.members if x.op in FIRSTS]

    @property
    def depth(self) -> int:
        """The longest axis of an operand that is not an axis of the middle."""
        size = self.members[0].size
        widths = (y.size * y.args[0].shape[-1] // size for y in self.seconds)
        return max([*(x.args[0].shape[-1] for x in self.firsts), *widths])

    @property
    def is_delicate(self) -> bool:
        """Whether it compares values with their own reduction, so that all need the same bits."""
        later = set(self.reduced)
        for x in self.members:
            if not later.isdisjoint(x.args):
                later.add(x)
                if x.op in OPERATIONS and not OPERATIONS[x.op].derivatives:
                    return True
        return False

    def axes(self) -> dict[Node, Axes]:
        """For each member, the axes of `shape` that its own run along."""
        neighbours: dict[Node, list[Node]] = {x: [] for x in self.members}
        for x in self.members:
            for arg in filter(neighbours.__contains__, x.args):
                neighbours[x].append(arg)
                neighbours[arg].append(x)
        pending = [self.members[0]]
        found = {self.members[0]: long_axes(self.shape, range(len(self.shape)))}
        while pending:
            x = pending.pop()
            for other in neighbours[x]:
                if other not in found:
                    step = axes_of_argument if other in x.args else _axes_of_reader
                    found[other] = step(x, found[x], other)
                    pending.append(other)
        return found


def find_middles(
    roots: Sequence[Node], packed: Container[Node], is_worthwhile: Callable[[Middle], bool]
) -> tuple[list[Middle], dict[Node, int]]:
    """The middles, and each node's level: how many of their readers lead to it, at most.

    A node cannot depend on one of a higher level.
    """
    order = in_order(roots)
    operands = (beneath_views(arg) for x in order if x.op == "matmul" for arg in x.args)
    if not any(x.is_elementwise or x.op in FIRSTS for x in operands):
        return [], {}
    owners = _owners(order, lambda x: is_plain_product(x, packed))
    owners |= _owners([x for x in order if x not in owners], _is_outer)
    spoilt = {owners[x] for x in roots if x in owners}
    reduces: dict[Node, list[Middle]] = {}
    feeding: dict[Node, Middle] = {}  # by second product
    for x in order:
        if _is_sum_of_batch(x) and x.args[0] in feeding:
            feeding[x.args[0]].sums.append(x)
        read = [(place, owners[arg]) for place, arg in enumerate(x.args) if arg in owners]
        for place, middle in read:
            if owners.get(x) is middle and x.op not in FIRSTS:
                continue
            if x.op == "reduce" and not place:
                middle.reductions.append(x)
                reduces[x] = [middle]
            elif x.op == "matmul" and owners.get(x, middle) is not middle:
                middle.seconds.append(x)
                feeding[x] = middle
            else:
                spoilt.add(middle)
        if x not in owners and (x.is_elementwise or x.op == "axes"):
            sources = (middle for arg in x.args for middle in reduces.get(arg, ()))
            reduces[x] = list(dict.fromkeys(sources))[-2:]
        for middle in reduces.get(x, ()):
            middle.reduced.add(x)
    middles = [
        middle
        for middle in dict.fromkeys(owners.values())
        if middle not in spoilt and _is_manageable(middle) and is_worthwhile(middle)
    ]
    readers = {x for middle in middles for x in (*middle.seconds, *middle.reductions)}
    return middles, levels_of(order, readers.__contains__) if middles else {}


def find_reduced(
    roots: Sequence[Node], packed: Container[Node], final: Container[Node]
) -> list[Middle]:
    """The middles that reductions read, and otherwise only the `final` views of the roots."""
    order, spoilt = in_order(roots), set[Middle]()
    owners = _owners(order, lambda x: is_plain_product(x, packed))
    reduces: dict[Node, set[Middle]] = defaultdict(set)
    for x in order:
        for place, arg in enumerate(x.args):
            if x not in owners and (x.is_elementwise or x.op == "axes"):
                reduces[x] |= reduces[arg]
            middle = owners.get(arg)
            if middle is None or (owners.get(x) is middle and x.op not in FIRSTS):
                continue
            if x.op == "reduce" and not place:
                middle.reductions.append(x)
                reduces[x].add(middle)
            elif x.op not in VIEWS or x not in final:
                spoilt.add(middle)
        for middle in reduces[x]:
            middle.reduced.add(x)
    middles = (x for x in dict.fromkeys(owners.values()) if x.reductions and x not in spoilt)
    return [x for x in middles if len(x.members) <= _MOST_MEMBERS]


def levels_of(order: Sequence[Node], counts: Callable[[Node], bool]) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    for x in order:
        levels[x] = max((levels[arg] for arg in x.args), default=0) + counts(x)
    return levels


def _owners(order: Sequence[Node], is_start: Callable[[Node], bool]) -> dict[Node, Middle]:
    """Joins the starts with what follows them, by union and find."""
    parents: dict[Node, Node] = {}

    def leader(x: Node) -> Node:
        while parents[x] is not x:
            parents[x] = parents[parents[x]]
            x = parents[x]
        return x

    for x in order:
        if is_start(x):
            parents[x] = x
        elif x.is_elementwise or x.op == "axes":
            for arg in x.args:
                if arg in parents and arg.size == x.size:
                    parents[leader(arg)] = leader(x) if x in parents else parents.setdefault(x, x)
    middles: dict[Node, Middle] = defaultdict(lambda: Middle([]))
    for x in parents:
        middles[leader(x)].members.append(x)
    return {x: middles[leader(x)] for x in parents}


def is_plain_product(x: Node, packed: Container[Node]) -> bool:
    is_plain = x.op == "distance" or (x.op == "matmul" and x.detail == Product())
    if not (is_plain and dtypes.is_float(x.dtype) and x.size):
        return False
    sources = map(beneath_views, x.args)
    return all(
        y.size and y not in packed and y.op not in ("dequantize", "patches") for y in sources
    )


def _is_sum_of_batch(x: Node) -> bool:
    return x.op == "reduce" and x.detail.kind == "sum" and x.detail.axis < x.ndim - 2


def _is_outer(x: Node) -> bool:
    return x.is_elementwise and x.ndim > 1 and all(arg.size < x.size for arg in x.args)


def beneath_views(x: Node) -> Node:
    while x.op in VIEWS:
        (x,) = x.args
    return x


def _is_manageable(middle: Middle) -> bool:
    """Bounds on its size keep the passes linear in the graph's."""
    readers = [*middle.seconds, *middle.reductions]
    is_small = len(middle.members) <= _MOST_MEMBERS and len(readers) <= _MOST_READERS
    return is_small and 0 < len(middle.seconds) == len(set(middle.seconds))


def long_axes(shape: Shape, along: Iterable[int | None]) -> Axes:
    return tuple(None if size == 1 else axis for size, axis in zip(shape, along, strict=True))


def axes_of_argument(x: Node, axes: Axes, arg: Node) -> Axes:
    """Given those of an element-wise node or a transpose."""
    if x.op != "axes":
        return long_axes(arg.shape, axes[x.ndim - arg.ndim :])
    along = dict(zip(x.detail, axes, strict=True))
    return long_axes(arg.shape, map(along.get, range(arg.ndim)))


def _axes_of_reader(x: Node, axes: Axes, reader: Node) -> Axes:
    if reader.op == "axes":
        return tuple(None if source is None else axes[source] for source in reader.detail)
    return (*[None] * (reader.ndim - x.ndim), *axes)
