"""AWQ, from AutoAWQ. Its "gemm" layout is packed along N, and its "gemv" layout along K."""

from __future__ import annotations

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
from gemmsmith.operands.checkpoints.weights import Weight, fields, whole_numbers

_WORDS = ("int32",)
_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
"""Where each of eight columns lies in its word."""


def _version(config: Config) -> str:
    is_foreign = setting(config, "backend") == "llm-awq"
    return "llm-awq" if is_foreign else setting(config, "version", "format", default="gemm")


def _check(config: Config) -> None:
    require("AWQ's version", _version(config), "gemm", "gemv")
    require("AWQ's `bits`", setting(config, "bits", "w_bit", default=4), 4)


def _shape(layer: Layer) -> Shape:
    lines, words = layer.shape("qweight")[-2:]
    return (lines, 8 * words) if _version(layer.config) == "gemm" else (8 * words, lines)


def _read(layer: Layer) -> Weight:
    size = group_size(setting(layer.config, "group_size", "q_group_size", default=128))
    rows, columns = _shape(layer)
    blocks = count(rows, size)
    if _version(layer.config) == "gemm":
        codes = _interleaved(layer.array("qweight", _WORDS, (rows, columns // 8)))
        scales = layer.array("scales", FLOATS, (blocks, columns))
        zeros = _interleaved(layer.array("qzeros", _WORDS, (blocks, columns // 8)))
    else:
        line = 8 * max(128 // (size or rows), 1)  # the blocks are padded to a multiple of this
        padded = count(blocks, line) * line
        codes = fields(layer.array("qweight", _WORDS, (columns, rows // 8)), 4, rows).T
        scales = layer.array("scales", FLOATS, (columns, padded))[:, :blocks].T
        zeros = fields(layer.array("qzeros", _WORDS, (columns, padded // 8)), 4, blocks).T
    return whole_numbers(4, (size, 1), codes, scales, zeros)


def _interleaved(words: Array) -> Array:
    rows, count = words.shape
    return fields(words, 4, 8 * count).reshape(rows, count, 8).take(_PLACES, -1).reshape(rows, -1)


METHOD = Method("awq", ("qweight",), ("scales",), ("qzeros",), _check, _shape, _read)
