"""MXFP4, as in gpt-oss: 16 bytes for each 32 inputs, with the even one in a byte's low half."""

from __future__ import annotations

from gemmsmith.graph.nodes import Shape
from gemmsmith.operands.checkpoints.layers import EXPONENTS, Layer, Method, scales_for
from gemmsmith.operands.checkpoints.weights import Weight, fields

_BLOCK = 32, 1


def _name(layer: Layer, ending: str) -> str:
    """A stack of experts has names such as `down_proj_blocks`."""
    found = [name for name in layer.tensors if name.endswith(ending)]
    if len(found) > 1:
        raise ValueError(f"the tensors must be those of one weight, but include {sorted(found)}")
    return found[0] if found else ending


def _shape(layer: Layer) -> Shape:
    *stack, columns, blocks, _ = layer.shape(_name(layer, "blocks"), 3)
    return *stack, 32 * blocks, columns


def _read(layer: Layer) -> Weight:
    *stack, rows, columns = shape = _shape(layer)
    pairs = layer.array(_name(layer, "blocks"), ("uint8",), (*stack, columns, rows // 32, 16))
    scales = scales_for(layer, _name(layer, "scales"), EXPONENTS, shape, _BLOCK)
    return Weight("mxfp4", _BLOCK, fields(pairs.reshape(*stack, columns, -1), 4, rows).mT, scales)


METHOD = Method("mxfp4", ("weight_blocks",), ("weight_scales",), (), lambda _: None, _shape, _read)
