"""`wgmma`, from shared memory or with A in registers, with the layouts of NVIDIA's PTX manual."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.simulator.memory import Array
from gemmsmith.cuda.simulator.parser import SimulationError, Statement, unknown
from gemmsmith.cuda.simulator.registers import Registers, dtype_of
from gemmsmith.cuda.simulator.shared import SharedMemory, swizzled
from gemmsmith.graph import dtypes

WARPGROUP = 128
_STEP_BYTES = 32
_OTHER_TYPES = {"tf32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_THREAD = np.arange(WARPGROUP)[:, None]


class _Product(NamedTuple):
    accumulator: list[str]
    fragment: list[str]
    places: list[Array]


class TensorCores:
    """A product holds its operands, and keeps its accumulator busy, until its warpgroup waits."""

    def __init__(self, registers: Registers, shared: SharedMemory) -> None:
        self._registers, self._shared = registers, shared
        self._open: dict[int, list[_Product]] = defaultdict(list)
        self._groups: dict[int, list[list[_Product]]] = defaultdict(list)

    def wgmma(self, statement: Statement) -> None:
        registers, kind, everyone = self._registers, statement.opcode[1], self._registers.active
        for threads in everyone.reshape(-1, WARPGROUP):
            group, registers.active = int(threads[0]) // WARPGROUP, threads
            if kind == "fence":
                registers.touched[group] = set()
            elif kind == "commit_group":
                self._groups[group].append(self._open.pop(group, []))
            elif kind == "wait_group":
                self._wait(group, int(str(statement.operands[0])))
            else:
                registers.busy.pop(group, None)
                touched = registers.touched.pop(group, None)
                self._open[group].append(product := self._multiply(statement, group))
                if touched is None or touched.intersection(product.accumulator + product.fragment):
                    raise SimulationError(
                        "a product starts with no `wgmma.fence` after its registers' last use"
                    )
                registers.touched[group] = touched
            products = [x for each in (*self._groups[group], self._open[group]) for x in each]
            registers.lent[group] = {name for product in products for name in product.fragment}
            registers.busy[group] = {name for product in products for name in product.accumulator}
        registers.active = everyone

    def _wait(self, group: int, pending: int) -> None:
        while len(self._groups[group]) > pending:
            for places in (x for product in self._groups[group].pop(0) for x in product.places):
                self._shared.release(places)
        if not pending:
            self._registers.touched.pop(group, None)

    def _multiply(self, statement: Statement, group: int) -> _Product:
        """The sum is rounded once."""
        registers, (*_, shape, accumulator, a_type, b_type) = self._registers, statement.opcode
        names, a, b, adds, *flags = statement.operands
        types = [_dtype(a_type), _dtype(b_type)]
        size, is_integer = types[1].itemsize, types[1].kind in "iu"
        found = re.fullmatch(rf"m64n(\d+)k{_STEP_BYTES // size}", shape)
        signs, transposes = ([], flags) if is_integer else (flags[:2], flags[2:])
        is_known = (
            accumulator == ("s32" if is_integer else "f32")
            and (a_type == b_type or size == 1)
            and signs == ["1"] * 2 * (not is_integer)
            and len(transposes) == (size == 2) * (1 if isinstance(a, list) else 2)
            and (size == 2 or not isinstance(a, list))
        )
        if not found or not is_known:
            raise unknown(statement)
        places, matrices = [], []
        sides = zip((a, b), (64, int(found[1])), types, ["0", "0", *transposes][-2:], strict=True)
        for operand, lines, dtype, flag in sides:
            if isinstance(operand, list):
                matrices.append(self._from_registers(operand, dtype))
                self._shared.finish_reads(registers.active)
                continue
            descriptor, *others = np.unique(registers.read(operand, np.uint64)).tolist()
            if others:
                raise SimulationError("the threads of a warpgroup have different descriptors")
            places.append(_places(descriptor, lines, flag == "1"))
            values = self._shared.hold(places[-1], group * WARPGROUP)
            if size == 4:  # the tensor cores ignore the bits that TF32 lacks
                values = values.view(np.uint32) & np.uint32(0xFFFFE000)
            matrices.append(values.view(dtype).astype(np.float64).reshape(lines, -1))
        number = np.arange(len(names))
        rows = _THREAD // 32 * 16 + _THREAD % 32 // 4 + (number & 2) * 4
        own = np.einsum("mk,nk->mn", *matrices)[
            rows, number // 4 * 8 + _THREAD % 4 * 2 + (number & 1)
        ]
        keeps, kind = registers.read(adds, np.bool_), np.int32 if is_integer else np.float32
        for name, added in zip(names, own.T, strict=True):
            total = np.where(keeps, registers.read(name, kind), 0) + added
            registers.write(name, (total.astype(np.int64) if is_integer else total).astype(kind))
        return _Product(list(names), a if isinstance(a, list) else [], places)

    def _from_registers(self, names: list[str], dtype: dtypes.DType) -> Array:
        """Registers 1 and 3 are 8 rows down, and registers 2 and 3 are 8 steps of K on."""
        matrix = np.empty((64, 16))
        for number, name in enumerate(names):
            pairs = self._registers.read(name, np.uint32).copy().view(dtype).reshape(-1, 2)
            rows = _THREAD // 32 * 16 + _THREAD % 32 // 4 + (number & 1) * 8
            matrix[rows, (number & 2) * 4 + _THREAD % 4 * 2 + np.arange(2)] = pairs
        return matrix


def _dtype(suffix: str) -> dtypes.DType:
    return (
        dtypes.named(_OTHER_TYPES[suffix]) if suffix in _OTHER_TYPES else np.dtype(dtype_of(suffix))
    )


@lru_cache(maxsize=1024)
def _places(descriptor: int, size: int, is_transposed: bool) -> Array:
    """The bytes of `size` rows or columns, each with its 32 bytes of K, taken two at a time."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if not (swizzle := descriptor >> 62) or descriptor >> 49 & 7:
        raise SimulationError("the simulator knows only swizzled matrices with no base offset")
    line, i, k = 256 >> swizzle, np.arange(size)[:, None], np.arange(_STEP_BYTES // 2)
    if is_transposed:
        offsets = 2 * i % line + 2 * i // line * leading + k % 8 * line + k // 8 * stride
    else:
        offsets = i % 8 * line + i // 8 * stride + 2 * k
    return swizzled((start + offsets)[..., None] + np.arange(2), line).ravel()
