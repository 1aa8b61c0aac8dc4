"""An epilogue as data: sweeps of element-wise instructions along a row, and reductions between."""

from __future__ import annotations

from typing import Any, NamedTuple

from gemmsmith.graph.dtypes import DType


class Instruction(NamedTuple):
    """One step of a sweep. `inputs` are the positions of earlier steps.

    | `op`          | `detail`                                                                |
    |---------------|-------------------------------------------------------------------------|
    | "sum"         | the plane of sums to read                                               |
    | "load"        | a position among the problem's `views`, followed by the `windows`       |
    | "store"       | likewise                                                                |
    | "constant"    | the bits of its value                                                   |
    | "accumulate"  | a kind of reduction, and where its fields are among the `column_states` |
    | anything else | element-wise, as in the graph                                           |
    """

    op: str
    dtype: DType
    inputs: tuple[int, ...] = ()
    detail: Any = 0


class Sweep(NamedTuple):
    """Instructions to run for `width` columns of a row. None stands for the product's columns."""

    width: int | None
    instructions: tuple[Instruction, ...]


class Reduction(NamedTuple):
    """Reduces `width` values of a row. `inputs` and `fields` are positions among the buffers."""

    kind: str
    width: int | None
    size: int
    inputs: tuple[int, ...]
    fields: tuple[int, ...]


class Buffer(NamedTuple):
    """`width` values of a row, in scratch. The planes of sums are numbered ahead of these.

    A state is `kept` for each row while its columns go by. Other buffers serve one row at a time.
    """

    dtype: DType
    width: int | None
    kept: bool


class Window(NamedTuple):
    """A buffer's values from `start`, `step` apart."""

    buffer: int
    start: int
    step: int


class Program(NamedTuple):
    """`along` runs on each piece of a row as its sums arrive, and `after` at the row's end."""

    along: tuple[Sweep | Reduction, ...]
    after: tuple[Sweep | Reduction, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    windows: tuple[Window, ...] = ()

    @property
    def instructions(self) -> list[Instruction]:
        sweeps = (part for part in (*self.along, *self.after) if isinstance(part, Sweep))
        return [instruction for sweep in sweeps for instruction in sweep.instructions]

    @property
    def reductions(self) -> list[Reduction]:
        return [part for part in (*self.along, *self.after) if isinstance(part, Reduction)]

    @property
    def needs_whole_rows(self) -> bool:
        return any(part.width is None for part in self.after)
