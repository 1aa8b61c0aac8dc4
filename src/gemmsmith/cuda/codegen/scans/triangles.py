"""A warp scans its threads' runs on tensor cores, if they are of 16-bit floats.

A piece A has 16 values from each of 16 runs. With U upper triangular ones and J all ones, A U has
the sums within the piece, and A J its totals, which are carried to the next piece in float32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.ampere.atoms import TensorAtom
from gemmsmith.cuda.codegen.scans.config import PIECE, VECTOR_BYTES
from gemmsmith.cuda.codegen.scans.runs import Runs
from gemmsmith.cuda.codegen.scans.threads import Threads
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import F32, U32, Value, gpu
from gemmsmith.kernel.scan_operators import Running, State

_WITHIN_PIECES = 0xFFFE_FFFE_FFFE_FFFE
_ROWS = range(0, WARP, 8)
"""A thread gets results from these runs of its warp, counted from the number of its quad."""


class Triangles(Runs):
    """A warp scans value by value instead if a segment starts within one of its pieces, or if it
    has a NaN or an infinity, which the zeros of U would spread to earlier values.
    """

    def __init__(self, threads: Threads, heads: Value | None, atom: TensorAtom) -> None:
        super().__init__(threads, heads)
        self._atom, self._starts = atom, range(0, threads.tile.run, PIECE)
        self._quad, self._member = threads.lane // 4, threads.lane % 4
        self._first_row = (threads.number - threads.lane) * self.config.pitch
        self._ones = self._constant(lambda k, column: k >= 0, 0)
        self._heads = [None] * len(_ROWS) if heads is None else [*self._of_rows(heads)]

    def total(self) -> State:
        if self.config.cuts.grain >= PIECE:
            return (self._total(),)
        total = Running(self.threads.nothing.value)
        with ir.branch(warps.any_lane(self._has_inner_head())) as (by_value, by_piece):
            with by_value:
                total.state = super().total()
            with by_piece:
                total.state = (self._total(),)
        return total.state

    def scan(self, carry: State, initial: Value | None) -> State:
        """Sums are never checked, so this gives no state."""
        totals = (x for start in self._starts for x in self._totals(self._pieces(start)))
        everything = reduce(operator.add, totals)
        is_unfit = (everything - everything != 0) | self._has_inner_head()
        warps.sync_warp()
        with ir.branch(warps.any_lane(is_unfit)) as (by_value, by_piece):
            with by_value:
                super().scan(carry, initial)
            with by_piece:
                self._scan(self._of_rows(carry[0].to(F32)))
        return ()

    def _total(self) -> Value:
        totals = [ir.constant(0, F32)] * len(_ROWS)
        for start in self._starts:
            added = self._totals(self._pieces(start))
            totals = [*map(operator.add, self._carried(totals, start), added)]
        offered = totals[0]
        for i in range(1, len(_ROWS)):
            offered = ir.select(self._member == i, totals[i], offered)
        holder = self.threads.lane % 8 * 4 + self.threads.lane // 8
        return warps.shuffled(offered, "idx", holder).to(self.config.wide)

    def _scan(self, carries: list[Value]) -> None:
        config, problem = self.config, self.config.problem
        loads, stores = config.loads[0].flip(2), config.stores.flip(problem.target.itemsize)
        gap = int(problem.how.exclusive)
        upper = {
            left: self._constant(lambda k, column: (k ^ loads) + gap <= column ^ stores, left)
            for left in (0, 8)
        }
        rows = [self._first_row + (self._quad + row) * config.pitch for row in _ROWS]
        for start in self._starts:
            pieces, carries = self._pieces(start), self._carried(carries, start)
            warps.sync_warp()
            for left in upper if config.kept == 1 else ():
                sums = self._products(pieces, upper[left])
                for row, carry, pair in zip(rows, carries, sums, strict=True):
                    self.keep(row, start + left + 2 * self._member, carry + ir.join(pair))
            carries = [*map(operator.add, carries, self._totals(pieces))]
            if config.kept > 1 and (start + PIECE) % config.kept == 0:
                with ir.when(self._member == 0):
                    for row, total in zip(rows, carries, strict=True):
                        self.keep(row, start // config.kept, total)

    def _has_inner_head(self) -> Value:
        if self.heads is None or self.config.cuts.grain >= PIECE:
            return ir.as_value(False)
        return self.heads & _WITHIN_PIECES != 0

    def _of_rows(self, x: Value) -> list[Value]:
        return [warps.shuffled(x, "idx", self._quad + row) for row in _ROWS]

    def _carried(self, totals: list[Value], start: int) -> list[Value]:
        zero, rows = self.config.operator.empty(F32), zip(totals, self._heads, strict=True)
        return [self.restarted((total,), zero, heads, start)[0] for total, heads in rows]

    def _pieces(self, start: int) -> list[list[Value]]:
        """Of the warp's first 16 runs, and of the others. Each lane points at half of a row."""
        config, lane = self.config, self.threads.lane
        own = self._first_row + lane % PIECE * config.pitch + lane // PIECE * VECTOR_BYTES
        opcode, operands = "ldmatrix.sync.aligned.m8n8.x4.shared.b16", f"{gpu.registers(4)}, [$]"
        offsets = (config.source_offsets[0] + 2 * start + row * config.pitch for row in (0, PIECE))
        return [
            gpu.instruction(opcode, operands, [U32] * 4, self.threads.address(own + offset))
            for offset in offsets
        ]

    def _products(self, pieces: list[list[Value]], b: list[Value]) -> list[list[Value]]:
        """Two neighbouring columns for each of this thread's rows."""
        results = [self._atom.multiply_add(a, b, [ir.constant(0, F32)] * 4) for a in pieces]
        return [four[i : i + 2] for four in results for i in (0, 2)]

    def _totals(self, pieces: list[list[Value]]) -> list[Value]:
        return [pair[0] for pair in self._products(pieces, self._ones)]

    def _constant(self, is_one: Callable[[Value, Value], Value], left: int) -> list[Value]:
        """This thread's part of eight columns of a matrix of ones and zeros."""
        one, column = self._atom.b.encode_exact(ir.constant(1, F32)), self._quad + left
        pairs = [[2 * self._member + k + i for i in (0, 1)] for k in (0, 8)]
        return [
            ir.join([ir.select(is_one(k, column), one, 0) for k in pair]).view(U32)
            for pair in pairs
        ]
