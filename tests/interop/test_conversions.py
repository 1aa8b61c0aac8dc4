"""Tensors that a fused method makes from its module's parameters and arrays."""

import numpy as np
import pytest
import torch

import gemmsmith as gs


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.array = torch.nn.Parameter(torch.tensor(2.0)), np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("function", "way_out"),
    [
        (lambda m, x: x * torch.tensor([m.scale, m.scale]), "torch.stack"),
        (lambda m, x: x * torch.as_tensor([x[0], 1.0]), "torch.stack"),
        (lambda m, x: x * torch.from_numpy(m.array), "torch.as_tensor"),
    ],
)
def test_a_refusal_names_what_works(function, way_out):
    with pytest.raises(gs.FusionError, match=way_out):
        gs.fuse(function)(Scaled(), torch.ones(2))


def test_a_copy_is_current_and_has_no_gradient():
    fused = gs.fuse(lambda m, x: x * torch.tensor(m.array) + torch.tensor(m.scale))
    module = Scaled()
    for value in (1.0, 3.0):
        module.array.fill(value)
        found = fused(module, torch.ones(2))
        assert found.tolist() == [value + 2] * 2 and not found.requires_grad
