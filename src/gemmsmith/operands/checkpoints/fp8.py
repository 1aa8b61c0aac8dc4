"""FP8, with a scale for each block, for each output or for the whole weight."""

from __future__ import annotations

from gemmsmith.graph.nodes import Shape
from gemmsmith.operands.checkpoints.layers import (
    EXPONENTS,
    FLOATS,
    FP8,
    Config,
    Layer,
    Method,
    block_of,
    scales_for,
)
from gemmsmith.operands.checkpoints.weights import Weight

_SCALES = "weight_scale_inv", "weight_scale"
"""Both multiply the codes."""


def _check(config: Config) -> None:
    if (sizes := config.get("weight_block_size")) is not None:
        block_of(sizes)


def _shape(layer: Layer) -> Shape:
    *stack, columns, rows = layer.shape("weight")
    return *stack, rows, columns


def _read(layer: Layer) -> Weight:
    shape, name = _shape(layer), _SCALES[_SCALES[1] in layer.tensors]
    if (sizes := layer.config.get("weight_block_size")) is not None:
        block = block_of(sizes)
    elif tuple(layer.tensor(name).shape[-2:]) in ((shape[-1],), (shape[-1], 1)):
        block = None, 1
    else:
        block = (None, None) if set(layer.tensor(name).shape[-2:]) <= {1} else (128, 128)
    scales = scales_for(layer, name, FLOATS + EXPONENTS, shape, block)
    return Weight(layer.dtype("weight"), block, layer.array("weight", FP8).mT, scales)


METHOD = Method("fp8", ("weight",), _SCALES, (), _check, _shape, _read)
