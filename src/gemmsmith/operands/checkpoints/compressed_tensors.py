"""compressed-tensors, from LLM Compressor: integers, FP8, MXFP8, MXFP4 and NVFP4."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gemmsmith.graph.nodes import Shape
from gemmsmith.operands.arrays import Array
from gemmsmith.operands.checkpoints.layers import (
    EXPONENTS,
    FLOATS,
    FP8,
    Config,
    Layer,
    Method,
    block_of,
    count,
    group_size,
    require,
    scales_for,
    setting,
)
from gemmsmith.operands.checkpoints.weights import Weight, fields, whole_numbers, with_groups
from gemmsmith.operands.schemes import UINT8, Block

_KINDS = "pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8"
_FORMATS = *(f"{kind}-quantized" for kind in _KINDS), "mixed-precision"
_INTEGERS = "int32", "int64"
_SCALES = FLOATS + FP8 + EXPONENTS


def _groups(config: Config) -> list[Config]:
    groups = (config.get("config_groups") or {}).values()
    return [x for x in groups if isinstance(x, Mapping) and x.get("weights")]


def _check(config: Config) -> None:
    for each in (config, *_groups(config)):
        require("compressed-tensors' format", setting(each, "format") or _FORMATS[0], *_FORMATS)
    sparsity = setting(config.get("sparsity_config") or {}, "format", default="dense")
    require("the format of `sparsity_config`", sparsity, "dense")
    for group in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        for each in group.get("apply", ()):  # those of weights are already in the codes
            require(
                "a transform's place", setting(each, "location"), "weight_input", "weight_output"
            )
    if not _groups(config):
        raise ValueError("no entry of compressed-tensors' `config_groups` describes weights")


def _shape(layer: Layer) -> Shape:
    if "weight_packed" not in layer.tensors:
        *stack, columns, rows = layer.shape("weight")
    elif layer.dtype("weight_packed") == "uint8":
        *stack, columns, pairs = layer.shape("weight_packed")
        rows = 2 * pairs
    else:
        axes = len(layer.shape("weight_packed"))
        *stack, columns, rows = layer.array("weight_shape", _INTEGERS, (axes,)).tolist()
    return *stack, rows, columns


def _read(layer: Layer) -> Weight:
    """By the first group whose settings fit the tensors: of its name, of a pattern, of a class."""

    def distance(group: Config) -> tuple[bool, ...]:
        targets = group.get("targets") or ()
        patterns = (x.removeprefix("re:") for x in targets if x.startswith("re:"))
        is_matched = any(re.match(x, layer.name) for x in patterns)
        has_class = any(x.isidentifier() and x[0].isupper() for x in targets)
        return layer.name not in targets, not is_matched, not has_class

    errors = []
    for group in sorted(_groups(layer.config), key=distance):
        try:
            return _read_as(layer, group["weights"])
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _read_as(layer: Layer, settings: Config) -> Weight:
    kind, bits = setting(settings, "type", default="int"), setting(settings, "num_bits", default=8)
    require("the weights' type", kind, "int", "float")
    require(f"`num_bits` of {kind} weights", bits, *(range(1, 9) if kind == "int" else (4, 8)))
    shape, block = _shape(layer), _block(settings)
    scales = scales_for(layer, "weight_scale", _SCALES, shape, block)
    is_symmetric = settings.get("symmetric", True)
    if kind == "int":
        zeros = None if is_symmetric else _zeros(layer, bits, block, scales.shape)
        weight = whole_numbers(bits, block, _codes(layer, bits), scales, zeros)
    elif not is_symmetric:
        raise ValueError("float weights have zero points, which gemmsmith does not read")
    elif bits == 8:
        weight = Weight(layer.dtype("weight"), block, layer.array("weight", FP8).mT, scales)
    else:
        require("the block of FP4 weights", block, (16, 1), (32, 1))
        codes = fields(layer.array("weight_packed", ("uint8",)), 4, shape[-2]).mT
        weight = Weight("nvfp4" if block[0] == 16 else "mxfp4", block, codes, scales)
    if "weight_global_scale" in layer.tensors:  # it divides
        divisor = scales_for(layer, "weight_global_scale", FLOATS, (1, 1), (None, None))
        weight = weight._replace(global_scale=float(1 / divisor.astype(np.float64)[0, 0]))
    if "weight_g_idx" in layer.tensors:
        groups = layer.array("weight_g_idx", _INTEGERS, (shape[-2],))
        return weight if (groups == -1).all() else with_groups(weight, groups)
    return weight


def _block(settings: Config) -> Block:
    size: Any = settings.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = setting(settings, "strategy", default=implied)
    require("the strategy", strategy, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        sizes = settings.get("block_structure")
        return block_of(list(map(int, sizes.split("x"))) if isinstance(sizes, str) else sizes)
    if strategy in ("group", "tensor_group"):
        return group_size(size), 1
    return None, 1 if strategy == "channel" else None


def _codes(layer: Layer, bits: int) -> Array:
    if "weight_packed" not in layer.tensors:
        return _unsigned(layer.array("weight", ("int8",)).mT, bits, "weight")
    *stack, rows, columns = _shape(layer)
    words = layer.array("weight_packed", ("int32",), (*stack, columns, count(rows * bits, 32)))
    return fields(words, bits, rows).mT


def _zeros(layer: Layer, bits: int, block: Block, counts: Shape) -> Array:
    """Packed ones lie along N."""
    name, (*stack, down, across) = "weight_zero_point", counts
    if layer.dtype(name) != "int32":
        return _unsigned(scales_for(layer, name, ("int8",), _shape(layer), block), bits, name)
    words = layer.array(name, ("int32",), (*stack, count(across * bits, 32), down))
    return fields(words.mT, bits, across)


def _unsigned(codes: Array, bits: int, name: str) -> Array:
    """With half of the range added, as it is to packed codes."""
    shifted: Array = codes.view(UINT8) + (1 << (bits - 1))
    if shifted.max() >> (bits - 1) > 1:
        raise ValueError(f"`{name}` has values that do not fit in {bits} bits")
    return shifted


METHOD = Method(
    "compressed-tensors",
    ("weight_packed", "weight"),
    ("weight_scale",),
    ("weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
    _check,
    _shape,
    _read,
)
