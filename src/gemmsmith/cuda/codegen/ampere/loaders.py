"""Fills a stage of shared memory. The threads divide that into tasks, of one vector each.

A strategy says which thread takes which vector, a mechanism moves one, and a `StageLayout` says
where it goes. None of the three knows the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen.ampere.stages import CHUNK, StageLayout
from gemmsmith.cuda.codegen.warps import thread_number
from gemmsmith.ir import I32, I64, Int, Pointer, Value, gpu
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches

_MOST_TASKS_KEPT = 4
"""With more, their addresses would crowd the accumulators out of the registers."""


class LoadConfig(NamedTuple):
    """A plan for one operand. A task moves `vector` elements, which are neighbours in the stage."""

    layout: StageLayout
    format: Format
    vector: int
    strategy: str
    mechanism: str


class Task(NamedTuple):
    """`source` starts at its vector, for the first stage. It has `rows` rows from there on."""

    source: Matrix
    rows: Value
    k: Value
    offset: Value


def _cyclic(number: Value, lines: int, vectors: int) -> tuple[Value, Value]:
    """Neighbouring threads take neighbouring vectors of a line."""
    return number >> (vectors.bit_length() - 1), number & (vectors - 1)


def _strided(number: Value, lines: int, vectors: int) -> tuple[Value, Value]:
    """Neighbouring threads take neighbouring lines, which suits transposing a source."""
    return number & (lines - 1), number >> (lines.bit_length() - 1)


def _asynchronous(loading: LoadConfig, source: Matrix, count: Value, address: Value) -> None:
    at, exists = _first_element(source)
    _start_copy(loading, address, at - ir.null(), ir.select(exists, count, 0).to(I32))


def _start_copy(
    loading: LoadConfig,
    address: Value,
    at: Value,
    count: Value | None,
    guard: Value | None = None,
) -> None:
    """Of a whole vector, or of `count` elements. The hardware fills the rest with zeros."""
    size, itemsize = loading.vector * loading.format.itemsize, loading.format.itemsize
    opcode = f"cp.async.{'cg' if size == CHUNK else 'ca'}.shared.global"
    read = [] if count is None else [count * itemsize]
    operands = f"[$], [$], {size}" + ", $" * len(read)
    gpu.instruction(opcode, operands, (), address, at, *read, guard=guard)


def _plain(loading: LoadConfig, source: Matrix, count: Value, address: Value) -> None:
    """Through registers, so it takes any alignment, and converts or dequantises on the way."""
    elements = []
    for i in range(loading.vector):
        element = source.at(0, i) if loading.layout.is_along_k else source.at(i, 0)
        bits, is_wanted = ir.Variable(ir.constant(0, loading.format.stored)), count > i
        if isinstance(element, Patches):
            at, exists = _first_element(element)
            element, is_wanted = Matrix(at, element.format, 0, 0), is_wanted & exists
        with ir.when(is_wanted):
            bits.value = element.recoded(loading.format, 0, 0, 1)
        elements.append(bits.value)
    ir.AlignedPointer(gpu.in_shared(address).address).store(ir.join(elements))


def _first_element(source: Matrix) -> tuple[Pointer, Value | bool]:
    return source.element(0, 0) if isinstance(source, Patches) else (source.origin, True)


STRATEGIES = {"cyclic": _cyclic, "strided": _strided}
MECHANISMS: dict[str, Callable[[LoadConfig, Matrix, Value, Value], None]] = {
    "asynchronous": _asynchronous,
    "plain": _plain,
}


class TileLoader:
    """Loads `rows` rows of A, or of B transposed. Make it ahead of the K loop."""

    def __init__(
        self,
        loading: LoadConfig,
        source: Matrix,
        rows: Int,
        depth: Int,
        threads: int,
        runs_often: bool,
    ) -> None:
        self.loading, self.source, self.rows, self.depth = loading, source, rows, depth
        lines, length = loading.layout.shape
        self._numbers = range(0, lines * length // loading.vector, threads)
        is_kept = runs_often and len(self._numbers) <= _MOST_TASKS_KEPT
        self._tasks = [self._task(number) for number in self._numbers] if is_kept else None

    def run(self, stage: Value, k: Value) -> None:
        """Load from `k` on. What lies beyond the operand's edges becomes zeros."""
        if self._tasks is None:
            with ir.loop(self._numbers.stop, step=self._numbers.step) as number:
                self._move(self._task(number), stage, k)
        for task in self._tasks or ():
            self._move(task, stage, k)

    @property
    def tasks(self) -> int:
        """How many each thread has."""
        return len(self._numbers)

    def steps(self, stage: Value, k: Value, guard: Value) -> Iterator[None]:
        """Copy a stage that lies wholly inside K, with no branch and a pause after each task.

        The strategy must be cyclic. A thread's tasks are then at one place in evenly spaced lines,
        and share their arithmetic. Rows beyond the edge may keep old values, which reach no result.
        """
        loading, first = self.loading, self._task(0)
        layout, (lines, length) = loading.layout, loading.layout.shape
        most = lines if layout.is_along_k else loading.vector
        rows, source = ir.greater(ir.lesser(first.rows, most), 0).to(I32), first.source.at(0, k)
        count = rows if not layout.is_along_k and loading.vector > 1 else None
        apart = self._numbers.step * loading.vector // length
        stride = apart * (source.row_stride if layout.is_along_k else source.column_stride)
        # LLVM cannot see through these two, or it would keep a 64-bit value for every task.
        (wanted,), at = (
            gpu.instruction("selp.b32", "$, $, 0, $", [I32], rows, guard),
            source.origin - ir.null(),
        )
        for line in range(0, lines, apart):
            row, step = (line, 0) if layout.is_along_k else (0, line)
            address = layout.moved(stage, first.offset, row, step)
            _start_copy(loading, address, at, count, wanted > row)
            at = gpu.pure("add.s64", "$, $, $", I64, at, ir.as_value(stride))
            yield

    def _task(self, first: Int) -> Task:
        layout, _, vector, strategy, _ = self.loading
        (lines, length), number = layout.shape, thread_number() + ir.as_value(first).to(I32)
        line, place = STRATEGIES[strategy](number, lines, length // vector)
        row, k = (line, place * vector) if layout.is_along_k else (place * vector, line)
        source = self.source.at(row.to(I64), k.to(I64))
        return Task(source, self.rows - row.to(I64), k.to(I64), layout.offset(row, k))

    def _move(self, task: Task, stage: Value, k: Value) -> None:
        loading, steps = self.loading, self.depth - task.k - k
        along, across = (steps, task.rows) if loading.layout.is_along_k else (task.rows, steps)
        count = ir.select(across > 0, ir.greater(ir.lesser(along, loading.vector), 0), 0)
        MECHANISMS[loading.mechanism](loading, task.source.at(0, k), count, stage + task.offset)


def commit() -> None:
    """Close this thread's group of asynchronous copies."""
    gpu.instruction("cp.async.commit_group")


def wait(but: int) -> None:
    """Wait until all but so many of this thread's latest groups have arrived."""
    gpu.instruction("cp.async.wait_group", str(but))
