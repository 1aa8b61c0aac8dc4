"""`from_pretrained`: a Hugging Face checkpoint as an optimised model.

transformers builds the model, with a placeholder for each quantised weight. Those are then decoded
and packed one at a time, so none is ever held as floats.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith.interop.torch.linear import FLOATS
from gemmsmith.interop.torch.modules import optimize
from gemmsmith.interop.torch.placeholders import Placeholder
from gemmsmith.interop.torch.quantized import frozen_parameter, packed_on
from gemmsmith.operands.checkpoints.layers import Config, Layer, Method
from gemmsmith.operands.checkpoints.methods import method_for, quantized_parameters
from gemmsmith.operands.checkpoints.weights import Weight

try:
    import huggingface_hub
    import safetensors
    import transformers
    from tqdm.auto import tqdm
except ImportError as error:
    raise ImportError(
        f"from_pretrained needs {error.name}; pip install 'gemmsmith[models]'"
    ) from error

_CONFIG_KEYS = "quantization_config", "compression_config"
_CONFIG_FILES = "quantize_config.json", "quant_config.json", "quantization_config.json"
_OF_ACTIVATIONS = re.compile(r"\.(input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)$")


def load(name_or_folder: str | os.PathLike[str], device: Any, dtype: Any) -> Any:
    device = torch.empty(0, device=device or "cpu").device  # with its index
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; choose the CPU or a CUDA device")
    folder = _folder(name_or_folder, "*.json")
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{name_or_folder} has no config.json")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    dtype, kind = _dtype(dtype, config), _class_of(config)
    if (settings := _taken_settings(config, folder)) is None:
        tensors = _tensors(name_or_folder, folder)
        if key := next((key for key, x in tensors.items() if _is_codes(key, x)), None):
            raise ValueError(
                f"cannot read {key!r}: it holds {tensors[key].dtype} codes, "
                "but config.json has no `quantization_config`"
            )
    else:
        method, settings = method_for(settings)  # before any weight is downloaded
        with torch.device("meta"):
            skeleton = kind(config)
        tensors = _with_placeholders(_tensors(name_or_folder, folder), method, settings, skeleton)
    model, report = kind.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name_or_folder} lacks {len(missing)} tensors, such as {missing[0]!r}")
    model.name_or_path = model.config.name_or_path = str(name_or_folder)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    optimize(model)
    if settings is not None:
        _decode(model, method.name, device)
    return model.to(device)


def _folder(name: str | os.PathLike[str], *patterns: str) -> Path:
    """Of a model on the Hub, only the files that match are downloaded."""
    if (path := Path(os.path.expanduser(name))).is_dir():
        return path
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or path.exists():
        raise FileNotFoundError(f"{name} is not a folder")
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))


def _dtype(given: Any, config: Any) -> torch.dtype:
    dtype = config.dtype or torch.float32 if given in (None, "auto") else given
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}, but must be a float dtype of 16 bits or more")
    return dtype


def _class_of(config: Any) -> Any:
    """A renamed one, such as `LLaMAForCausalLM` or `FSDPLlamaForCausalLM`, keeps its head."""
    name = (config.architectures or [""])[0]
    if kind := getattr(transformers, name, None):
        return kind
    auto = getattr(transformers, "AutoModel" + "".join(re.findall(r"For[A-Z]\w+$", name)), None)
    if auto is None or type(config) not in auto._model_mapping:
        raise ValueError(f"`architectures` names {name!r}, which transformers does not have")
    return auto._model_mapping[type(config)]


def _taken_settings(config: Any, folder: Path) -> Config | None:
    """The quantisation config, which leaves the model's, or transformers would act on it."""
    owners = config, config.get_text_config()
    found = [vars(owner).pop(key, None) for owner in owners for key in _CONFIG_KEYS]
    found += [_json(folder / name) for name in _CONFIG_FILES if (folder / name).exists()]
    return next(filter(None, found), None)


def _json(path: Path) -> Any:
    with _naming(str(path)):
        return json.loads(path.read_bytes())


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {what}: {error}") from error


def _files(name: str | os.PathLike[str], folder: Path) -> list[str]:
    """One whole file goes before an index, which an earlier save may have left behind."""
    if (_folder(name, "model.safetensors") / "model.safetensors").exists():
        return ["model.safetensors"]
    if indices := sorted(folder.glob("[!.]*.safetensors.index.json"), key=lambda x: len(x.name)):
        if "weight_map" not in (index := _json(indices[0])):
            raise ValueError(f"cannot read {indices[0]}: it has no `weight_map`")
        files = sorted(set(index["weight_map"].values()))
        _folder(name, *files)
        return files
    pattern = "[!.]*.safetensors"  # AutoGPTQ names its file after its settings, and macOS adds ._*
    return sorted(x.name for x in _folder(name, pattern).glob(pattern))


def _tensors(name: str | os.PathLike[str], folder: Path) -> dict[str, Tensor]:
    """Mapped from their files, so each takes memory only once it is read."""
    if not (files := _files(name, folder)):
        raise FileNotFoundError(f"{name} has no safetensors files")
    tensors: dict[str, Tensor] = {}
    for path in (folder / file for file in files):
        with _naming(str(path)), safetensors.safe_open(path, "pt") as file:
            if twice := tensors.keys() & (keys := file.keys()):
                raise ValueError(f"another file has {min(twice)!r} too")
            tensors |= {key: file.get_tensor(key) for key in keys}
    return tensors


def _with_placeholders(
    tensors: dict[str, Tensor], method: Method, config: Config, skeleton: Any
) -> dict[str, Tensor]:
    """`skeleton` is the model without its values."""
    prefix = f"{skeleton.base_model_prefix}."
    layers = skeleton.named_modules()
    conv1ds = {name.removeprefix(prefix) for name, x in layers if type(x).__name__ == "Conv1D"}
    placeholders = {}
    for parameter, keys in quantized_parameters(method, tensors).items():
        own = {name: tensors.pop(key) for name, key in keys.items()}
        layer = Layer(own, config, parameter.removesuffix(".weight"))
        has_inputs_first = (
            layer.name.removeprefix(prefix) in conv1ds
            if "qweight" in own
            else "weight_blocks" in own and layer.name == parameter
        )
        placeholders[parameter] = _placeholder(method, layer, not has_inputs_first)
    endings = {_ending(key) for key in skeleton.state_dict()}
    wanted = {key: x for key, x in tensors.items() if _ending(key) in endings or _matters(key, x)}
    for key, tensor in wanted.items():
        if _is_codes(key, tensor) or (key.endswith(".scales") and _ending(key) not in endings):
            raise ValueError(f"cannot read {key!r}: it is not part of a whole {method.name} layer")
    return wanted | placeholders


def _is_codes(key: str, tensor: Tensor) -> bool:
    return key.endswith("weight") and tensor.dtype not in FLOATS


def _ending(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[-2:])


def _matters(key: str, tensor: Tensor) -> bool:
    """Of a tensor that the model lacks. AutoGPTQ gives every layer a bias, if only of zeros."""
    return bool(tensor.any()) if key.endswith(".bias") else not _OF_ACTIVATIONS.search(key)


def _placeholder(method: Method, layer: Layer, is_transposed: bool) -> Placeholder:
    def read() -> Weight:
        with _naming(f"layer {layer.name!r}"):
            return method.read(layer)

    with _naming(f"layer {layer.name!r}"):
        *stack, inputs, outputs = shape = method.shape(layer)
    shape = (*stack, outputs, inputs) if is_transposed else shape
    return Placeholder(shape, torch.float32, read, is_transposed)


def _decode(model: nn.Module, method: str, device: torch.device) -> None:
    """A weight that is tied, or whose layer is not one of ours, is dequantised."""
    holders: dict[Placeholder, list[tuple[Any, str]]] = {}
    for layer in model.modules():
        for name, parameter in layer._parameters.items():
            if isinstance(parameter, Placeholder):
                holders.setdefault(parameter, []).append((layer, name))
    is_quiet = not transformers.utils.logging.is_progress_bar_enabled()
    for placeholder, places in tqdm(holders.items(), "Packing weights", disable=is_quiet):
        (layer, name), *others = places
        if others or name not in getattr(layer, "_WEIGHTS", ()):
            decoded = nn.Parameter(placeholder.dequantized())
        else:
            decoded = _frozen(placeholder, method, layer._is_transposed, device)
        for layer, name in places:
            setattr(layer, name, decoded)


def _frozen(placeholder: Placeholder, method: str, is_transposed: bool, device: Any) -> Any:
    weight, rows = placeholder.weight(is_transposed).in_order()
    packed = packed_on(device, gs.Quantized._of(*weight.stored()))
    order = None if rows is None else torch.from_numpy(rows)
    scheme = f"{method} {weight.format}"
    return frozen_parameter(packed, scheme, is_transposed, placeholder.dtype, order)
