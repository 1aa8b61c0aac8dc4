"""Speeds up PyTorch's models. Importing this imports PyTorch.

Pickles of optimised models name this module's classes, `blank_layer` and `frozen_parameter`.
"""

import os as _os
from typing import Any as _Any

from gemmsmith.interop.torch import adapters as _adapters  # noqa: F401  (registers its hook)
from gemmsmith.interop.torch.convolution_layers import Conv1d as Conv1d
from gemmsmith.interop.torch.convolution_layers import Conv2d as Conv2d
from gemmsmith.interop.torch.convolution_layers import Conv3d as Conv3d
from gemmsmith.interop.torch.decoders import Decoder as Decoder
from gemmsmith.interop.torch.experts import Experts as Experts
from gemmsmith.interop.torch.layers import Linear as Linear
from gemmsmith.interop.torch.modules import conv1d_class as _conv1d_class
from gemmsmith.interop.torch.modules import optimize
from gemmsmith.interop.torch.quantized import frozen_parameter as frozen_parameter
from gemmsmith.interop.torch.recording import library as _library  # noqa: F401  (registers itself)
from gemmsmith.interop.torch.subclasses import blank_layer as blank_layer

__all__ = ["from_pretrained", "optimize"]


def from_pretrained(
    name_or_folder: str | _os.PathLike[str], *, device: _Any = None, dtype: _Any = None
) -> _Any:
    """A Hugging Face checkpoint as an optimised model. Quantised weights keep their codes.

    `device` is by default the CPU. `dtype`, that of the activations and the other weights, is by
    default the checkpoint's own.
    """
    from gemmsmith.interop.torch import pretrained

    return pretrained.load(name_or_folder, device, dtype)


def __getattr__(name: str) -> object:
    """`Conv1D` is made at its first use, since that imports transformers."""
    if name != "Conv1D":
        raise AttributeError(f"module 'gemmsmith.torch' has no attribute {name!r}")
    return _conv1d_class()
