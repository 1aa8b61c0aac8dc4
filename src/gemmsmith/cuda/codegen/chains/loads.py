"""The producer's work: a cell's rows of each A, and then its keys of each stream, by TMA."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.chains.cells import Arrays, Cell, chosen_cells
from gemmsmith.cuda.codegen.chains.config import ChainConfig
from gemmsmith.cuda.codegen.chains.rings import Rings
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, StagedOperand
from gemmsmith.cuda.codegen.hopper.rings import Ring
from gemmsmith.cuda.codegen.hopper.tma import Plane
from gemmsmith.ir import I32, Value


def produce(
    config: ChainConfig, maps: Sequence[Value], words: Sequence[Value], rings: Rings
) -> None:
    """Loads start in the order in which their stages come free, so none waits behind another.

    The early streams are a step ahead of the others, and the rows follow their first step.
    """
    streams = [(stream, rings.stream(number)) for number, stream in enumerate(config.streams)]
    step, zero = config.tiling.keys, ir.constant(0, I32)
    with chosen_cells(config, words, rings.cells) as cell, ir.when(cell.first < cell.stop):
        arrays = Arrays(config, maps, words, cell.matrix)
        planes = [arrays.plane(stream.operand.array) for stream in config.streams]

        def load_streams(are_early: bool, key: Value) -> None:
            for ((operand, is_early), ring), plane in zip(streams, planes, strict=True):
                if is_early == are_early:
                    corner = (key, zero) if is_early else (zero, key)
                    with ring.empty_stage(operand.nbytes) as stage:
                        _load(operand, plane, corner, *stage)

        load_streams(True, cell.first)
        _load_rows(config, arrays, cell, rings.rows)
        with ir.loop(cell.first, cell.stop, step=step) as key:
            with ir.when(key + step < cell.stop):
                load_streams(True, key + step)
            load_streams(False, key)
    warps.let_next_kernel_start(ir.as_value(config.overlaps_next) != 0)


def _load_rows(config: ChainConfig, arrays: Arrays, cell: Cell, ring: Ring) -> None:
    nbytes, _ = config.shared.rings[-1]
    with ring.empty_stage(nbytes) as (target, full):
        for a in (link.product.a for link in config.firsts):
            plane = arrays.plane(a.array)
            for consumer in range(config.tiling.consumers):
                _load(
                    a, plane, (cell.row + consumer * SLAB_ROWS, ir.constant(0, I32)), target, full
                )
                target += a.nbytes


def _load(
    operand: StagedOperand, plane: Plane, corner: tuple[Value, Value], target: Value, full: Barrier
) -> None:
    """From a row or column, and a step of K, on. All that lies beyond an edge must be zeros."""
    line, position = corner if operand.is_along_k else corner[::-1]
    for box in range(operand.boxes):
        address = target + box * operand.lines * operand.line_bytes
        plane.load(address, position + box * operand.line_length, line, full)
