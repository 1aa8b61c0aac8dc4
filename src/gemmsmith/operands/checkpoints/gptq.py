"""GPTQ, from AutoGPTQ, GPTQModel and Optimum. Codes are packed along K, and zero points along N."""

from __future__ import annotations

import re

import numpy as np

from gemmsmith.graph.nodes import Shape
from gemmsmith.operands.arrays import Array
from gemmsmith.operands.checkpoints.layers import (
    FLOATS,
    Config,
    Layer,
    Method,
    count,
    group_size,
    require,
    setting,
)
from gemmsmith.operands.checkpoints.weights import Weight, fields, whole_numbers, with_groups

_WORDS = "int32", "int16", "int8", "int64"
_BITS = 2, 3, 4, 8
_OLD_3_BIT_OFFSETS = 0x24924924, 0x92492492, 0x49249249
"""What GPTQModel took from each three words of zero points, before its version 7."""


def _version(config: Config) -> str:
    default = "marlin" if config.get("is_marlin_format") else "gptq"
    return setting(config, "checkpoint_format", "format", default=default)  # type: ignore[no-any-return]


def _check(config: Config) -> None:
    require("GPTQ's format", _version(config), "gptq", "gptq_v2")
    require("GPTQ's `bits`", setting(config, "bits", "w_bit"), *_BITS)
    require("GPTQ's `rotation`", config.get("rotation"), None)


def _word_bits(layer: Layer) -> int:
    return 8 * int(layer.tensor("qweight").dtype.itemsize)


def _bits(layer: Layer) -> int:
    """`dynamic` gives some layers settings of their own, which their shapes show."""
    if not layer.config.get("dynamic"):
        return setting(layer.config, "bits", "w_bit")  # type: ignore[no-any-return]
    bits = layer.shape("qzeros")[-1] * _word_bits(layer) // layer.shape("qweight")[-1]
    require("the layer's `bits`", bits, *_BITS)
    return bits


def _shape(layer: Layer) -> Shape:
    words, columns = layer.shape("qweight")[-2:]
    if "g_idx" in layer.tensors:
        return layer.shape("g_idx", 1)[0], columns
    return words * _word_bits(layer) // _bits(layer), columns


def _read(layer: Layer) -> Weight:
    (rows, columns), bits, word = _shape(layer), _bits(layer), _word_bits(layer)
    is_shuffled = layer.config.get("desc_act") and layer.shape("scales")[0] > 1
    has_groups = is_shuffled or "g_idx" in layer.tensors
    groups = layer.array("g_idx", _WORDS, (rows,)) if has_groups else None
    if groups is not None and not groups.any():  # AutoGPTQ and ExLlama take this for "in order"
        groups = None
    if not layer.config.get("dynamic"):
        size = group_size(setting(layer.config, "group_size", "q_group_size", default=-1))
    elif groups is None:
        size = count(rows, layer.shape("scales")[0])
    else:
        size = int(np.count_nonzero(groups == 0)) or None
    blocks = count(rows, size)
    codes = layer.array("qweight", _WORDS, (count(rows * bits, word), columns))
    scales = layer.array("scales", FLOATS, (blocks, columns))
    zeros = layer.array("qzeros", (layer.dtype("qweight"),), (blocks, count(columns * bits, word)))
    zeros = _zero_points(zeros, bits, columns, layer.config)
    weight = whole_numbers(bits, (size, 1), fields(codes.T, bits, rows).T, scales, zeros)
    return weight if groups is None else with_groups(weight, groups)


def _zero_points(words: Array, bits: int, columns: int, config: Config) -> Array:
    """The first format stores each less one, so 0 is stored as all ones.

    GPTQModel subtracts from whole words, where such a 0 also borrows from its neighbour.
    """
    if _version(config) != "gptq":
        return fields(words, bits, columns)
    writer = re.search(r"gptqmodel:(\d+)", str(config.get("meta")).lower())
    if writer is None or (bits == 3 and (int(writer[1]) >= 7 or words.itemsize != 4)):
        zeros: Array = fields(words, bits, columns) + 1 & (1 << bits) - 1
        return zeros
    ones = sum(1 << place for place in range(0, 8 * words.itemsize, bits))
    offsets = np.array(_OLD_3_BIT_OFFSETS if bits == 3 else [ones], f"u{words.itemsize}")
    return fields(words.astype(offsets.dtype) + np.resize(offsets, words.shape[-1]), bits, columns)


METHOD = Method("gptq", ("qweight",), ("scales",), ("qzeros", "g_idx"), _check, _shape, _read)
