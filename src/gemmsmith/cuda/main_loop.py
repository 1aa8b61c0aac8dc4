"""The GPU's main loop. A block computes a tile of the output, and each of its warps a part of that.

K goes by in stages of shared memory. While the warps multiply one, the next ones are on their way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.cuda import loaders, warps
from gemmsmith.cuda.atoms import Staged, Sums
from gemmsmith.cuda.blueprint import WARP_COLUMNS, Blueprint, Multiplying
from gemmsmith.cuda.loaders import Job
from gemmsmith.cuda.sinks import Sink, Source
from gemmsmith.cuda.stages import STAGE_DEPTH_BYTES
from gemmsmith.ir import I32, I64, Int, Pointer, Span, Type, Value, Variable, gpu, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches
from gemmsmith.kernel.work import Item, groups


def main_loop(plan: Blueprint, buffer: Callable[[Int], Pointer], cell: Value) -> None:
    problem, cut, tiles = plan.problem, plan.problem.cut, plan.tiles
    stage_bytes = (tiles.rows + tiles.columns) * STAGE_DEPTH_BYTES
    shared = gpu.shared_memory(plan.stages * stage_bytes) if plan.terms else None
    ends = cut and cut.ends.matrix(buffer, ())
    item = plan.grid.item(cell)
    sink = Sink(plan, buffer, item, *_places(plan, item))
    with groups(cut, ends, item, item.rows) as group:
        planes = []
        for i, term in enumerate(problem.terms):
            depth = group.depth or Span(0, term.depth)
            a = term.a.matrix(buffer, item.batch, group.number).at(0, depth.start)
            b = term.b.matrix(buffer, item.batch, group.number).at(depth.start, 0)
            if shared is None:
                planes.append(_directly(a, b, depth.size, Type.of(problem.dtype), sink))
                continue
            a, b = a.at(item.rows.start, 0), b.at(0, item.columns.start).T
            jobs = (
                Job(plan.terms[i].a, a, item.rows.size, depth.size, tiles.threads),
                Job(plan.terms[i].b, b, item.columns.size, depth.size, tiles.threads),
            )
            planes.append(_from_registers(_multiply(plan, plan.terms[i], jobs, shared)))
        sink.take(planes, group)
    sink.close()


def _multiply(plan: Blueprint, term: Multiplying, jobs: tuple[Job, Job], shared: Value) -> Sums:
    (a, b), stages, zero = jobs, plan.stages, ir.constant(0, term.atom.sums)
    sums = [
        [[Variable(zero), Variable(zero)] for _ in range(WARP_COLUMNS // 8)]
        for _ in range(plan.tiles.warp_rows // 8)
    ]
    step, corner = term.a.layout.depth, _warp_corner(plan)
    turns = (a.depth + (step - 1)) // step

    def stage(turn: Value) -> tuple[Value, Value]:
        start = shared + turn.to(I32) % stages * (term.a.layout.nbytes + term.b.layout.nbytes)
        return start, start + term.a.layout.nbytes

    with loop(1 - stages, turns) as turn:  # the first turns only fill the pipeline
        loaders.wait(but=stages - 2)
        warps.barrier()  # this turn's stage is whole, and everyone has finished with the last
        upcoming = turn + (stages - 1)
        with when(upcoming < turns):
            for job, address in zip(jobs, stage(upcoming), strict=True):
                job.run(address, upcoming * step)
        loaders.commit()
        with when(turn >= 0):
            layouts = a.loading.layout, b.loading.layout
            left, right = map(Staged, stage(turn), layouts, corner)
            term.atom.multiply(left, right, sums)
    warps.barrier()  # another term or group may reuse the stages
    return sums


def _warp_corner(plan: Blueprint) -> tuple[Value, Value]:
    warp, across = warps.thread_number() // warps.WARP, plan.tiles.columns // WARP_COLUMNS
    return warp // across * plan.tiles.warp_rows, warp % across * WARP_COLUMNS


def _places(plan: Blueprint, item: Item) -> tuple[list[Value], list[Value]]:
    """The rows in which this thread has sums, and the first column of each of its pairs."""
    if plan.tiles.warp_rows:
        (top, left), (g, t) = _warp_corner(plan), warps.quad_place()
        row, column = top + g, left + 2 * t
    else:
        place = 2 * warps.thread_number()
        row, column = place // plan.tiles.columns, place % plan.tiles.columns
    row, column = item.rows.start + row.to(I64), item.columns.start + column.to(I64)
    rows = [row + i for i in range(0, plan.tiles.warp_rows or 1, 8)]
    return rows, [column + j for j in range(0, WARP_COLUMNS if plan.tiles.warp_rows else 1, 8)]


def _from_registers(sums: Sums) -> Source:
    return lambda i, j, count: ir.join([total.value for total in sums[i][j]])


def _directly(a: Matrix, b: Matrix, depth: Int, type: Type, sink: Sink) -> Source:
    """A depthwise convolution uses no patch twice, so each thread reads its own."""

    def total(row: Value, column: Value) -> Value:
        running = Variable(ir.constant(0, type))
        with loop(depth) as k:
            if isinstance(a, Patches):
                image, place, channel, weight = a, (row, k), column, b.read(type, k, column)
            else:
                assert isinstance(b, Patches)
                image, place, channel, weight = b, (k, column), row, a.read(type, row, k)
            plane = replace(image, origin=image.origin + channel * image.windows.channel_step)
            at, exists = plane.element(*place)
            with when(exists):
                value = Matrix(at, image.format, 0, 0).read(type, 0, 0)
                running.value = ir.multiply_add(value, weight, running.value)
        return running.value

    def pair(i: int, j: int, count: Int | None) -> Value:
        second = 1 if count is None else count - 1
        return ir.join([total(sink.rows[i], sink.columns[j] + lane) for lane in (0, second)])

    return pair
