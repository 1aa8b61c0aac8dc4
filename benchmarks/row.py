"""The records in which a group describes its rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.data import Array, Recipe
from gemmsmith.cli.timing import Entry

Function = Callable[..., Any]


class Inputs(NamedTuple):
    """A row's arrays in argument order. Those named in `constant` may be prepared ahead."""

    arrays: Mapping[str, Array]
    constant: Collection[str]


class Contender(NamedTuple):
    """One way to compute a row. A library may field several, and its fastest counts."""

    library: str
    prepare: Callable[[Inputs], Entry]
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.library} ({self.variant})" if self.variant else self.library


@dataclass(frozen=True, kw_only=True)
class Row:
    """A piece of work. Every function takes the operands in the order that they are listed."""

    name: str
    target: float
    """The least acceptable ratio of the fastest peer's time to ours."""
    flops: int
    operands: Mapping[str, Recipe]
    constant: Collection[str] = ()
    """The operands that anyone may prepare ahead. We pack the matrices among them."""
    bytes_read: int | None = None
    """What has to be read, if that is less than the operands' arrays hold."""
    answer: Function
    """The right answer, from the operands with their floats widened to float64 or complex128."""
    tolerance: float | None = None
    """As a share of the answer's largest magnitude. By default, room for summation alone."""
    compared: Function = lambda result, *operands: result
    """What of a result must match the answer. Indices may differ in a near tie; scores may not."""
    ours: Function
    our_operands: Function | None = None
    """Makes the arguments of `ours`, untimed, where packing the constants is not enough."""
    peers: Sequence[Contender]
