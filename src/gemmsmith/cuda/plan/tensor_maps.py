"""Which views TMA can take as they are, and copies of the others that it can."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES, TF32
from gemmsmith.cuda.codegen.hopper.config import Mapped
from gemmsmith.cuda.launches import AnyMap, TensorMap
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers, Scratch, common_alignment
from gemmsmith.graph import tapes
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.kernel.program import Instruction, Program, Sweep
from gemmsmith.kernel.views import View

LONGEST_AXIS = 2**31 - 4096
"""Coordinates have 32 bits and a sign, and a cluster's tiles may reach past the edge."""

LONGEST_STRIDE = 2**40


class Lines(NamedTuple):
    """A view with its sizes: the batch, then its rows, which are TMA's lines, and their length."""

    view: View
    shape: tuple[int, ...]

    @property
    def T(self) -> Lines:
        return Lines(self.view.T, (*self.shape[:-2], self.shape[-1], self.shape[-2]))

    def fit_tma(self, buffers: Buffers) -> bool:
        view, (*_, lines, length) = self
        return (
            buffers.alignment(view, lines) == ALIGNED
            and not view.indices
            and (lines == 1 or length * view.itemsize <= view.row_stride < LONGEST_STRIDE)
            and all(0 <= step < LONGEST_STRIDE for step in self._batch_strides)
            and self._planes <= LONGEST_AXIS
        )

    def mapped(
        self, box: tuple[int, int], maps: list[AnyMap], edge: Literal["start", "end"] | None = None
    ) -> Mapped:
        """Add its tensor map to the list. One that stops at a group's `edge` has no batch."""
        view, (*_, lines, length) = self
        line_stride = view.row_stride if lines > 1 else _rounded_up(length * view.itemsize, ALIGNED)
        element = view.itemsize, view.format is TF32
        if edge:
            start = view.offset - lines * line_stride * (edge == "end")
            shape = length, lines, lines + (edge == "end")
            maps.append(TensorMap(view.buffer, start, shape, (line_stride,) * 2, box, *element))
            return Mapped(len(maps) - 1, (), edge, Runtime(lines) if edge == "end" else 0)
        strides, shape = (
            (line_stride, self._plane_stride or line_stride),
            (length, lines, self._planes),
        )
        maps.append(TensorMap(view.buffer, view.offset, shape, strides, box, *element))
        steps = (Runtime(step // strides[1]) for step in self._batch_strides)
        return Mapped(len(maps) - 1, tuple(steps))

    def copied(self, buffers: Buffers, keeps_broadcasts: bool = True) -> tuple[Lines, Problem]:
        """The same values in new scratch, and the kernel that puts them there."""
        view, (*batch, lines, length) = self
        if keeps_broadcasts and not view.indices:
            batch = [size if step else 1 for size, step in zip(batch, view.strides, strict=False)]
        unit = LINE_BYTES if length * view.itemsize >= 4 * LINE_BYTES else ALIGNED
        sizes = *batch, lines, _rounded_up(length * view.itemsize, unit)
        steps = [math.prod(sizes[i + 1 :]) * (sizes[i] > 1) for i in range(len(sizes) - 1)]
        copy = View(buffers.add(Scratch(math.prod(sizes))), view.format, (*steps, view.itemsize))
        # A complex number need only be aligned as its parts are, and then goes part by part.
        word = min(common_alignment(buffers.remainders[view.buffer] + view.offset), view.itemsize)
        bits, parts = np.dtype(f"u{word}"), [view.itemsize // word] * (word < view.itemsize)
        views = tuple(
            replace(x, format=format_of(bits), strides=(*x.strides, *[word] * len(parts)))
            for x in (view, copy)
        )
        sweep = Sweep(None, (Instruction("load", bits), Instruction("store", bits, (0,), 1)))
        shape = *batch, lines, length, *parts
        work = shape, FLOAT32, (), views, Program((sweep,)), (), ReductionSplits()
        return Lines(copy, self.shape), Problem(*work).simplified()

    @property
    def _batch_strides(self) -> list[int]:
        pairs = zip(self.shape[:-2], self.view.strides, strict=False)
        return [step * (size > 1) for size, step in pairs]

    @property
    def _plane_stride(self) -> int:
        """All the batch's axes are one to TMA, with a stride that divides each of theirs."""
        return tapes.derived(math.gcd, *self._batch_strides)

    @property
    def _planes(self) -> int:
        pairs = zip(self.shape, self._batch_strides, strict=False)
        return 1 + sum((size - 1) * step for size, step in pairs) // (self._plane_stride or 1)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
