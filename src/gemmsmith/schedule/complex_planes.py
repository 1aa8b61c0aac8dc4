"""Pass: replaces complex values by their real and imaginary planes. Kernels see only real ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gemmsmith.graph.nodes import Node
from gemmsmith.graph.planes import Planes, split
from gemmsmith.kernel.layout import Layout


def lower_complex(
    roots: Sequence[Node], inputs: Mapping[Node, Layout], targets: Sequence[Layout]
) -> tuple[list[Node], dict[Node, Layout], list[Layout]]:
    """The roots, the inputs and the roots' target layouts, with each complex one made into two."""
    real_inputs: dict[Node, Layout] = {}
    planes: dict[Node, Planes] = {}
    for node, layout in inputs.items():
        if node.dtype.kind == "c":
            parts = {Node("input", (), node.shape, part.dtype): part for part in layout.planes()}
            real_inputs |= parts
            planes[node] = Planes(*parts)
        else:
            real_inputs[node] = layout
    real_roots: list[Node] = []
    real_targets: list[Layout] = []
    for value, target in zip(split(roots, planes), targets, strict=True):
        real_roots += [value] if isinstance(value, Node) else value
        real_targets += [target] if isinstance(value, Node) else target.planes()
    return real_roots, real_inputs, real_targets
