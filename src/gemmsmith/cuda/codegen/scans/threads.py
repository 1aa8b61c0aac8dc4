"""A thread's place in a tile, and how the threads of a block combine their totals in order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import VECTOR_BYTES, ScanConfig
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I32, I64, U32, AlignedPointer, Int, Value, gpu, when
from gemmsmith.kernel.scan_operators import State, chosen


class Partial(NamedTuple):
    """The total of some neighbours. If a segment `restarts` among them, only of those since."""

    value: State
    restarts: Value | bool = False


class Threads:
    def __init__(self, config: ScanConfig) -> None:
        self.config, self.tile = config, config.tile
        self.number = warps.thread_number().view(U32) % self.tile.threads
        self.lane = self.number % WARP
        self.line, self.part = self.number % self.tile.lines, self.number // self.tile.lines
        self.nothing = Partial(config.operator.empty(config.wide))
        self._shared = gpu.shared_memory()

    def address(self, offset: Int) -> Value:
        return self._shared + (offset if isinstance(offset, int) else offset.to(I32))

    def shared(self, offset: Int) -> AlignedPointer:
        return AlignedPointer(gpu.in_shared(self.address(offset)).address)

    @contextmanager
    def broadcast(self) -> Iterator[list[Value]]:
        """The first warp runs the body, and fills the list with up to two of its first lane's
        words. Afterwards every thread has them.
        """
        words: list[Value] = []
        places = [self.shared(self.config.mailbox_offset + i * ir.WORD) for i in (0, 1)]
        with when(self.number < WARP):
            yield words
            with when(self.number == 0):
                for word, place in zip(words, places, strict=False):
                    place.store(word)
        warps.barrier()
        words[:] = [place.load(I64) for place in places[: len(words)]]

    def joined(self, earlier: Partial, later: Partial) -> Partial:
        both = self.config.operator.combine(earlier.value, later.value)
        return Partial(chosen(later.restarts, later.value, both), earlier.restarts | later.restarts)

    def scan_warp(self, own: Partial) -> tuple[Partial, Partial]:
        """The total of the parts of this line that the warp has before this one, and up to it."""
        lines = self.tile.warp_lines
        if lines == WARP:
            return self.nothing, own
        for distance in (lines << i for i in range(self.tile.warp_parts.bit_length() - 1)):
            own = _chosen(self.lane >= distance, self.joined(_below(own, distance), own), own)
        return _chosen(self.lane >= lines, _below(own, lines), self.nothing), own

    def scan(self, own: Partial) -> tuple[Partial, Partial]:
        """The total of the parts of this line before this thread's, and that of them all."""
        tile = self.tile
        if tile.parts == 1:
            return self.nothing, own
        within, inclusive = self.scan_warp(own)
        warp = self.part // tile.warp_parts
        with when(self.lane >= WARP - tile.warp_lines):
            self._write(warp, inclusive)
        warps.barrier()
        before, total = self.nothing, self._read(0, own)
        for other in range(1, tile.parts // tile.warp_parts):
            before = _chosen(warp == other, total, before)
            total = self.joined(total, self._read(other, own))
        return self.joined(before, within), total

    def _slot(self, warp: Int, word: int) -> AlignedPointer:
        config, number = self.config, warp * self.tile.lines + self.line
        return self.shared(config.totals_offset + number * config.total_bytes + word * VECTOR_BYTES)

    def _write(self, warp: Value, total: Partial) -> None:
        """Whether it restarts goes beside the first word."""
        for i, word in enumerate(total.value):
            flags = [] if i or isinstance(total.restarts, bool) else [total.restarts.to(I64)]
            self._slot(warp, i).store(ir.join([word.view(I64), *flags]))

    def _read(self, warp: int, like: Partial) -> Partial:
        wide = self.config.wide
        others = [self._slot(warp, i).load(wide) for i in range(1, len(like.value))]
        if isinstance(like.restarts, bool):
            return Partial((self._slot(warp, 0).load(wide), *others))
        words = self._slot(warp, 0).load(I64.vector(2))
        return Partial((words[0].view(wide), *others), words[1].to(I32) != 0)


def _below(x: Partial, distance: int) -> Partial:
    value = tuple(warps.shuffled(word, "up", distance) for word in x.value)
    if isinstance(x.restarts, bool):
        return Partial(value)
    return Partial(value, warps.shuffled(x.restarts.to(I32), "up", distance) != 0)


def _chosen(condition: Value, x: Partial, y: Partial) -> Partial:
    value = chosen(condition, x.value, y.value)
    if x.restarts is False and y.restarts is False:
        return Partial(value)
    return Partial(value, ir.select(condition, x.restarts, y.restarts))
