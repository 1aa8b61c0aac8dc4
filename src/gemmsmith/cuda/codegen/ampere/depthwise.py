"""A depthwise convolution uses no patch twice, so each thread reads its own from global memory."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith import ir
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.cuda.codegen.sinks import Source
from gemmsmith.ir import Int, Type, Value, Variable
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches


def source(a: Matrix, b: Matrix, depth: Int, type: Type, fragments: Fragments) -> Source:
    def total(row: Value, column: Value) -> Value:
        running = Variable(ir.constant(0, type))
        with ir.loop(depth) as k:
            if isinstance(a, Patches):
                image, place, channel, weight = a, (row, k), column, b.read(type, k, column)
            else:
                assert isinstance(b, Patches)
                image, place, channel, weight = b, (k, column), row, a.read(type, row, k)
            plane = replace(image, origin=image.origin + channel * image.windows.channel_step)
            at, exists = plane.element(*place)
            with ir.when(exists):
                value = Matrix(at, image.format, 0, 0).read(type, 0, 0)
                running.value = ir.multiply_add(value, weight, running.value)
        return running.value

    def fragment(i: int, j: int) -> Value:
        columns = (fragments.left + fragments.nearest(j, lane) for lane in range(fragments.lanes))
        return ir.join([total(fragments.rows[i], column) for column in columns])

    return fragment
