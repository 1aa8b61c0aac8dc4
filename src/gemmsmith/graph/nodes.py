"""The expression graph that tracing records."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from gemmsmith.graph import tapes
from gemmsmith.graph.dtypes import DType, carried

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array-valued operation. Make nodes with `node`, so that equal ones are one object.

    | `op`          | `detail`                                                             |
    |---------------|----------------------------------------------------------------------|
    | "input"       | its position among the arrays of the call                            |
    | "constant"    | the bytes of its values, in C order and the carried dtype            |
    | "size"        | a symbolic size, as a number; it is a constant once that is known    |
    | "axes"        | for each axis, the source's axis, or None for a new one; broadcasts  |
    | "slice"       | for each axis, a start and a step                                    |
    | "reshape"     |                                                                      |
    | "matmul"      | a `products.Product`; the operands keep their own dtypes             |
    | "conv"        | a `convolutions.Convolution`                                         |
    | "patches"     | (an image, as the operand that a convolution multiplies)             |
    | "assemble"    | for each argument, the starts and steps of the slice that it fills;  |
    |               | the rest is zero                                                     |
    | "tied"        | (its first argument; the others get gradients of zero through it)    |
    | "repeat"      | the axis along which its values repeat, up to its second argument    |
    | "total"       | (the sum, in order, of the slices of a split product)                |
    | "gather"      | the axis of a "take" that reads its values from memory, one by one   |
    | "scatter"     | the axis of a "scatter" in which each element looks for its values   |
    | "position"    | the axis along which it counts                                       |
    | "indexed"     | the axis of its first argument along which its second picks          |
    | "scattered"   | the axis of its third argument that its first is added along, at the |
    |               | indices in its second                                                |
    | "sorted"      | a `sorting.Sorting`                                                  |
    | "distance"    | (as a product, but that each step adds a squared difference)         |
    | "reduce"      | a `states.Reduce`                                                    |
    | "scan"        | a `scans.Scan`                                                       |
    | "spread"      | a `states.Reduce`; each value is repeated for its block              |
    | "dequantize"  | a `coding.Coding`                                                    |
    | "encode"      | a `coding.Codec`; element-wise, like its inverse, "decode"           |
    | "routine"     | a `schedule.routines.Routine`, and which of its results this is      |
    | "checked"     | a `checks.Check`, which its argument's values must pass              |
    | "detach"      | (an element-wise copy, through which no gradient passes)             |
    | anything else | element-wise (see `operations`), on arguments already converted      |
    """

    op: str
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    detail: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_elementwise(self) -> bool:
        return self.op not in _STRUCTURAL


VIEWS = frozenset({"axes", "slice", "reshape"})
_STRUCTURAL = VIEWS | {
    *("input", "constant", "size", "matmul", "reduce", "checked"),
    *("repeat", "total", "spread", "dequantize", "scan", "routine"),
    *("conv", "patches", "assemble", "tied", "gather", "scatter", "position"),
    *("indexed", "scattered", "sorted", "distance"),
}
_interned: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def node(op: str, args: Iterable[Node], shape: Shape, dtype: DType, detail: Any = None) -> Node:
    fields = (op, tuple(args), shape, dtype, detail)
    try:
        return _interned.setdefault(fields, Node(*fields))
    except TypeError:  # PyTorch's symbolic sizes have no hash; such a graph is only written down
        return Node(*fields)


def with_args(old: Node, args: Iterable[Node]) -> Node:
    new = tuple(args)
    return old if new == old.args else node(old.op, new, old.shape, old.dtype, old.detail)


def constant(value: Any, dtype: DType) -> Node:
    numbers = value if type(value) is list else [value]
    if any(type(x) is tapes.Varying for x in numbers):
        shape = (len(numbers),) * (numbers is value)
        return node("constant", (), shape, dtype, tapes.derived(_bytes, dtype, *numbers))
    with np.errstate(over="ignore"):
        array = np.asarray(value, carried(dtype))
    return node("constant", (), array.shape, dtype, array.tobytes())


def _bytes(dtype: DType, *numbers: float) -> bytes:
    with np.errstate(over="ignore"):
        return np.asarray(numbers, carried(dtype)).tobytes()


def is_symbolic(size: Any) -> bool:
    """Whether this is a dynamic size of PyTorch's. Taking its value would make it static."""
    return type(size).__name__ == "SymInt"


def value_of(constant: Node) -> np.ndarray[Any, Any]:
    data = tapes.fixed(constant.detail)
    return np.frombuffer(data, carried(constant.dtype)).reshape(constant.shape)


def numbers_of(constant: Node) -> list[Any]:
    """Its values as Python's numbers. Unlike `value_of`, this lets them follow a call's sizes."""
    if type(constant.detail) is bytes:
        return value_of(constant).ravel().tolist()  # type: ignore[no-any-return]
    dtype = carried(constant.dtype)
    return [tapes.derived(_number, constant.detail, dtype, i) for i in range(constant.size)]


def _number(data: bytes, dtype: DType, place: int) -> Any:
    return np.frombuffer(data, dtype).item(place)


def bits_of(number: Node) -> int:
    """Of a constant with one value, as a signed integer."""
    return tapes.derived(_signed, number.detail)


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they need, each after its arguments. Skips what lies behind `stop`."""
    ordered: dict[Node, None] = {}
    path: list[tuple[Node, Iterator[Node]]] = []
    remaining = iter(roots)
    while True:
        for current in remaining:
            if current in ordered:
                continue
            if not (stop and stop(current)) and current.args:
                path.append((current, remaining))
                remaining = iter(current.args)
                break
            ordered[current] = None
        else:
            if not path:
                return list(ordered)
            current, remaining = path.pop()
            ordered[current] = None


def rewritten(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """The roots, with `change` applied to every node after its arguments."""
    rebuilt: dict[Node, Node] = {}
    for old in in_order(roots):
        rebuilt[old] = change(with_args(old, [rebuilt[arg] for arg in old.args]))
    return [rebuilt[root] for root in roots]


def substituted(
    roots: Iterable[Node], replacements: Mapping[Node, Node], stop: Callable[[Node], bool]
) -> list[Node]:
    """The roots, rebuilt on the replacements. What lies behind `stop` is left as it is."""
    rebuilt = dict(replacements)
    for old in in_order(roots, stop=lambda found: found in replacements or stop(found)):
        if old not in rebuilt and not stop(old) and not rebuilt.keys().isdisjoint(old.args):
            rebuilt[old] = with_args(old, (rebuilt.get(arg, arg) for arg in old.args))
    return [rebuilt.get(root, root) for root in roots]
