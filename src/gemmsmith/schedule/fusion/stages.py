"""Orders a flat list of instructions into the sweeps and reductions of a `Program`.

Besides those of a sweep, the flat list has these:

| `op`     | `inputs`                  | `detail`                                          |
|----------|---------------------------|---------------------------------------------------|
| "reduce" | its values, and indices   | its kind, its inputs' widths, its size, its block |
|          |                           | and any targets                                   |
| "field"  | a "reduce"                | the field, and a start and a step within it       |

A value's stage counts the reductions that it waits for. Each stage takes one sweep for each width.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.states import field_dtypes
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.program import Buffer, Instruction, Program, Reduction, Sweep, Window

Width = int | None


def in_stages(
    flat: Sequence[Instruction], widths: dict[int, Width], accumulators: int, views: int
) -> Program:
    """`widths` has an entry for each "store" and "accumulate". The counts are the problem's."""
    return _Stager(flat, accumulators, views).program(widths)


class _Stager:
    def __init__(self, flat: Sequence[Instruction], accumulators: int, views: int) -> None:
        self.flat = flat
        self.accumulators = accumulators
        self.views = views
        self.buffers: list[Buffer] = []
        self.windows: list[Window] = []
        self.stage: list[int] = []
        for step in flat:
            waited = max((self.stage[i] for i in step.inputs), default=0)
            self.stage.append(waited + (step.op == "field"))
        self.buffered: dict[tuple[int, Width], int] = {}  # the values that reductions read
        self.fields: dict[int, tuple[int, ...]] = {}

    def program(self, widths: dict[int, Width]) -> Program:
        stages: list[list[Sweep | Reduction]] = [[] for _ in range(max(self.stage) + 1)]
        for position, step in enumerate(self.flat):
            if step.op == "reduce":
                stages[self.stage[position]].append(self._reduction(position, step))
        work: dict[tuple[int, Width], list[int]] = defaultdict(list)
        for position, width in (*self.buffered, *widths.items()):
            work[self.stage[position], width].append(position)
        for (stage, width), positions in work.items():
            stages[stage].insert(0, self._sweep(stage, width, positions))
        along, *after = stages
        later = tuple(part for stage in after for part in stage)
        return Program(tuple(along), later, tuple(self.buffers), tuple(self.windows))

    def _reduction(self, position: int, step: Instruction) -> Reduction:
        kind, widths, size, block, *targets = step.detail
        inputs = tuple(map(self._buffer_for, step.inputs, widths))
        self.fields[position] = tuple(
            self._new_buffer(Buffer(carried(dtype), size, kept=True))
            for dtype in field_dtypes(kind, step.dtype)
        )
        return Reduction(kind, widths[0], size, inputs, self.fields[position], block, (*targets,))

    def _buffer_for(self, position: int, width: Width) -> int:
        step = self.flat[position]
        if step.op == "accumulator":
            return int(step.detail)
        if (position, width) not in self.buffered:
            buffer = Buffer(carried(step.dtype), width, kept=False)
            self.buffered[position, width] = self._new_buffer(buffer)
        return self.buffered[position, width]

    def _new_buffer(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return self.accumulators + len(self.buffers) - 1

    def _window(self, buffer: int, start: int = 0, step: int = 1) -> int:
        self.windows.append(Window(buffer, start, step))
        return self.views + len(self.windows) - 1

    def _sweep(self, stage: int, width: Width, positions: Sequence[int]) -> Sweep:
        """What an earlier stage left in a buffer is read back. Anything else is computed again."""

        def is_buffered(position: int) -> bool:
            return (position, width) in self.buffered and self.stage[position] < stage

        needed = set(positions)
        for position in range(max(positions), -1, -1):
            step = self.flat[position]
            if position in needed and step.op != "field" and not is_buffered(position):
                needed.update(step.inputs)

        places = {position: place for place, position in enumerate(sorted(needed))}
        instructions = []
        for position in places:
            op, dtype, inputs, detail = self.flat[position]
            if is_buffered(position):
                op, inputs, detail = "load", (), self._window(self.buffered[position, width])
            elif op == "field":
                field, start, stride = detail
                window = self._window(self.fields[inputs[0]][field], Runtime(start), stride)
                op, inputs, detail = "load", (), window
            instructions.append(Instruction(op, dtype, tuple(places[i] for i in inputs), detail))
        for position in positions:
            if (position, width) in self.buffered:
                window = self._window(self.buffered[position, width])
                dtype = self.flat[position].dtype
                instructions.append(Instruction("store", dtype, (places[position],), window))
        return Sweep(width, tuple(instructions))
