"""The registers of a block's threads, and how an instruction's operands are read and written."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from gemmsmith.cuda.simulator.parser import Operand, SimulationError
from gemmsmith.graph import dtypes

Array = np.ndarray[Any, Any]

RANK_SHIFT = 24
"""As on a GPU, an address of shared memory has its block's rank in the cluster from this bit up."""


@cache
def dtype_of(suffix: str) -> dtypes.DType | None:
    """None unless the suffix is a type. Of a packed pair, the type of each half."""
    if special := {"pred": "bool", "bf16": "bfloat16", "bf16x2": "bfloat16"}.get(suffix):
        return dtypes.named(special)
    found = re.fullmatch(r"([bsuf])(8|16|32|64)(x2)?", suffix)
    kinds = {"b": "u", "s": "i", "u": "u", "f": "f"}
    return np.dtype(f"{kinds[found[1]]}{int(found[2]) // 8}") if found else None


@cache
def _literal(text: str) -> int | None:
    """Its bits, if it is a number."""
    if not re.match(r"-?\d", text):
        return None
    return (int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)) % (1 << 64)


class Registers:
    """Each holds 64 bits for every thread. Only the `active` threads are read and written.

    For each warpgroup, `busy` has those that its tensor cores have yet to finish writing, `lent`
    those that they may still read, and `touched` those that it has used since its `wgmma.fence`.
    """

    def __init__(self, threads: int, constants: dict[str, int], rank: int) -> None:
        self.window = np.uint64(rank << RANK_SHIFT)
        self.threads = np.arange(threads)
        self.active: Array = self.threads
        self.busy: dict[int, set[str]] = {}
        self.lent: dict[int, set[str]] = {}
        self.touched: dict[int, set[str]] = {}
        self._constants = constants
        self._values: dict[str, Array] = defaultdict(lambda: np.zeros(threads, np.uint64))

    def read(self, operand: Operand, dtype: Any) -> Any:
        """The low bits of a register or a number, or those of several end to end."""
        size = np.dtype(dtype).itemsize
        if isinstance(operand, list):
            parts = [self.read(part, f"u{size // len(operand)}") for part in operand]
            return np.stack(parts, axis=1).view(dtype)[:, 0]
        if operand.startswith("!"):
            return ~self.read(operand[1:], dtype)
        if (known := self._constants.get(operand, _literal(operand))) is not None:
            bits = np.full(len(self.active), known, np.uint64)
        else:
            self._check_idle(operand)
            bits = self._values[operand][self._chosen]
        return bits != 0 if dtype == np.bool_ else bits.astype(f"u{size}").view(dtype)

    def write(self, operand: Operand, values: Array) -> None:
        """A signed integer is extended, as it is in a register that is wider than its type."""
        if isinstance(operand, list):
            parts = np.ascontiguousarray(values).view(f"u{values.itemsize // len(operand)}")
            for i, part in enumerate(operand):
                self.write(part, parts[i :: len(operand)])
        else:
            self._check_idle(operand)
            if any(operand in names and self._is_active(x) for x, names in self.lent.items()):
                raise SimulationError("a fragment of A is written before its product is awaited")
            bits = values if values.dtype.kind in "iub" else values.view(f"u{values.itemsize}")
            self._values[operand][self._chosen] = bits.astype(np.uint64)

    def rows(self, operand: Operand, type: str) -> Array:
        """For each thread, the bytes that a store of this type takes from its registers."""
        return np.stack([self.read(x, dtype_of(type)) for x in several(operand)], 1).view(np.uint8)

    def address(self, operand: Operand, is_short: bool = False) -> Array:
        """The value of `[base+offset]`. Addresses of shared memory are short.

        Their rank is given by how its bits differ from this block's, so its own are mere offsets.
        """
        base, _, offset = str(operand).strip("[]").partition("+")
        addresses = self.read(base, np.uint64) + np.uint64(_literal(offset or "0") or 0)
        return np.asarray(
            addresses & np.uint64(0xFFFFFFFF) ^ self.window if is_short else addresses
        )

    @property
    def _chosen(self) -> Any:
        return slice(None) if self.active is self.threads else self.active

    def _check_idle(self, name: str) -> None:
        for group, names in self.busy.items():
            if name in names and self._is_active(group):
                raise SimulationError("an accumulator is used before its product is awaited")
        for group, names in self.touched.items():
            if name not in names and self._is_active(group):
                names.add(name)

    def _is_active(self, group: int) -> bool:
        """Whether any thread of a warpgroup is."""
        first, last = int(self.active[0]) >> 7, int(self.active[-1]) >> 7
        return group in (first, last) or (first < group < last and group in self.active >> 7)


def several(operand: Operand) -> list[str]:
    return operand if isinstance(operand, list) else [operand]
