"""What a traced array holds: a node, which an update in place replaces, and perhaps real values."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

import numpy as np

from gemmsmith.graph import constants, dtypes, elementwise, tracing, views
from gemmsmith.graph.errors import FusionError, case_refusal, is_subscripting, refusal
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import Node, Shape

Kind = TypeVar("Kind", bound="Variable")


class _Memory:
    """What an array and its views would share. `writes` counts the updates made in place.

    `loans` has each copy that `np.asarray` gave for a view, with its bytes and `writes` then.
    """

    def __init__(self, node: Node, *, writable: bool) -> None:
        self.writable = writable
        self.is_complex = node.dtype.kind == "c"
        self.writes = 0
        self.loans: list[tuple[Any, bytes, int]] | None = None  # if it is an object's array


class Variable:
    """Python's conversions of it work only while its values are known."""

    _kind: type | None = None
    _overwritten: Node | None = None

    def __init__(self, node: Node, memory: _Memory | None = None) -> None:
        self._findings = tracing.count_operation()
        if self._findings.watch:
            self._findings.watch(node)
        self._node = node
        self._memory = memory or _Memory(node, writable=True)
        self._writes_seen = self._memory.writes

    @classmethod
    def argument(cls: type[Kind], node: Node, kind: type | None = None) -> Kind:
        made = cls(node, _Memory(node, writable=False))
        made._kind = kind
        return made

    @property
    def node(self) -> Node:
        if self._findings.is_finished and not constants.is_known(self._node):
            raise kept_array()
        if self._writes_seen != self._memory.writes:
            raise refusal(
                "an array that was changed in place through another view of it",
                "Write `z = z + y` in place of `z += y`.",
            )
        return self._node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> dtypes.DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def allow_writes(self) -> None:
        self._memory.writable, self._memory.loans = True, []

    def check_loans(self) -> None:
        """A copy can stand for a view only while neither side is written."""
        for array, contents, writes in self._memory.loans or ():
            if writes != self._memory.writes or array.tobytes() != contents:
                raise refusal(
                    "a write to an object's array after np.asarray of it",
                    "Leave that conversion out, or take a copy with np.array.",
                )

    @property
    def is_written(self) -> bool:
        return self._memory.writes > 0

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have given a scalar for it, and not an array."""
        return not self.shape and self._kind is None and self._node.op != "input"

    def overwrite(self, result: Node) -> None:
        if not self._memory.writable:
            raise unwritable()
        if self._memory.is_complex and self.dtype.kind != "c":
            way_out = "Build a new array, as `real + 1j * imag`."
            raise case_refusal("an update", "writing into one part of a complex array", way_out)
        if not dtypes.can_store(result.dtype, self.dtype):
            raise TypeError(f"cannot store {result.dtype} values in place in a {self.dtype} array")
        self._overwritten = self._node
        self._node = views.broadcast_to(elementwise.convert(result, self.dtype), self.shape)
        self._memory.writes += 1
        self._writes_seen = self._memory.writes

    def known_values(self) -> Any:
        """A real array, if this one follows from constants and objects' arrays. Otherwise None."""
        node = self.node
        return evaluate([node], [])[0] if constants.is_known(node) else tracing.held_values(node)

    def __bool__(self) -> bool:
        if (values := self.known_values()) is not None:
            return bool(values)
        raise refusal(
            "a branch on an array's values (`if`, `while`, `and`, `or`, `max` or `min`)",
            "The values are not known while tracing. Use np.where, np.maximum, `&` or `|`, "
            "or for tensors torch.where or `.clamp()`.",
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if not constants.is_known(self.node) and (values := self.known_values()) is not None:
            array = np.array(values, dtype)  # of an object, as in `np.asarray(self.table)`
            if self._memory.loans is not None and not copy and array.dtype == self.dtype:
                self._memory.loans.append((array, array.tobytes(), self._memory.writes))
            return array
        if is_subscripting():
            way_out = "Make that array with `like=`, as in `np.eye(n, like=x)`, or pass it in."
            raise refusal("a traced value as the index or the new part of a real array", way_out)
        raise refusal(
            "np.asarray or np.array of a traced value, here or in a function that this line calls",
            "Leave that conversion out, or call this code outside the fused function.",
        )

    def _number(self) -> Any:
        if (values := self.known_values()) is not None:
            return values.item()
        raise refusal(
            "a conversion of an array to a Python number (`float`, `int` or a function of `math`)",
            "The values are not known while tracing. Keep it as an array, and use array functions.",
        )

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __index__(self) -> int:
        return operator.index(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())


def kept_array() -> Exception:
    return refusal(
        "a traced array that was kept from another call", "Pass every array as an argument."
    )


def unwritable() -> FusionError:
    return case_refusal(
        "an update",
        "writing into an array that the function did not make",
        "Return the new value, and give the fused function `out=` to choose where it goes.",
    )
