"""CUDA tensors under PyTorch's compilers, recorders and transforms."""

import pytest
import torch

import gemmsmith as gs
from tests.interop import tools

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tool", tools.TOOLS)
def test_a_tool_agrees_with_eager(tool):
    for call in ("gemm", "layer", "conv_last", "experts", "quantized"):
        tools.check(call, tool, "cuda")


def test_a_compiled_call_replays_in_a_cuda_graph():
    torch.compiler.reset()

    def function(x, w, bias):
        return tools.layer(x + 1, w, bias) * 2

    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for scale in range(1, 5):
        args = [x * scale for x in tools.arguments([(64, 32), (16, 32), (16,)], 1, "cuda")]
        tools.close(compiled(*args).clone(), function(*args))


def test_a_warm_call_is_not_made_on_fake_tensors():
    x = torch.ones(64, 64, device="cuda")
    gs.matmul(x, x), gs.matmul(x, x)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        found = gs.matmul(x, x)
    torch.cuda.synchronize()
    assert isinstance(found, torch._subclasses.FakeTensor) and found.device == x.device
