"""How a consumer's thread reads the operands of the middle and of the epilogues."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.accessors import Accessor, Counted, Direct
from gemmsmith.cuda.codegen.chains.cells import Arrays
from gemmsmith.cuda.codegen.chains.config import LONGEST, Reach
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.cuda.codegen.hopper.wgmma import Slab
from gemmsmith.cuda.codegen.sinks import Row
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I32, I64, AlignedPointer, Int, Type, Value
from gemmsmith.kernel import operators
from gemmsmith.kernel.chains import Coordinate, Stage
from gemmsmith.kernel.epilogue import Epilogue, Fragment
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.rulers import Ruler
from gemmsmith.kernel.views import View


def run(
    stage: Stage,
    accessors: Mapping[int, Accessor],
    fragments: Fragments,
    slabs: Sequence[Slab],
    operate: Callable[..., Value] = operators.generate,
) -> None:
    """Generate a stage for all of a thread's fragments. `slabs` are its accumulators."""
    rows = range(len(fragments.rows))
    operands = ({number: Row(x, i) for number, x in accessors.items()} for i in rows)
    epilogues = [Epilogue(stage.instructions, own, operate=operate) for own in operands]
    planes = [InSlab(slab) for slab in slabs]
    for j in range(len(fragments.offsets)):
        for i, epilogue in enumerate(epilogues):
            epilogue.finish(Fragment(j, fragments.lanes, None, partial(_plane, planes, i, j)))


def accessor(
    operand: View | Coordinate, reach: Reach, arrays: Arrays, fragments: Fragments, ahead: int
) -> Accessor:
    """Loads from memory run ahead by so many registers."""
    if isinstance(operand, Coordinate):
        return _coordinate(operand.axis, arrays, fragments)
    if isinstance(matrix := arrays.matrix(operand), Ruler):
        return Counted(matrix, fragments)
    return Direct(matrix, fragments, reach == "vectors", ahead)


class InSlab(Accessor):
    """A tile in the layout of an accumulator."""

    def __init__(self, slab: Slab) -> None:
        self._slab = slab

    def read(self, type: Type, i: int, j: int) -> Value:
        return ir.join([register.value for register in self._pair(i, j)])

    def write(self, i: int, j: int, value: Value, plane: int = 0) -> None:
        for lane, register in enumerate(self._pair(i, j)):
            register.value = value[lane]

    def _pair(self, i: int, j: int) -> Slab:
        return self._slab[4 * j + 2 * i : 4 * j + 2 * i + 2]


class ForEachRow(Accessor):
    has_uniform_rows = True

    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values

    def read(self, type: Type, i: int, j: int) -> Value:
        return self._values[i].to(type.scalar)


class ForEachKey(Accessor):
    """A step's `count` values of a matrix whose rows are all alike, and end at key `stop`.

    The lanes share them out, and pass them round when they are read. So they arrive early, and
    still take next to no registers.
    """

    def __init__(self, matrix: Matrix, first: Value, count: int, stop: Int) -> None:
        self._format, last = matrix.format, ir.as_value(stop).to(I32) - 1
        keys = (ir.lesser(first + warps.lane_number() + x, last) for x in range(0, count, WARP))
        places = (AlignedPointer(matrix.address(0, key.to(I64)).address) for key in keys)
        self._loaded = [place.load(self._format.stored) for place in places]
        self._latest: list[Value] = []

    def read(self, type: Type, i: int, j: int) -> Value:
        if i == 0:
            number, start = divmod(8 * j, WARP)
            lanes = (2 * warps.quad_place()[1] + (start + lane) for lane in range(2))
            own = (warps.shuffled(self._loaded[number], "idx", lane) for lane in lanes)
            self._latest = [self._format.decode_as(bits, type.scalar) for bits in own]
        return ir.join(self._latest)


class _Keys(Accessor):
    def __init__(self, fragments: Fragments) -> None:
        self._left, self._offsets = _bounded(fragments.left), fragments.offsets

    def read(self, type: Type, i: int, j: int) -> Value:
        keys = (self._left + (self._offsets[j] + lane) for lane in range(type.lanes))
        return ir.join([key.to(type.scalar) for key in keys])


def _coordinate(axis: int, arrays: Arrays, fragments: Fragments) -> Accessor:
    if axis == -1:
        return _Keys(fragments)
    values = fragments.rows if axis == -2 else [arrays.batch[axis + 2]] * len(fragments.rows)
    return ForEachRow([_bounded(value) for value in values])


def _bounded(coordinate: Value) -> Value:
    """The same, in a form that shows LLVM that differences fit in 32 bits."""
    return coordinate.to(I32) & (LONGEST - 1)


def _plane(planes: Sequence[InSlab], i: int, j: int, number: int) -> Value:
    return planes[number].read(ir.F32, i, j)
