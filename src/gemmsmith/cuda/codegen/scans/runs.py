"""Each thread scans its own run, one value after another, in place in shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import VECTOR_BYTES, Access
from gemmsmith.cuda.codegen.scans.threads import Threads
from gemmsmith.ir import U32, Value
from gemmsmith.kernel.scan_operators import State, chosen
from gemmsmith.kernel.views import View


class Runs:
    """`heads` has a bit for each value of the run that starts a segment."""

    def __init__(self, threads: Threads, heads: Value | None) -> None:
        self.threads, self.config, self.heads = threads, threads.config, heads
        self.row = threads.number * self.config.pitch

    def total(self) -> State:
        """Of the values from the last head on."""
        operator = self.config.operator
        running = empty = operator.empty(self.config.local)
        for i, values in enumerate(self._values()):
            running = operator.step(self.restarted(running, empty, self.heads, i), *values)
        return tuple(word.to(self.config.wide) for word in running)

    def forget_tests(self) -> None:
        """ptxas would otherwise keep the test of each bit from `total` until `scan`, and spill."""
        if self.heads is not None and self.config.cuts.grain == 1:
            self.heads = warps.opaque_copy(self.heads)

    def scan(self, carry: State, initial: Value | None) -> State:
        """Replace the values by their results, from the state before the run to that after it."""
        config, operator = self.config, self.config.operator
        running = tuple(word.to(config.local) for word in carry)
        start = operator.start(config.local, initial)
        size, results = config.problem.target.itemsize, []
        for i, values in enumerate(self._values()):
            before = self.restarted(running, start, self.heads, i)
            running = operator.step(before, *values)
            results.append(operator.result(before if config.problem.how.exclusive else running))
            if config.kept > 1:
                if len(results) % config.kept == 0:
                    self.keep(self.row, i // config.kept, results[-1])
            elif len(results) * size == VECTOR_BYTES:
                bits = self.encoded(ir.join(results[:: -1 if config.stores.is_flipped else 1]))
                self.threads.shared(self.row + (i + 1 - len(results)) * size).store(bits.view(U32))
                results = []
        return running

    def keep(self, row: Value, number: ir.Int, results: Value) -> None:
        """Write results into a row, from this place on."""
        offset = row + number * self.config.problem.target.itemsize
        self.threads.shared(offset).store(self.encoded(results))

    def encoded(self, results: Value) -> Value:
        """A narrow float's format takes wide sums as they are, so that they are rounded once."""
        format = self.config.problem.target.format
        return format.encode(
            results.to(format.carried) if format.carried == format.stored else results
        )

    def restarted(self, running: State, start: State, heads: Value | None, i: int) -> State:
        """The state that value `i` of a run joins."""
        if heads is None or i % self.config.cuts.grain:
            return running
        return chosen(heads.view(U32)[i // 32] & 1 << i % 32 != 0, start, running)

    def _values(self) -> Iterator[tuple[Value, ...]]:
        config = self.config
        each = map(self._of_source, config.problem.sources, config.loads, config.source_offsets)
        return zip(*each, strict=True)

    def _of_source(self, source: View, access: Access, offset: int) -> Iterator[Value]:
        format = source.format
        for start in range(0, self.threads.tile.run * format.itemsize, VECTOR_BYTES):
            words = self.threads.shared(self.row + offset + start).load(U32.vector(4))
            values = format.decode_as(words.view(format.stored), self.config.local)
            for lane in range(values.type.lanes):
                yield values[lane ^ access.flip(format.itemsize)]
