"""What a back end supports, as data. Its errors and the manual's table both come from this."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gemmsmith.graph import scans
from gemmsmith.graph.checks import InBounds, NonZero
from gemmsmith.graph.dtypes import is_float
from gemmsmith.graph.errors import FusionError
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.graph.products import asks_for_tcgen05
from gemmsmith.graph.states import REDUCTIONS
from gemmsmith.graph.trace import Graph


class Feature(NamedTuple):
    """Operations that users know by these `names`. Those with equal names share a row."""

    names: tuple[str, ...]
    is_used_by: Callable[[Node], object]
    case: str = ""  # which uses of them, if not all


def _is_product(x: Node) -> bool:
    return x.op == "matmul"


def _calls_c_library(x: Node) -> bool:
    return x.op in OPERATIONS and OPERATIONS[x.op].calls_c_library and is_float(x.dtype)


def _is_checked(x: Node, check: type) -> bool:
    return x.op == "checked" and isinstance(x.detail, check)


def _operations(calls_c_library: bool) -> tuple[str, ...]:
    return tuple(x.known_as for x in OPERATIONS.values() if x.calls_c_library == calls_c_library)


def _reduction(kind: str) -> Feature:
    return Feature(REDUCTIONS[kind].known_as, lambda x: x.op == "reduce" and x.detail.kind == kind)


FEATURES = {
    "products": Feature(("@", "gs.matmul", "gs.gemm"), _is_product),
    "groups": Feature(
        ("gs.grouped_matmul", "gs.per_group"), lambda x: _is_product(x) and x.detail.cut
    ),
    "quantized": Feature(("@",), lambda x: x.op == "dequantize", "with a quantised operand"),
    "tcgen05": Feature(("gs.matmul",), asks_for_tcgen05, 'with algorithm="tcgen05"'),
    "convolution": Feature(
        ("gs.conv", "gs.conv_grad_input", "gs.conv_grad_weight"), lambda x: x.op == "conv"
    ),
    "element-wise": Feature(_operations(False), lambda x: x.op in OPERATIONS),
    "C library": Feature(_operations(True), _calls_c_library, "of floats"),
    "complex exp": Feature(
        ("np.exp",), lambda x: x.op == "exp" and x.dtype.kind == "c", "of complex values"
    ),
    **{kind: _reduction(kind) for kind in REDUCTIONS},
    "blocks": Feature(("gs.quantize",), lambda x: x.op == "reduce" and x.detail.block),
    "indices": Feature(
        ("np.take_along_axis", "np.take", "x[index]"), lambda x: _is_checked(x, InBounds)
    ),
    "scatters": Feature(("np.add.at", "np.bincount"), lambda x: x.op == "scattered"),
    "sorts": Feature(("np.argsort", "np.sort"), lambda x: x.op == "sorted", "of integer vectors"),
    "joins": Feature(("np.concatenate", "np.stack", "np.pad"), lambda x: x.op == "assemble"),
    "positions": Feature(("np.arange", "np.tril", "np.eye"), lambda x: x.op == "position"),
    "divisors": Feature(("//", "%"), lambda x: _is_checked(x, NonZero), "of integer tensors"),
    "scans": Feature(
        (*(f"gs.{name}" for name in scans.OPERATORS), "gs.segment_sum"), lambda x: x.op == "scan"
    ),
}


class Unsupported(FusionError):
    """A back end lacks what this `node` needs. Dispatch then finds the line that made the node."""

    def __init__(self, node: Node, operation: str, case: str, way_out: str) -> None:
        super().__init__(f"cannot fuse {operation} {case}\n{way_out}")
        self.node, self.parts = node, (operation, case, way_out)


class Support(NamedTuple):
    """By feature: a way out for each that it `lacks`, and any `remarks` on the others."""

    name: str
    lacks: Mapping[str, str]
    remarks: Mapping[str, str]

    def check(self, graph: Graph) -> None:
        for node in in_order(graph.results) if self.lacks else ():
            for key, way_out in self.lacks.items():
                names, is_used_by, case = FEATURES[key]
                if is_used_by(node):
                    name = OPERATIONS[node.op].known_as if node.op in OPERATIONS else names[0]
                    where = f"{case} on the {self.name} back end".strip()
                    raise Unsupported(node, name, where, way_out)
