"""Runs the epilogues of a product's sections on a strip, head by head."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.cpu.codegen.config import KernelConfig
from gemmsmith.cpu.codegen.sinks import Place, Sink, Split, drain
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.ir import Int, Span, Value
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix, coordinates
from gemmsmith.kernel.problem import Problem


def drain_heads(
    config: KernelConfig,
    worker: Worker,
    batch: Sequence[Int],
    place: Place,
    planes: Sequence[Matrix],
) -> None:
    """`planes` has the strip's accumulators. Its columns are whole heads."""
    problem, regions, matrix = config.problem, iter(config.scratch.buffers), ir.as_value(0)
    for coordinate, size in zip(batch, problem.shape, strict=False):
        matrix = matrix * size + coordinate
    top = matrix * problem.rows + place.rows.start
    vectors = config.tiling.atom.lanes, config.target.vector_bytes
    for section in problem.sections:
        assert section.heads is not None
        first, width, columns, step, parts = section.heads
        buffers = [
            next(regions).matrix(worker.scratch.pointer(), format_of(buffer.dtype))
            for buffer in section.epilogue.buffers
        ]
        start = ir.greater(place.columns.start // width - first, 0)
        stop = ir.lesser(place.columns.stop // width - first, section.shape[0])
        whole = Split(Span(0, columns), 0) if section.epilogue.reductions else None
        with (
            ir.when(start < stop),
            _matrices(section, top, place.rows.size) as (done, own, rows),
            ir.loop(start, stop) as head,
        ):
            left = (first + head) * width - place.columns.start
            accumulators = [planes[term].at(done, left + column) for term, column in parts]
            stepped = [replace(x, column_stride=step * x.itemsize) for x in accumulators]
            matrices = tuple(view.matrix(worker.buffer, (head, *own)) for view in section.views)
            sink = Sink(section.epilogue, matrices, *vectors, from_registers=False)
            drain(sink, (*stepped, *buffers), (), Place(rows, Span(0, columns), None, whole), 0)


@contextmanager
def _matrices(
    section: Problem, top: Value, count: Int
) -> Iterator[tuple[Value, list[Value], Span]]:
    """Run the body for each matrix that has some of `count` rows, numbered through the whole batch.

    It is told how many of those came before, the matrix's coordinates, and its own rows.
    """
    cursor = ir.Variable(0)
    with ir.repeat() as leave_if:
        done = cursor.value
        leave_if(done >= count)
        *batch, row = coordinates(top + done, section.shape[1:-1])
        size = ir.lesser(count - done, section.rows - row)
        cursor.value = done + size
        yield done, batch, Span(row, size)
