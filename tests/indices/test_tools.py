"""The new nodes are written down and read back under PyTorch's tools."""

import pytest
import torch

import gemmsmith as gs
from tests.support import slow, whole_numbers

X, INDEX = torch.tensor(whole_numbers(6, 4)), torch.tensor([5, 0, 3, 3, 1])


def function(x, index):
    places = torch.arange(len(x), device=x.device)
    near = ((x[:, None] - x[index.argsort(stable=True)]) ** 2).sum(-1).tril()
    totals = x.new_zeros(x.shape).index_add(0, index, x[index])
    return torch.cat([near, totals * places[:, None]], 1)


FUSED = gs.fuse(function)


class Model(torch.nn.Module):
    def forward(self, x, index):
        return FUSED(x, index)


@pytest.mark.parametrize("tool", ["vmap", *slow("export", "dynamic")])
def test_under_a_tool(tool):
    x = X.clone().requires_grad_()
    with gs.Handle(provider="reference"):
        if tool == "vmap":
            found = torch.vmap(FUSED, (0, None))(torch.stack([x, -x]), INDEX)[0]
        elif tool == "export":
            found = torch.export.export(Model(), (x, INDEX)).module()(x, INDEX)
        else:
            found = torch.compile(Model(), backend="aot_eager", dynamic=True, fullgraph=True)(
                x, INDEX
            )
        wanted = function(x, INDEX)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, wanted)))
