"""A fused module uses its own parameters and buffers."""

import gc
import importlib
import itertools
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gemmsmith as gs
from tests.support import slow

X = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


@gs.fuse
def gate(x, w):
    return F.silu(x @ w.T)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.randn(8))
        self.register_buffer("shift", torch.tensor(0.5))

    def forward(self, x):
        y = (1 + self.scale.float()) * self.up(x) + self.shift * self.shift.item()
        y = y * gate(x, self.up.weight) + gs.matmul(x, self.down.weight.T)[:, : len(self.scale)]
        return self.down(y) / self.scale.shape[0], self.scale[:2], self.scale


class Around(nn.Module):
    def __init__(self, function, inner):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x, self.inner)


def with_gradients(function, module, *args):
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    total = sum(x.sin().sum() for x in results)
    return results, torch.autograd.grad(total, [*module.parameters()], allow_unused=True)


def test_values_and_gradients_follow_every_change():
    fused = gs.fuse(block := Block())
    for change in (
        lambda: None,
        lambda: block.up.weight.data.mul_(2),
        lambda: block.shift.fill_(3),
        lambda: setattr(block, "scale", nn.Parameter(torch.ones(8))),
        lambda: setattr(block.down, "weight", block.up.weight),
    ):
        change()
        assert_close(*(with_gradients(f, block, X) for f in (fused, block)), atol=1e-4, rtol=1e-4)


def test_each_instance_has_its_own_and_is_not_kept_alive():
    first, second = Block(), Block()
    second.scale.data += 1
    for block in (first, second):
        assert_close(gs.fuse(block)(X), block(X))
    gone = weakref.ref(second), weakref.ref(second.scale)
    del second, block
    gc.collect()
    assert [x() for x in gone] == [None, None]


def test_a_layer_is_one_kernel_and_takes_out():
    layer, out = nn.Sequential(nn.Linear(8, 4), nn.GELU()), torch.empty(5, 4)
    fused = gs.fuse(layer)
    assert len(fused.plan(X).launches) == len(fused.plan(X, target="sm_90").launches) == 1
    with torch.no_grad():
        assert fused(X, out=out) is out
        assert_close((out, fused.reference(X)), (layer(X),) * 2)


def test_another_thread_sees_the_real_parameters():
    layer, seen = nn.Linear(8, 4), []

    def function(x, layer):
        thread = threading.Thread(target=lambda: seen.append(layer(X)))
        thread.start(), thread.join()
        return layer(x)

    assert_close(gs.fuse(Around(function, layer))(X), layer(X))
    assert seen and all(torch.equal(x, layer(X)) for x in seen)


def test_a_parameter_cannot_be_written():
    def function(x, layer):
        y = layer(x)
        with torch.no_grad():
            layer.bias.mul_(2)
        return y

    bias = (layer := nn.Linear(8, 4)).bias.clone()
    with pytest.raises(gs.FusionError):
        gs.fuse(Around(function, layer))(X)
    assert torch.equal(layer.bias, bias)


def test_a_buffer_cannot_be_replaced():
    def function(x, block):
        y = block.up(x)
        block.shift = block.shift * 2
        return y

    shift = (block := Block()).shift
    with pytest.raises(gs.FusionError, match="module's `shift`"):
        gs.fuse(Around(function, block))(X)
    assert block.shift is shift


def test_any_other_tensor_is_still_refused():
    outside = nn.Linear(4, 4)
    with pytest.raises(gs.FusionError, match="not passed as an argument"):
        gs.fuse(Around(lambda x, layer: outside(layer(x)), nn.Linear(8, 4)))(X)


def test_each_call_runs_the_module_once():
    steps = itertools.count(1)
    fused = gs.fuse(Around(lambda x, layer: layer(x * next(steps)), layer := nn.Linear(8, 4)))
    for step in (1, 2):
        assert_close(fused(X), layer(X * step))


def test_a_module_that_is_an_argument_is_refused():
    with pytest.raises(gs.FusionError, match="not passed as an argument"):
        gs.fuse(lambda x, layer: layer(x))(X, nn.Linear(8, 4))


@pytest.mark.parametrize("tool", ["functional_call", *slow("compile", "export")])
def test_under_pytorchs_tools(tool):
    fused, stock = gs.fuse(inner := nn.Linear(8, 4)), nn.Linear(8, 4)
    block = Around(lambda x, _: fused(x), inner)
    state = {f"inner.{name}": value for name, value in stock.state_dict().items()}
    if tool == "functional_call":
        found = torch.func.functional_call(block, state, X)
    elif tool == "compile":
        (compiled := torch.compile(block, backend="aot_eager"))(X)
        block.load_state_dict(state)
        found = compiled(X)
    else:
        (exported := torch.export.export(block, (X,)).module()).load_state_dict(state)
        found = exported(X)
    assert_close(found, stock(X))


@pytest.mark.parametrize("family", ["Llama", *slow("Qwen3", "Gemma")])
@pytest.mark.parametrize("part", ["MLP", "RMSNorm"])
def test_transformers_own_modules(family, part):
    name = family.lower()
    code = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    config = getattr(code, f"{family}Config")(hidden_size=32, intermediate_size=48)
    module = getattr(code, family + part)(config if part == "MLP" else 32)
    x = X.repeat(1, 4)
    assert_close(*(with_gradients(f, module, x) for f in (gs.fuse(module), module)))
    assert len(gs.fuse(module).plan(x).launches) == 1 + (part == "MLP")
