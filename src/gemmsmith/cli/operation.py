"""The records in which an operation describes itself to the profiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import ml_dtypes
from numpy.typing import DTypeLike

from gemmsmith.cli.flags import Flag
from gemmsmith.graph.dtypes import DType
from gemmsmith.operands.arrays import Array


class Trial(NamedTuple):
    """One piece of work on real operands, as gemmsmith and as NumPy do it."""

    ours: Callable[[], Array]
    numpy: Callable[[], Array]
    answer: Array
    tolerance: float
    """How far a result may be from the answer, as a share of `1 + abs(answer)`."""
    flops: int
    dtype: DType
    bytes_read: int


class Case(Protocol):
    """One combination of flags. It takes no memory until it is prepared."""

    @property
    def peak_bytes(self) -> int:
        """An estimate of all that its trial holds at once."""

    def prepare(self) -> Trial: ...


class Operation(NamedTuple):
    """`case` takes a value for each flag, by name. It may refuse them with a `CommandError`."""

    name: str
    flags: Sequence[Flag]
    case: Callable[..., Case]


def epsilon(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]
