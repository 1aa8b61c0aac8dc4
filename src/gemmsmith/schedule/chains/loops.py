"""A loop over a middle's chunks. Its body is scheduled once, and repeated at other offsets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.views import broadcast_to
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View
from gemmsmith.schedule.chains.bodies import Body
from gemmsmith.schedule.chains.stages import Kernels, Lowering
from gemmsmith.schedule.routines import Routine
from gemmsmith.schedule.steps import IndexCheck, Temporary, Work


class Loop(Routine):
    """Its arguments are what the body reads."""

    def __init__(self, body: Body, shape: Shape, chunk: Shape, lower: Lowering) -> None:
        self._body, self._shape, self._chunk, self._lower = body, shape, chunk, lower
        splits = (*shape[:-2], -(-shape[-2] // chunk[-2]), shape[-1])
        values = (broadcast_to(x.value, splits) if x.is_split else x.value for x in body.outputs)
        self.results = [convert(x, y.dtype) for x, y in zip(values, body.outputs, strict=True)]

    def kernels(
        self, sources: Sequence[Layout], targets: Sequence[Layout], first_temporary: int
    ) -> Kernels:
        shape, outputs, places = self._shape, self._body.outputs, [*sources, *targets]
        cuts = [cut for _, cut in self._body.reads] + [
            len(shape) - 1 - x.is_summed for x in outputs
        ]
        bodies: dict[tuple[Shape, bool], Kernels] = {}
        constants: dict[Temporary, int] = {}
        work: list[Work] = []
        temporaries: list[Temporary] = []

        def allocate(temporary: Temporary) -> int:
            """Each chunk has its own, but for constants, so that they share their memory."""
            if (buffer := constants.get(temporary)) is None:
                buffer = first_temporary + len(temporaries)
                temporaries.append(temporary)
            if temporary.contents is not None:
                constants[temporary] = buffer
            return buffer

        for corner in itertools.product(*map(range, [0] * len(shape), shape, self._chunk)):
            size = tuple(min(x, y - z) for x, y, z in zip(self._chunk, shape, corner, strict=True))
            parts = [_part(x, cut, corner, size) for x, cut in zip(places, cuts, strict=True)]
            split = (*corner[:-2], corner[-2] // self._chunk[-2], 0), (*size[:-2], 1, size[-1])
            for i, output in enumerate(outputs, len(sources)):
                if output.is_split:
                    parts[i] = _part(places[i], cuts[i], *split)
            adds = corner[-2] > 0 and any(x.is_summed for x in outputs)
            if (size, adds) not in bodies:
                own = [replace(x, buffer=i, offset=0) for i, x in enumerate(parts)]
                body, needed = self._body.kernels(size, own, adds, self._lower)
                bodies[size, adds] = _in_place(body, len(own)), needed
            body, needed = bodies[size, adds]
            moves = [(x.buffer, x.offset) for x in parts] + [(allocate(x), 0) for x in needed]
            work += [_moved(kernel, moves) for kernel in body]
        return work, temporaries


def _part(layout: Layout, cut: int, corner: Shape, size: Shape) -> Layout:
    is_cut = [axis < cut and length > 1 for axis, length in enumerate(layout.shape)]
    shape = tuple(x if y else z for x, y, z in zip(size, is_cut, layout.shape, strict=True))
    return layout.sliced(shape, [(at * y, 1) for at, y in zip(corner, is_cut, strict=True)])


def _moved(kernel: Work, moves: Sequence[tuple[int, int]]) -> Work:
    assert not isinstance(kernel, IndexCheck)
    return kernel.with_views(lambda view: view.moved(moves.__getitem__))


def _in_place(work: list[Work], first_temporary: int) -> list[Work]:
    """Let an element-wise kernel write over a temporary that it is the last to read."""

    def views_of(kernels: Sequence[Work]) -> list[View]:
        every = (view for x in kernels if not isinstance(x, IndexCheck) for view in x.all_views)
        return [view for view in every if not view.is_ruler and view.buffer >= first_temporary]

    for i in range(len(work)):
        if not isinstance(kernel := work[i], Problem) or kernel.terms or kernel.epilogue.reductions:
            continue
        parts = work[:i], [kernel], work[i + 1 :]
        earlier, own, later = (views_of(x) for x in parts)
        whole = [x for x in own if all(y == x for y in own if y.buffer == x.buffer)]
        whole = [x for x in whole if all(x.strides[-2:]) and x.block == (1, 1)]
        before, after = ({x.buffer for x in views} for views in (earlier, later))
        for old, new in itertools.product(whole, repeat=2):
            is_free = old.buffer in before - after and new.buffer in after - before
            if is_free and replace(old, buffer=new.buffer) == new:
                count = 1 + max(x.buffer for x in (*earlier, *own, *later))
                moves = [(old.buffer if j == new.buffer else j, 0) for j in range(count)]
                work = [_moved(x, moves) for x in work]
                break
    return work
