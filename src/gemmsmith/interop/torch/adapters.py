"""Lets PEFT train its copies of whole layers, such as a classifier's head, in a quantised model."""

from __future__ import annotations

from weakref import WeakSet

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from gemmsmith.interop.torch.layers import Optimized

_HOLDERS: WeakSet[nn.Module] = WeakSet()


def _thaw_copies(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A copy's `requires_grad_` cannot tell PEFT's wish from a thaw of the whole model."""
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        _HOLDERS.add(child)
    elif type(parent) is nn.ModuleDict and parent in _HOLDERS and child is not None:
        for layer in (x for x in child.modules() if isinstance(x, Optimized)):
            for own, weight in layer._quantized_weights().items():
                setattr(layer, own, nn.Parameter(weight.clone(), requires_grad=False))


register_module_module_registration_hook(_thaw_copies)
