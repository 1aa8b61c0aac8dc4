"""Modules and new shapes, on CUDA tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gemmsmith as gs

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def test_a_growing_cache_has_the_bits_of_a_fresh_plan(traces):
    def attention(q, k, v):
        return torch.softmax(q @ k.mT * 0.125, -1) @ v

    torch.manual_seed(0)
    q, k, v = (torch.randn(4, n, 64).to(DEVICE, torch.bfloat16) for n in (1, 160, 160))
    steps = [(q, k[:, :n].contiguous(), v[:, :n].contiguous()) for n in range(140, 156)]
    fused = gs.fuse(attention)
    found = [fused(*step) for step in steps]
    assert len(traces) < len(steps)
    for result, step in zip(found, steps, strict=True):
        assert torch.equal(result, gs.fuse(attention)(*step))
    assert_close(
        found[-1].float(), attention(*(x.float() for x in steps[-1])), atol=0.02, rtol=0.02
    )


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(64, 64), nn.Linear(2, 2)

    def forward(self, x):
        return {"y": F.relu(self.linear(x))}


def test_a_module_with_gradients():
    torch.manual_seed(0)
    layer, x = Layer(), torch.randint(-2, 3, (32, 64)).to(DEVICE, torch.float16)
    for parameter in layer.linear.to(DEVICE, torch.float16).parameters():
        parameter.data = torch.randint_like(parameter, -2, 3)
    fused = gs.fuse(layer)
    for _ in range(2):
        results = fused(x)["y"], layer(x)["y"]
        wanted = [*layer.linear.parameters()]
        assert_close(*((y, torch.autograd.grad(y.sum(), wanted)) for y in results))
