"""Each thread scans its own run, one value after another, in place in shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import VECTOR_BYTES
from gemmsmith.cuda.codegen.scans.threads import Threads
from gemmsmith.ir import U32, Value


class Runs:
    """`heads` has a bit for each value of the run that starts a segment."""

    def __init__(self, threads: Threads, heads: Value | None) -> None:
        self.threads, self.config, self.heads = threads, threads.config, heads
        self.row = threads.number * self.config.pitch

    def total(self) -> Value:
        """Of the values from the last head on."""
        config = self.config
        running = config.operator.empty(config.local)
        for i, x in enumerate(self._values()):
            running = config.operator.combine(self.restarted(running, self.heads, i), x)
        return running.to(config.wide)

    def forget_tests(self) -> None:
        """ptxas would otherwise keep the test of each bit from `total` until `scan`, and spill."""
        if self.heads is not None and self.config.cuts.grain == 1:
            self.heads = warps.opaque_copy(self.heads)

    def scan(self, carry: Value) -> None:
        """Replace the values by their results. The `carry` is the total before the run."""
        config, size = self.config, self.config.problem.target.itemsize
        running, results = carry.to(config.local), []
        for i, x in enumerate(self._values()):
            before = self.restarted(running, self.heads, i)
            running = config.operator.combine(before, x)
            results.append(before if config.problem.how.exclusive else running)
            if config.kept > 1:
                if len(results) % config.kept == 0:
                    self.keep(self.row, i // config.kept, running)
            elif len(results) * size == VECTOR_BYTES:
                bits = self.encoded(ir.join(results[:: -1 if config.stores.is_flipped else 1]))
                self.threads.shared(self.row + (i + 1 - len(results)) * size).store(bits.view(U32))
                results = []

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

    def restarted(self, running: Value, heads: Value | None, i: int) -> Value:
        """The total that value `i` of a run is added to."""
        if heads is None or i % self.config.cuts.grain:
            return running
        is_head = heads.view(U32)[i // 32] & 1 << i % 32 != 0
        return ir.select(is_head, self.config.operator.empty(running.type), running)

    def _values(self) -> Iterator[Value]:
        config, format = self.config, self.config.problem.source.format
        for start in range(config.source_offset, config.row_bytes, VECTOR_BYTES):
            words = self.threads.shared(self.row + start).load(U32.vector(4))
            values = format.decode_as(words.view(format.stored), config.local)
            for lane in range(values.type.lanes):
                yield values[lane ^ config.loads.flip(format.itemsize)]
