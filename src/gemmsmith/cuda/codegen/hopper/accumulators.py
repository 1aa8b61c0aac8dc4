"""A consumer's accumulators for one pass, and how it runs a tile's stages through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, pairwise

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper import pieces, wgmma
from gemmsmith.cuda.codegen.hopper.config import Pass
from gemmsmith.cuda.codegen.hopper.decoding import Decoder
from gemmsmith.cuda.codegen.hopper.pipeline import Pipeline
from gemmsmith.cuda.codegen.hopper.scales import TileScales
from gemmsmith.graph.products import Turn
from gemmsmith.ir import F32, Int, Value, Variable

Errands = Sequence[Callable[[], None]]

_DECODED_TOGETHER = 2
"""Fragments that share a fence. One for each is 5% slower, and more gain nothing."""


class Accumulator:
    """The tensor cores add all of K into these. `top` is the warpgroup's first row in the tile."""

    under_way: Callable[[Value], None] | None = None
    """Is given a guard, which holds once: when two stages have been issued, or the only one."""

    errands: Errands = ()
    """Are run at even intervals of K, unless the accumulator promotes and so has no room."""

    turn: Turn | None = None
    """Of A's pairs. Only one that passes through registers as float32 can have it."""

    _continues = False

    def __init__(self, product: Pass, slabs: int, top: Value) -> None:
        self._product, self._top = product, top
        self._slabs = [wgmma.new_slab(product) for _ in range(slabs)]

    def run(
        self, pipeline: Pipeline, steps: Callable[[], Value], issued: Callable[[], None]
    ) -> None:
        """Multiply each stage as it fills, and release it once the next one is under way.

        `issued` is called when the last stage's instructions have been.
        """
        a, b = self._top * self._product.a.row_step, self._product.a.nbytes
        with pipeline.filled_stage() as stage:
            self._multiply(stage + a, stage + b, adds=self._continues)
        if self.under_way:
            self.under_way(steps() <= 1)
        parts = len(self.errands) + 1
        edges: list[Int] = [
            1,
            *(ir.greater(steps() // parts * i, 1) for i in range(1, parts)),
            steps(),
        ]
        for (start, stop), errand in zip(pairwise(edges), [*self.errands, None], strict=True):
            with ir.loop(start, stop) as step, pipeline.filled_stage() as stage:
                self._multiply(stage + a, stage + b, adds=True)
                if self.under_way:
                    self.under_way(step == 1)
                wgmma.wait(self._slabs, pending=1)
                pipeline.release_previous()
            if errand:
                errand()
        issued()
        wgmma.wait(self._slabs)
        pipeline.release_previous()

    def _multiply(self, a: Value, b: Value, adds: bool) -> None:
        product, (left, right) = self._product, (self._product.a, self._product.bs[0])
        a, b = wgmma.descriptor(left, a), wgmma.descriptor(right, b)
        wgmma.fence()
        for k in range(0, product.atom.depth, product.atom.step):
            for number, slab in enumerate(self._slabs):
                own = wgmma.advanced(a, left, k, number), wgmma.advanced(b, right, k)
                wgmma.multiply(product, slab, *own, adds=adds or k > 0)
        wgmma.commit()

    def scale(self, factor: Value) -> None:
        for register in chain(*self._slabs):
            register.value *= factor

    def continue_from(self, earlier: Accumulator) -> None:
        """Add to the sums of an earlier pass, in its registers."""
        self._slabs, self._continues = earlier._slabs, True

    def fragment(self, slab: int, term: int, i: int, j: int) -> Value:
        """Fragment (i, j) of the product with this pass's B number `term`."""
        first = term * self._product.bs[0].size // 2 + 4 * j + 2 * i
        return ir.join([register.value for register in self._slabs[slab][first : first + 2]])


class PromotedAccumulator(Accumulator):
    """The tensor cores add one period of K for one slab. That is then scaled and added to these.

    While one consumer promotes, the others keep the tensor cores busy.
    """

    def __init__(self, product: Pass, slabs: int, top: Value, scales: TileScales) -> None:
        self._product, self._top, self._scales = product, top, scales
        zero = ir.constant(0, F32)
        self._slabs = [[Variable(zero) for _ in range(product.columns // 2)] for _ in range(slabs)]
        self._recent = wgmma.new_slab(product)
        # If ptxas saw that a period starts afresh, it would give each slab's its own registers.
        self._never = slabs > 1 and ir.as_value(product.steps) < 0

    def run(
        self, pipeline: Pipeline, steps: Callable[[], Value], issued: Callable[[], None]
    ) -> None:
        atom = self._product.atom
        periods = [(slab, k) for slab in range(len(self._slabs)) for k in self._starts]
        decoder = Decoder(atom, self._product.a, self._top) if atom.codes else None
        # While the tensor cores work, if a later period gives the loads time to arrive.
        loads_late = self._scales.exist and len(periods) > 1 and not decoder
        with ir.loop(steps()) as step:
            if not loads_late:
                self._scales.advance(step)
            with pipeline.filled_stage() as stage:
                if decoder:
                    decoder.begin(stage + self._product.starts[0])
                for slab, k in periods:
                    self._start_period(stage, slab, k, decoder)
                    if loads_late and (slab, k) == periods[0]:
                        self._scales.advance(step)
                        warps.sync_warp()  # or ptxas would put off the loads
                    self._finish_period(stage, slab)
                    if (slab, k) != periods[-1]:
                        self._promote(slab, k)
            pipeline.release_previous()
            self._promote(*periods[-1])
        issued()
        self._scales.finish(self._slabs)

    @property
    def _starts(self) -> range:
        return range(0, self._product.atom.depth, self._product.atom.period)

    def _start_period(self, stage: Value, slab: int, first: int, decoder: Decoder | None) -> None:
        product, atom, (right,) = self._product, self._product.atom, self._product.bs
        b = wgmma.descriptor(right, stage + product.starts[1])
        steps = range(first, first + atom.period, atom.step)
        each = _DECODED_TOGETHER if decoder else len(steps)
        for together in (steps[i : i + each] for i in range(0, len(steps), each)):
            left: Sequence[Value | Sequence[Value]]
            if decoder:
                left = [decoder.fragment(slab, k, self._scales) for k in together]
            else:
                start = wgmma.descriptor(product.a, stage + self._top * product.a.row_step)
                left = [wgmma.advanced(start, product.a, k, slab) for k in together]
            wgmma.fence()
            for i, k in enumerate(together):
                adds, own = True if k > first else self._never, wgmma.advanced(b, right, k)
                wgmma.multiply(product, self._recent, left[i], own, adds=adds)
        wgmma.commit()

    def _finish_period(self, stage: Value, slab: int) -> None:
        wgmma.wait([self._recent])

    def _promote(self, slab: int, k: int) -> None:
        for number, (total, recent) in enumerate(zip(self._slabs[slab], self._recent, strict=True)):
            scale = self._scales.of_accumulator(slab, number, k)
            value = recent.value.to(F32)
            total.value = (
                total.value + value if scale is None else ir.multiply_add(value, scale, total.value)
            )


class SplitAccumulator(PromotedAccumulator):
    """A float32 product as several of bfloat16 pieces. A period adds the lesser ones first."""

    def _start_period(self, stage: Value, slab: int, first: int, decoder: Decoder | None) -> None:
        product, (b,) = self._product, self._product.bs
        steps = range(0, product.atom.depth, product.atom.step)
        left = [pieces.fragments(product.a, stage, self._top, slab, k, self.turn) for k in steps]
        right = wgmma.descriptor(b.piece, stage + product.offsets[-1])
        wgmma.fence()
        for number, (i, j) in enumerate(product.atom.pairs):
            for a, k in zip(left, steps, strict=True):
                own = wgmma.advanced(right + (j * b.piece.nbytes >> 4), b.piece, k)
                wgmma.multiply(product, self._recent, a[i], own, adds=bool(number or k))
        wgmma.commit()

    def _finish_period(self, stage: Value, slab: int) -> None:
        wgmma.wait([self._recent])
        pieces.mend(
            self._product, stage, self._top, slab, self._recent, self._slabs[slab], self.turn
        )

    def _promote(self, slab: int, k: int) -> None:
        scale = ir.constant(pieces.SCALE**-2, F32)
        for total, recent in zip(self._slabs[slab], self._recent, strict=True):
            total.value = ir.multiply_add(recent.value, scale, total.value)


def accumulator_for(
    product: Pass, slabs: int, top: Value, scales: Callable[[], TileScales]
) -> Accumulator:
    if not product.atom.period:
        return Accumulator(product, slabs, top)
    kind = SplitAccumulator if product.atom.splits else PromotedAccumulator
    return kind(product, slabs, top, scales())
