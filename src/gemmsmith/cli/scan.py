"""`cumsum` and `segment_sum`, as operations of the profiler."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

import gemmsmith as gs
from gemmsmith.cli.alignment import aligned
from gemmsmith.cli.flags import Flag, counts, counts_or_auto, one_of
from gemmsmith.cli.operation import Operation, Trial, epsilon
from gemmsmith.graph import dtypes
from gemmsmith.graph.reductions import dtype_of_total
from gemmsmith.graph.scans import METHODS
from gemmsmith.operands.arrays import Array

DTYPES = ("bfloat16", "float16", "float32", "float64", "int8", "int32", "int64")


@dataclass(frozen=True)
class Sums:
    totals: bool
    length: int
    segment_size: int | Literal["auto"]
    dtype: str
    method: Literal["auto", "simd", "matmul"]

    @property
    def peak_bytes(self) -> int:
        return 64 * self.length

    def prepare(self) -> Trial:
        dtype, rng = dtypes.named(self.dtype), np.random.default_rng(0)
        is_float, result = dtypes.is_float(dtype), dtype_of_total(dtype)
        largest = min(2**15 / self._size, 1) if is_float else 100  # so that float16 holds the sums
        x = aligned(rng.uniform(0, largest, self.length).astype(dtype))
        answer = self._in_numpy(x, np.float64 if is_float else result)
        scan: Any = gs.segment_sum if self.totals else gs.cumsum
        out, wide = aligned(np.ones(answer.shape, result)), dtypes.carried(result)
        return Trial(
            ours=partial(scan, x, segment_size=self._size, method=self.method, out=out),
            numpy=partial(self._in_numpy, x, wide, np.ones(answer.shape, wide)),
            answer=answer,
            tolerance=epsilon(dtype) + 1e-11 if is_float else 0,  # float64 rounds the answer too
            flops=self.length,
            dtype=dtype,
            bytes_read=x.nbytes,
        )

    @property
    def _size(self) -> int:
        return self.length if self.segment_size == "auto" else min(self.segment_size, self.length)

    def _in_numpy(self, x: Array, dtype: DTypeLike, out: Array | None = None) -> Array:
        size, (whole, rest) = self._size, divmod(self.length, self._size)
        if out is None:
            out = np.empty(whole + bool(rest) if self.totals else self.length, dtype)
        if self.totals:
            return np.add.reduceat(x, np.arange(0, self.length, size), dtype=dtype, out=out)
        stop = whole * size
        np.cumsum(x[:stop].reshape(whole, size), 1, dtype, out[:stop].reshape(whole, size))
        np.cumsum(x[stop:], 0, dtype, out[stop:])
        return out


_FLAGS = [
    Flag("length", counts, str(2**24), "values in the array"),
    Flag("segment_size", counts_or_auto, "auto", "values in a segment, or auto for all"),
    Flag("dtype", one_of(DTYPES), "float32", ", ".join(DTYPES)),
    Flag("method", one_of(METHODS), "auto", ", ".join(METHODS)),
]
CUMSUM = Operation("cumsum", _FLAGS, partial(Sums, False))
SEGMENT_SUM = Operation("segment_sum", _FLAGS, partial(Sums, True))
