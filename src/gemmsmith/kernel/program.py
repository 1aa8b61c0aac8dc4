"""An epilogue as data: sweeps of element-wise instructions along a row, and reductions between."""

from __future__ import annotations

from typing import Any, NamedTuple

from gemmsmith.graph.dtypes import DType

SCANS = ("cumsum", "exclusive cumsum", "reverse cumsum", "exclusive reverse cumsum")
"""The kinds of `Reduction` that keep a value for every column."""

LOOKUPS = ("gather", "scatter")
"""The instructions that read an array at computed places."""


class Instruction(NamedTuple):
    """One step of a sweep. `inputs` are the positions of earlier steps.

    | `op`          | `detail`                                                                |
    |---------------|-------------------------------------------------------------------------|
    | "accumulator" | which of them to read                                                   |
    | "load"        | a position among the problem's `views`, followed by the `windows`       |
    | "store"       | likewise; with two inputs, the second goes just after the first         |
    | "total"       | a position as for "load", how many slices to add, and their stride      |
    | "constant"    | the bits of its value                                                   |
    | "accumulate"  | a kind of reduction, and where its fields are among the `column_states` |
    | "gather"      | a view, a stride and a length; it reads as many strides on as its input |
    | "scatter"     | a view and a stride for values, and for indices; a view whose offsets   |
    |               | are the elements' own indices; and how many values there are            |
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

    def views(self, *ops: str) -> list[int]:
        """The positions of the views that these ops use: "load", "store" or "total"."""
        steps = (step for step in self.instructions if step.op in ops)
        return [step.detail[0] if step.op == "total" else step.detail for step in steps]


class Reduction(NamedTuple):
    """Reduces `width` values of a row. `inputs` and `fields` are positions among the buffers.

    With `targets`, positions among the views, it stores the fields there itself.
    """

    kind: str
    width: int | None
    size: int
    inputs: tuple[int, ...]
    fields: tuple[int, ...]
    block: int = 0
    targets: tuple[int, ...] = ()


class Buffer(NamedTuple):
    """`width` values of a row, in scratch. The accumulators are numbered before these.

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
    """`along` runs on each piece of a row as it is multiplied, and `after` at the row's end."""

    along: tuple[Sweep | Reduction, ...]
    after: tuple[Sweep | Reduction, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    windows: tuple[Window, ...] = ()

    @property
    def sweeps(self) -> list[Sweep]:
        return [part for part in (*self.along, *self.after) if isinstance(part, Sweep)]

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for sweep in self.sweeps for instruction in sweep.instructions]

    @property
    def reductions(self) -> list[Reduction]:
        return [part for part in (*self.along, *self.after) if isinstance(part, Reduction)]

    def in_place(self, dtype: DType, accumulators: int) -> Program | None:
        """The program whose first sweep overwrites the accumulator, for the reductions to read.

        None unless that sweep fills one buffer of this dtype, and no later step reads the product.
        """
        first, *rest = (*self.along, *self.after)
        if accumulators != 1 or not isinstance(first, Sweep) or first.width is not None:
            return None
        later = Program(tuple(rest))
        read = {buffer for reduction in later.reductions for buffer in reduction.inputs}
        filled = [b for b in read if b == 0 or self.buffers[b - 1].width is None]
        if len(filled) != 1 or filled == [0] or self.buffers[filled[0] - 1].dtype != dtype:
            return None
        if any(step.op == "accumulator" for step in later.instructions):
            return None

        def moved(buffer: int) -> int:
            return 0 if buffer == filled[0] else buffer

        def redirected(parts: tuple[Sweep | Reduction, ...]) -> tuple[Sweep | Reduction, ...]:
            return tuple(
                part
                if isinstance(part, Sweep)
                else part._replace(inputs=tuple(map(moved, part.inputs)))
                for part in parts
            )

        windows = tuple(window._replace(buffer=moved(window.buffer)) for window in self.windows)
        return Program(redirected(self.along), redirected(self.after), self.buffers, windows)

    @property
    def needs_whole_rows(self) -> bool:
        return any(part.width is None for part in self.after)
