"""Finds the reader for a config, and the quantised layers among a checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from gemmsmith.operands.checkpoints import awq, compressed_tensors, fp8, gptq, mxfp4
from gemmsmith.operands.checkpoints.layers import Config, Method, require, setting

_METHODS = {x.METHOD.name: x.METHOD for x in (gptq, awq, compressed_tensors, fp8, mxfp4)}
_OTHER_NAMES = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "fbgemm_fp8": "fp8",
}
_MARKS = {"config_groups": "compressed-tensors", "desc_act": "gptq", "zero_point": "awq"}
"""Older tools wrote no `quant_method`, but each wrote one of these keys."""


def method_for(given: Any) -> tuple[Method, Config]:
    """From a `quantization_config`, as a dict or as transformers' object; and that as a dict."""
    config = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(config, Mapping):
        raise TypeError(f"the quantisation config must be a dict, not {type(given).__name__}")
    config = {**config, **(config.get("quantization_config") or {})}
    implied = next((name for mark, name in _MARKS.items() if mark in config), None)
    if (name := setting(config, "quant_method", "method", default=implied)) is None:
        raise ValueError(f"the quantisation config has no `quant_method`, only {sorted(config)}")
    name = _OTHER_NAMES.get(str(name), name)
    require("`quant_method`", name, *_METHODS)
    _METHODS[name].check(config)
    return _METHODS[name], config


def quantized_parameters(method: Method, keys: Collection[str]) -> dict[str, dict[str, str]]:
    """For each parameter that the keys hold quantised, the keys of its tensors by their own names.

    An own name starts with "weight" even where the parameter is `down_proj`, a stack of experts.
    """

    def key_of(parameter: str, name: str) -> str:
        if name.startswith("weight"):
            return parameter + name.removeprefix("weight")
        return parameter.removesuffix("weight") + name

    found, names = {}, (*method.codes, *method.scales, *method.others)
    for scales in method.scales:
        ending, own = scales.removeprefix("weight"), "" if scales.startswith("weight") else "weight"
        for parameter in (key.removesuffix(ending) + own for key in keys if key.endswith(ending)):
            layer = {name: key for name in names if (key := key_of(parameter, name)) in keys}
            if layer.keys() & method.codes:
                found[parameter] = layer
    return found
