"""Checks that the carries were the sequential loop's, and runs that loop if any was not.

Each run must start where the one before it ended. A thread that finds otherwise sets a flag. The
next launch does nothing unless that is set, and otherwise gives each segment to one thread.
"""

from __future__ import annotations

from collections.abc import Callable

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import STATE_BYTES, ScanConfig
from gemmsmith.cuda.codegen.scans.look_back import awaited, leaves, publish
from gemmsmith.cuda.codegen.scans.segments import segments_of
from gemmsmith.cuda.codegen.scans.threads import Threads
from gemmsmith.cuda.codegen.scans.transfers import store_if
from gemmsmith.ir import F64, I64, U32, WORD, Int, Pointer, Span, Value, Variable, loop, when
from gemmsmith.kernel.matrices import coordinates
from gemmsmith.kernel.scan_operators import Running
from gemmsmith.kernel.scans import type_to_store

_FLAG = WORD
"""Its place in the state buffer, after the counter."""

_IN_FLIGHT = 16


class Checker:
    """For one block's chunk."""

    def __init__(self, threads: Threads, buffer: Value) -> None:
        self._threads, self._buffer = threads, buffer
        self._is_first, self._continues = Variable(True), Variable(False)
        self._start, self._end = (Variable(ir.constant(0, F64)) for _ in range(2))

    def check_tile(self, start: Value, end: Value, heads: Value | None) -> None:
        """From the result before this thread's run, and its last."""
        threads, (count, lines, _) = self._threads, self._threads.tile
        ends = threads.config.ends_offset
        threads.shared(ends + threads.number * WORD).store(end)
        warps.barrier()
        earlier = threads.shared(ends + (threads.number - lines) % count * WORD).load(F64)
        continues, leads = ir.as_value(heads is None or heads & 1 == 0), threads.part == 0
        is_known = continues & ~(leads & self._is_first.value)
        self._compare(is_known, start, ir.select(leads, self._end.value, earlier))
        self._start.value = ir.select(self._is_first.value, start, self._start.value)
        self._continues.value = ir.select(self._is_first.value, continues, self._continues.value)
        self._end.value, self._is_first.value = earlier, False

    def check_neighbour(self, strip: Int, number: Value) -> None:
        """The block before has started, and it publishes its end before it waits for another's."""
        threads, config = self._threads, self._threads.config
        node_bytes, leads = threads.tile.lines * config.state_bytes, threads.part == 0
        own = leaves(threads, self._buffer, strip) + number * node_bytes
        own += config.state_bytes - STATE_BYTES
        publish(own, self._end.value, leads)
        with when(leads & self._continues.value & (number > 0)):
            self._compare(ir.as_value(True), self._start.value, awaited(own - node_bytes, F64))

    def _compare(self, applies: Value, predicted: Value, found: Value) -> None:
        is_wrong = applies & ~self._threads.config.operator.agrees(predicted, found)
        store_if(is_wrong, self._buffer + _FLAG, ir.constant(1, U32))


def repair(config: ScanConfig, buffer: Callable[[Int], Pointer], cell: Value) -> None:
    problem, operator = config.problem, config.operator
    assert config.flag_buffer is not None and config.repairers is not None
    with when((buffer(config.flag_buffer) + _FLAG).load(U32) == 0):
        ir.leave()
    segments, count = segments_of(problem, buffer), ir.as_value(problem.segments)
    for size in problem.shape[:-1]:
        count *= size
    first = cell * config.tile.threads + warps.thread_number().to(I64)
    with loop(first, count, step=config.repairers) as task:
        number, *place = coordinates(task, (problem.segments, *problem.shape[:-1]))
        arrays = (x.matrix(buffer, place[:-1]).at(place[-1], 0) for x in problem.arrays)
        sources, target, initial = [next(arrays) for _ in problem.sources], next(arrays), [*arrays]
        running = Running(operator.start(F64, initial[0].read(F64, 0, 0) if initial else None))
        with ir.blocks(segments.part_in(number, Span(0, problem.length)), _IN_FLIGHT) as few:
            positions = [ir.lesser(few.start + i, few.stop - 1) for i in range(_IN_FLIGHT)]
            loaded = [[x.read(F64, 0, position) for x in sources] for position in positions]
            for i, (position, values) in enumerate(zip(positions, loaded, strict=True)):
                before, running.state = running.state, operator.step(running.state, *values)
                result = operator.result(before if problem.how.exclusive else running.state)
                bits = target.format.encode(result.to(type_to_store(target, F64)))
                address = target.address(0, position) - ir.null()
                store_if(ir.as_value(few.size > i), address, bits.view(bits.type.unsigned))
