"""For each family of kernels, functions and inputs whose results are exact in any order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.cuda.codegen.blackwell.atoms import E2M1, E4M3, E8M0
from gemmsmith.graph import coding, convolutions, dtypes, indexing, products, scans
from gemmsmith.graph.coding import Coding
from gemmsmith.graph.nodes import Node, node
from gemmsmith.graph.products import Product
from gemmsmith.graph.scans import Scan
from gemmsmith.graph.traced import Traced

_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "f64": "float64",
    "s8": "int8",
    "u8": "uint8",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


class Trial(NamedTuple):
    function: Callable[..., Traced]
    inputs: tuple[Any, ...]


def trials_of(family: str) -> list[Trial]:
    if family.startswith("tcgen05"):
        return _of_tcgen05(family)
    function, *inputs = _of_other(family)
    return [Trial(function, tuple(inputs))]


def _values(dtype: str, *shape: int) -> Any:
    """Small whole numbers."""
    least = -2 if dtype == "int8" else 0
    return np.random.default_rng(shape).integers(least, 3, shape).astype(dtypes.named(dtype))


def _of_tcgen05(family: str) -> list[Trial]:
    """Several tiles of several stages. The second has the epilogue's other layout and strides."""
    opcode, _, a, _, b = family.split()
    how = Product(algorithm="tcgen05-tf32" if a == "tf32" else "tcgen05")

    def product(a: Node, b: Node) -> Traced:
        return Traced(products.matmul(a, b, products.dtype_of(a, b), how))

    if "block_scale" not in opcode:
        a, b = _DTYPES[a], _DTYPES[b]
        return [
            Trial(
                lambda a, b: product(a.node, b.T.node), (_values(a, 520, 144), _values(b, 136, 144))
            ),
            Trial(
                lambda a, b: product(a.T.node, b.node), (_values(a, 144, 136), _values(b, 144, 131))
            ),
        ]
    scales, block = (E4M3, 16) if "nvf4" in opcode else (E8M0, 32)
    is_paired, depth = a == "e2m1", 544

    def parts(name: str, lines: int) -> tuple[Any, Any]:
        rng = np.random.default_rng(lines)
        pairs = rng.integers(0, 256, (lines, depth // 2), np.uint8)
        powers = np.float32(2) ** rng.integers(0, 3, (lines, depth // block), np.int8)
        codes = pairs if is_paired else _values(_DTYPES[name], lines, depth)
        return codes, scales.reference_codes(powers)

    def operand(codes: Traced, own: Traced) -> Node:
        how = Coding(E2M1 if is_paired else None, (1, block), -1 if is_paired else None, scales)
        shape = codes.shape[0], depth
        return node("dequantize", [codes.node, own.node], shape, dtypes.FLOAT32, how)

    def scaled(*arrays: Traced) -> Traced:
        return product(operand(*arrays[:2]), coding.transposed(operand(*arrays[2:])))

    return [Trial(scaled, (*parts(a, m), *parts(b, n))) for m, n in ((520, 136), (136, 131))]


def _of_other(family: str) -> tuple[Any, ...]:
    """A function, and then its inputs. They have ragged edges."""
    if family.startswith("scan"):
        dtype, method = ("float16", "matmul") if "tensor" in family else ("float32", "simd")
        scan = partial(scans.scan, axis=0, ends=None, dtype=dtypes.FLOAT32, how=Scan(method=method))
        return lambda x: Traced(scan(x.node)), _values(dtype, 20_000)
    if family in ("sort", "scatter"):
        return _scattered, _values("float32", 300, 24), _values("int32", 300) * 149
    if family.startswith("subtract"):
        points = (_values(family.split()[-1], count, 21) for count in (37, 19))
        return lambda x, y: ((x[:, None] - y) ** 2).sum(-1), *points
    if family == "convolution":
        return _convolved, _values("float16", 1, 8, 9, 7), _values("float16", 5, 8, 3, 3)
    if family == "reduction":
        return lambda x: x.sum(0) + x.max(1), _values("float32", 37, 37)
    if family == "element-wise":
        return lambda x: x * 2 + 1, _values("float32", 37, 37)
    names = family.split(".")[-3:-1] if family.startswith("mma") else [family.split()[-1]] * 2
    how = Product(algorithm="tf32" if "tf32" in names else None)

    def product(a: Traced, b: Traced) -> Traced:
        return Traced(products.matmul(a.node, b.node, products.dtype_of(a.node, b.node), how))

    a, b = (_DTYPES.get(name, name) for name in names)
    return product, _values(a, 67, 112), _values(b, 112, 72)


def _scattered(x: Traced, index: Traced) -> Traced:
    return Traced(indexing.added(x.node, index.node, x.node, 0))


def _convolved(x: Traced, w: Traced) -> Traced:
    options, args = convolutions.Options(padding=1), [x.node, w.node]
    return Traced(
        convolutions.convolve("forward", args, x.shape, w.shape, options, x.dtype, Product())
    )
