"""`wgmma` of 16-bit floats from shared memory, with the layouts of NVIDIA's PTX manual."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.simulator.memory import Array
from gemmsmith.cuda.simulator.parser import SimulationError, Statement
from gemmsmith.cuda.simulator.registers import Registers, dtype_of
from gemmsmith.cuda.simulator.shared import SharedMemory, swizzled

WARPGROUP = 128
_DEPTH = 16
_THREAD = np.arange(WARPGROUP)[:, None]


class _Product(NamedTuple):
    accumulator: list[str]
    places: list[Array]


class TensorCores:
    """A product holds its operands, and keeps its accumulator busy, until its warpgroup waits."""

    def __init__(self, registers: Registers, shared: SharedMemory) -> None:
        self._registers, self._shared = registers, shared
        self._open: dict[int, list[_Product]] = defaultdict(list)
        self._groups: dict[int, list[list[_Product]]] = defaultdict(list)
        self._fenced: set[int] = set()

    def wgmma(self, statement: Statement) -> None:
        registers, kind, everyone = self._registers, statement.opcode[1], self._registers.active
        for threads in everyone.reshape(-1, WARPGROUP):
            group, registers.active = int(threads[0]) // WARPGROUP, threads
            if kind == "fence":
                self._fenced.add(group)
            elif kind == "commit_group":
                self._groups[group].append(self._open.pop(group, []))
            elif kind == "wait_group":
                self._wait(group, int(str(statement.operands[0])))
            else:
                registers.busy.pop(group, None)
                self._open[group].append(self._multiply(statement, group))
            products = (x for each in (*self._groups[group], self._open[group]) for x in each)
            registers.busy[group] = {name for product in products for name in product.accumulator}
        registers.active = everyone

    def _wait(self, group: int, pending: int) -> None:
        while len(self._groups[group]) > pending:
            for places in (x for product in self._groups[group].pop(0) for x in product.places):
                self._shared.release(places)
        if not pending:
            self._fenced.discard(group)

    def _multiply(self, statement: Statement, group: int) -> _Product:
        """The sum is rounded once."""
        registers, (*_, shape, accumulator, type, other) = self._registers, statement.opcode
        names, a, b, adds, *flags = statement.operands
        found = re.fullmatch(r"m64n(\d+)k16", shape)
        if (
            not found
            or accumulator != "f32"
            or type != other
            or isinstance(a, list)
            or flags[:2] != ["1"] * 2
        ):
            raise SimulationError(f"the simulator does not know `{statement.text}`")
        if group not in self._fenced:
            raise SimulationError(
                "a product starts with no `wgmma.fence` after its registers' last use"
            )
        places, matrices = [], []
        for operand, size, flag in zip((a, b), (64, int(found[1])), flags[2:], strict=True):
            descriptor, *others = np.unique(registers.read(operand, np.uint64)).tolist()
            if others:
                raise SimulationError("the threads of a warpgroup have different descriptors")
            places.append(_places(descriptor, size, flag == "1"))
            values = self._shared.hold(places[-1], group * WARPGROUP).view(np.dtype(dtype_of(type)))
            matrices.append(values.astype(np.float64).reshape(size, _DEPTH))
        number = np.arange(len(names))
        rows = _THREAD // 32 * 16 + _THREAD % 32 // 4 + (number & 2) * 4
        own = np.einsum("mk,nk->mn", *matrices)[
            rows, number // 4 * 8 + _THREAD % 4 * 2 + (number & 1)
        ]
        keeps = registers.read(adds, np.bool_)
        for name, added in zip(names, own.T, strict=True):
            total = np.where(keeps, registers.read(name, np.float32), 0) + added
            registers.write(name, total.astype(np.float32))
        return _Product(list(names), places)


@lru_cache(maxsize=1024)
def _places(descriptor: int, size: int, is_transposed: bool) -> Array:
    """The bytes of `size` rows or columns, each with its 16 steps of K."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if not (swizzle := descriptor >> 62) or descriptor >> 49 & 7:
        raise SimulationError("the simulator knows only swizzled matrices with no base offset")
    line, i, k = 256 >> swizzle, np.arange(size)[:, None], np.arange(_DEPTH)
    if is_transposed:
        offsets = 2 * i % line + 2 * i // line * leading + k % 8 * line + k // 8 * stride
    else:
        offsets = i % 8 * line + i // 8 * stride + 2 * k
    return swizzled((start + offsets)[..., None] + np.arange(2), line).ravel()
