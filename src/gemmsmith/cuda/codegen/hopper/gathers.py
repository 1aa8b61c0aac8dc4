"""Loads the rows that an array of indices chooses, which TMA cannot do.

The producer's spare warps copy them by `cp.async`, into the swizzled lines that TMA would have
filled. Each thread's copies count as one arrival at the stage's barrier.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES
from gemmsmith.cuda.codegen.hopper.config import GATHERERS, HopperConfig, StagedOperand
from gemmsmith.cuda.codegen.hopper.pipeline import Pipeline
from gemmsmith.cuda.codegen.hopper.scheduler import Scheduler, Tile, buffer
from gemmsmith.ir import I32, I64, Value, gpu

_CHUNK = 16
_GROUP = 8
"""The swizzle repeats after so many lines. A warp copies half of them with one instruction."""


def gather_tiles(
    config: HopperConfig, words: Sequence[Value], pipeline: Pipeline, scheduler: Scheduler
) -> None:
    with scheduler.every_tile() as tile:
        for product in config.passes:
            corners = tile.row, *[tile.column] * len(product.bs)
            operands = zip((product.a, *product.bs), corners, product.offsets, strict=False)
            gathers = [(_Gather(x, words, tile, at), to) for x, at, to in operands if x.gathered]
            with ir.loop(tile.steps(product)) as step, pipeline.empty_stage(None) as stage:
                for gather, offset in gathers:
                    gather.start(stage.address + offset, step)
                opcode = "cp.async.mbarrier.arrive.noinc.shared::cta.b64"
                gpu.instruction(opcode, "[$]", (), stage.full.address)
    gpu.instruction("cp.async.wait_all")


class _Gather:
    """One thread's chunks of a tile's lines, from line `first` on. Each index is read once.

    A line's place is kept as a count of chunks, which takes one register.
    """

    def __init__(
        self, operand: StagedOperand, words: Sequence[Value], tile: Tile, first: Value
    ) -> None:
        assert operand.gathered is not None
        view, depth = operand.gathered
        matrix = view.matrix(partial(buffer, words), [x.to(I64) for x in tile.batch])
        lane, warp = warps.lane_number(), (warps.thread_number() >> 5) - 1
        own, byte = warp * _GROUP + (lane >> 3), (lane & 7) * _CHUNK
        self._operand, self._own = operand, own
        self._offset = own * LINE_BYTES + (byte ^ (own & 7) * _CHUNK)
        self._byte = tile.k * operand.itemsize + byte
        self._end = ir.as_value(depth).to(I32) * operand.itemsize
        if tile.is_padding is not None:  # what is not read becomes zeros
            self._end = ir.select(tile.is_padding, 0, self._end)
        groups = range(0, operand.size, GATHERERS * _GROUP)
        lines = [group + half for group in groups for half in (0, _GROUP // 2)]
        last, self._origin = ir.as_value(operand.extent).to(I32) - 1, matrix.origin - ir.null()
        rows = {x: matrix.address(ir.lesser(first + own + x, last).to(I64), 0) for x in lines}
        self._chunks = {x: ((row - matrix.origin) >> 4).to(I32) for x, row in rows.items()}

    def start(self, stage: Value, step: Value) -> None:
        operand = self._operand
        for box in range(operand.boxes):
            byte = self._byte + step * operand.row_bytes + box * LINE_BYTES
            count = ir.lesser(ir.greater(self._end - byte, 0), _CHUNK)
            start = self._origin + ir.select(count > 0, byte, 0).to(I64)
            for line, chunks in self._chunks.items():
                source = gpu.pure("mad.wide.s32", f"$, $, {_CHUNK}, $", I64, chunks, start)
                swizzle = line % _GROUP * _CHUNK
                target = stage + (self._offset ^ swizzle) + (box * operand.size + line) * LINE_BYTES
                is_last = line + GATHERERS * _GROUP > operand.size
                gpu.instruction(
                    "cp.async.cg.shared.global",
                    f"[$], [$], {_CHUNK}, $",
                    *((), target, source, count),
                    guard=self._own + line < operand.size if is_last else None,
                )
