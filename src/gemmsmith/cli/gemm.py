"""The matrix product, as an operation of the profiler."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

import gemmsmith as gs
from gemmsmith.cli.alignment import aligned
from gemmsmith.cli.epilogues import EPILOGUES
from gemmsmith.cli.errors import CommandError
from gemmsmith.cli.flags import Flag, counts, counts_or_auto, one_of
from gemmsmith.cli.operation import Operation, Trial, epsilon
from gemmsmith.operands.arrays import Array


class Numbers(NamedTuple):
    """What a product of one dtype is computed in."""

    kind: str
    operand: type
    result: type
    blas: type
    """NumPy goes through this, as its own loops for the other types are far slower."""

    @property
    def exact(self) -> type:
        return np.complex128 if self.kind == "complex" else np.float64


DTYPES = {
    "float16": Numbers("float", np.float16, np.float16, np.float32),
    "bfloat16": Numbers("float", ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32),
    "float32": Numbers("float", np.float32, np.float32, np.float32),
    "float64": Numbers("float", np.float64, np.float64, np.float64),
    "complex64": Numbers("complex", np.complex64, np.complex64, np.complex64),
    "complex128": Numbers("complex", np.complex128, np.complex128, np.complex128),
    "float8_e4m3fn": Numbers("float", ml_dtypes.float8_e4m3fn, np.float32, np.float32),
    "float8_e5m2": Numbers("float", ml_dtypes.float8_e5m2, np.float32, np.float32),
    "int8": Numbers("integer", np.int8, np.int32, np.float64),
    "uint8": Numbers("integer", np.uint8, np.int32, np.float64),
}
LAYOUTS = ("nn", "nt", "tn", "tt")


@dataclass(frozen=True)
class Product:
    m: int
    n: int
    k: int
    batch: int
    dtype: str
    layout: str
    split_k: int | Literal["auto"]
    split_k_mode: Literal["parallel", "serial"]
    epilogue: str

    def __post_init__(self) -> None:
        if self._numbers.kind not in EPILOGUES[self.epilogue].kinds:
            raise CommandError(f"--epilogue {self.epilogue} does not apply to --dtype {self.dtype}")

    @property
    def peak_bytes(self) -> int:
        """Operands are also held widened, and the check needs several copies of the result."""
        operands, result = self.k * (self.m + self.n), self.m * self.n
        return self.batch * (2 * operands + 5 * result) * np.dtype(self._numbers.exact).itemsize

    def prepare(self) -> Trial:
        numbers, operands = self._numbers, self._operands()
        multiply_adds = self.batch * self.m * self.n * self.k
        return Trial(
            ours=partial(self._ours(), *operands),
            numpy=partial(self._numpy(), *operands),
            answer=self._through(numbers.exact, *operands),
            tolerance=self._tolerance(),
            flops=multiply_adds * (8 if numbers.kind == "complex" else 2),
            dtype=np.dtype(numbers.operand),
            bytes_read=sum(x.nbytes for x in operands),
        )

    @property
    def _numbers(self) -> Numbers:
        return DTYPES[self.dtype]

    def _ours(self) -> Callable[..., Any]:
        options: dict[str, Any] = {}
        if self.split_k != "auto":
            options["split_k"] = self.split_k
        if self.split_k_mode != "parallel":
            options["split_k_mode"] = self.split_k_mode
        multiply: Callable[..., Any] = partial(gs.matmul, **options)
        finish = EPILOGUES[self.epilogue].ours
        if self.epilogue == "none":
            return multiply
        return gs.fuse(lambda a, b, *rest: finish(multiply(a, b), *rest))

    def _numpy(self) -> Callable[..., Any]:
        numbers, finish = self._numbers, EPILOGUES[self.epilogue].numpy
        if numbers.blas is not numbers.operand:
            return lambda *operands: self._through(numbers.blas, *operands).astype(numbers.result)
        if self.epilogue == "none":
            return np.matmul
        return lambda a, b, *rest: finish(a @ b, *rest)

    def _through(self, dtype: DTypeLike, *operands: Array) -> Any:
        a, b, *rest = (x.astype(dtype, copy=False) for x in operands)
        return EPILOGUES[self.epilogue].numpy(a @ b, *rest)

    def _operands(self) -> list[Array]:
        """Floats give sums near 1, where activations do their real work."""
        numbers, rng = self._numbers, np.random.default_rng(0)
        batch = (self.batch,) if self.batch > 1 else ()

        def draw(*shape: int, scale: float = 1) -> Array:
            if numbers.kind == "integer":
                return rng.integers(-128, 128, shape, np.int8)
            if numbers.kind == "complex":
                return rng.normal(0, scale, (*shape, 2)).view(np.complex128)[..., 0]
            return rng.normal(0, scale, shape)

        def stored(x: Array, dtype: type, layout: str = "n") -> Array:
            return aligned(x.astype(dtype)) if layout == "n" else stored(x.mT, dtype).mT

        scale = self.k**-0.5
        a = stored(draw(*batch, self.m, self.k), numbers.operand, self.layout[0])
        b = stored(draw(*batch, self.k, self.n, scale=scale), numbers.operand, self.layout[1])
        operands = [a, b]
        if extra := EPILOGUES[self.epilogue].operand:
            shape = (self.n,) if extra == "row" else (*batch, self.m, self.n)
            operands.append(stored(draw(*shape), numbers.result))
        return operands

    def _tolerance(self) -> float:
        """Room for any order of summation and one last rounding, but not for a lost term."""
        numbers = self._numbers
        if numbers.kind == "integer":
            return 0
        return epsilon(numbers.result) + epsilon(numbers.blas) * (16 + 4 * math.sqrt(self.k))


GEMM = Operation(
    "gemm",
    [
        Flag("m", counts, "1024", "rows of A and of the result"),
        Flag("n", counts, "1024", "columns of B and of the result"),
        Flag("k", counts, "1024", "columns of A and rows of B"),
        Flag("batch", counts, "1", "products in one call"),
        Flag("dtype", one_of(DTYPES), "float32", ", ".join(DTYPES)),
        Flag("layout", one_of(LAYOUTS), "nn", "A's then B's: n is row-major, t column-major"),
        Flag("split_k", counts_or_auto, "auto", "slices of K, or auto"),
        Flag("split_k_mode", one_of(("parallel", "serial")), "parallel", "parallel, serial"),
        Flag("epilogue", one_of(EPILOGUES), "none", ", ".join(EPILOGUES)),
    ],
    Product,
)
