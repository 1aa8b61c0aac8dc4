"""A fused module uses its own parameters and buffers."""

import gc
import itertools
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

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


def doubling(x, block):
    block.shift = block.shift * 2
    block.last = block.up(x), None
    return x + block.shift


def test_what_is_stored_in_a_module_is_stored_at_each_call():
    ours, theirs = Block(), Block()
    fused = gs.fuse(doubling)
    for _ in range(4):
        assert_close(fused(X, ours), doubling(X, theirs))
        assert_close((ours.shift, ours.last), (theirs.shift, theirs.last))
    assert ours.last[0].requires_grad and "shift" in ours._buffers
    fused.plan(X[:2], ours)
    assert_close((ours.shift, ours.last), (theirs.shift, theirs.last))


def test_any_other_tensor_is_still_refused():
    outside = nn.Linear(4, 4)
    with pytest.raises(gs.FusionError, match="not passed as an argument"):
        gs.fuse(Around(lambda x, layer: outside(layer(x)), nn.Linear(8, 4)))(X)


def test_each_call_runs_the_module_once():
    steps = itertools.count(1)
    fused = gs.fuse(Around(lambda x, layer: layer(x * next(steps)), layer := nn.Linear(8, 4)))
    for step in (1, 2):
        assert_close(fused(X), layer(X * step))


class Method(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.act, self.scale = nn.Linear(8, 4), nn.ReLU(), 2
        self.register_buffer("steps", torch.zeros(()))

    @gs.fuse
    def forward(self, x):
        return self.act(self.layer(x)) * (self.scale + self.training)


def assert_right(module):
    plain = partial(Method.forward.__wrapped__, module)
    assert_close(with_gradients(module, module, X), with_gradients(plain, module, X))


def test_modules_that_are_alike_share_one_trace(traces):
    Method.forward._calls.clear()
    for module in (Method(), Method()) * 2:
        assert_right(module)
    assert len(traces) == 2  # one for each pass


def test_a_method_follows_its_module(monkeypatch, request):
    module, hooks = Method(), torch.nn.modules.module

    def doubled(layer, args, result):
        return result * 2 if layer.training is not None else None

    for change in (
        lambda: None,
        module.eval,
        lambda: setattr(module, "scale", 3),
        lambda: setattr(module, "act", nn.Tanh()),
        lambda: setattr(module.layer, "bias", None),
        lambda: module.layer.register_forward_hook(doubled),
        lambda: monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: -x),
        lambda: request.addfinalizer(hooks.register_module_forward_hook(doubled).remove),
    ):
        change()
        with torch.no_grad():
            assert_close(module.forward(X), Method.forward.__wrapped__(module, X))


def test_a_tensor_that_is_not_used_is_no_operand():
    module = Method()
    module.far, module.odd = torch.empty(2, device="meta"), torch.eye(2).to_sparse()
    assert_right(module)
    del module.far, module.odd
    y = module(X)
    module.steps += 1
    y.sum().backward()


def test_a_tensor_that_is_read_as_a_value_is_read_at_each_call():
    block = Block()
    block.rows, block.scale.factor = torch.tensor(1), 1

    for function in (
        lambda x, block: x * block.scale[: block.rows].sum(),
        lambda x, block: x * block.scale.requires_grad,
        lambda x, block: x * block.scale.factor,
    ):
        fused = gs.fuse(function)
        for _ in range(2):
            assert_close(fused(X, block), function(X, block))
            block.rows += 1
            block.scale.requires_grad_(not block.scale.requires_grad).factor += 1


@dataclass
class Pair:
    weight: Any
    more: Any = None


def test_records_in_and_out_have_gradients(traces):
    def function(given):
        y = given["x"] @ given["pair"].weight.T
        return {"pair": Pair(y, (y.tanh(), "name", 2)), "total": y.sum()}

    fused, weight = gs.fuse(function), torch.randn(4, 8, requires_grad=True)
    for _ in range(2):
        found, wanted = (f({"x": X, "pair": Pair(weight)}) for f in (fused, function))
    assert type(found["pair"]) is Pair and found["pair"].more[1:] == ("name", 2)
    losses = [x["total"] + (x["pair"].weight * x["pair"].more[0]).sum() for x in (found, wanted)]
    assert_close(*((x, torch.autograd.grad(x, weight)) for x in losses))
    assert len(traces) == 2


@pytest.mark.parametrize("weights", slow("int8", "int4", None))
def test_optimised_layers(weights):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    fused, x = gs.fuse(gs.torch.optimize(model, weights)), X.repeat(1, 4).requires_grad_()
    results = fused(x), model(x)
    assert_close(*((y, torch.autograd.grad(y.sum(), (x, model[0].bias))) for y in results))
    assert len(fused.plan(x).launches) == 2


@pytest.mark.slow
def test_a_quantised_weight_that_is_stored_the_other_way_round():
    from transformers.pytorch_utils import Conv1D

    layer, x = gs.torch.optimize(Conv1D(16, 32), "int8"), X.repeat(1, 4)
    with torch.no_grad():
        assert torch.equal(gs.fuse(layer)(x), layer(x))


@pytest.mark.parametrize("how", ["method", *slow("module", "argument", "dataclass")])
def test_a_compiled_graph_stays_whole_and_follows_changes(how):
    module = Method()
    whole, given = gs.fuse(module), gs.fuse(lambda x, layer: layer(x))
    on_pair = gs.fuse(lambda x, pair: x @ pair.weight.T * pair.more)
    function = {
        "method": lambda x: module(x) + 1,
        "module": lambda x: whole(x) + 1,
        "argument": lambda x: given(x, module) + 1,
        "dataclass": lambda x: on_pair(x, Pair(module.layer.weight, module.scale)),
    }[how]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for module.scale in (2, 3):
        module.layer.weight = nn.Parameter(torch.randn(4, 8))
        assert_close(*(with_gradients(f, module, X) for f in (compiled, function)))


@pytest.mark.slow
def test_compiling_does_not_repeat_an_effect():
    module, log = Method(), []
    module.seen = []

    def counting(x, module):
        module.scale += 1
        module.seen.append(1)
        return module.layer(x) * module.scale

    counted, logged = gs.fuse(counting), gs.fuse(lambda x: log.append(1) or x * len(log))
    compiled = torch.compile(lambda x: counted(logged(x + 1), module), backend="aot_eager")
    for step in (1, 2):
        assert_close(compiled(X), module.layer((X + 1) * step) * (2 + step))
        assert (module.scale, len(module.seen), len(log)) == (2 + step, step, step)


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


def test_requires_grad_is_that_of_the_real_tensor():
    def function(x, layer):
        with torch.no_grad():
            cut = layer(x)
        values = x, layer.weight, layer(x), x * 2, layer(x).detach(), cut, layer(x).argmax()
        return x * sum(y.requires_grad << i for i, y in enumerate(values))

    fused, layer = gs.fuse(function), nn.Linear(8, 4)
    for is_on, of_x, of_layer in itertools.product((False, True), repeat=3):
        x = X.clone().requires_grad_(of_x)
        with torch.set_grad_enabled(is_on):
            assert_close(fused(x, layer.requires_grad_(of_layer)), function(x, layer))


@pytest.mark.parametrize("need_weights", [False, True])
def test_pytorchs_own_attention_module(need_weights):
    module = torch.nn.MultiheadAttention(8, 2, dropout=0.5, batch_first=True).eval()
    x, y = torch.randn(2, 3, 8, requires_grad=True), torch.randn(2, 5, 8)
    options = {"need_weights": need_weights, "key_padding_mask": torch.ones(2, 5).triu(3) > 0}

    def with_gradients(function):
        results = function(x, y, y, **options)
        return results, torch.autograd.grad(results[0].square().sum(), [x, *module.parameters()])

    with gs.Handle(provider="reference"):
        torch.testing.assert_close(with_gradients(gs.fuse(module)), with_gradients(module))


@pytest.mark.parametrize("compiler", [None, *slow("aot_eager")])
def test_a_buffer_is_written_in_place(compiler):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        @gs.fuse
        def forward(self, x):
            self.total[1:].add_(0) if x.ndim > 1 else self.total.add_(x)
            return self.total * 2

    module = Counting()
    total, call = module.total, torch.compile(module, backend=compiler) if compiler else module
    assert [call(torch.ones(3))[0] for _ in range(3)] == [2, 4, 6]
    assert module.total is total and total.tolist() == [3] * 3
    with pytest.raises(gs.FusionError, match="through another view"):
        module(torch.ones(1, 3))


def _cleared(x, state):
    (z := x * 1)[: state.count] = 0
    return z


READERS = {
    "item": lambda x, state: x * state.count.item(),
    "bound": lambda x, state: x[: state.count],
    "own bound": lambda x, state: state.rows[: state.count] + x[0],
    "written bound": _cleared,
}


@pytest.mark.parametrize("name", READERS)
def test_a_held_number_is_never_read_stale(name):
    read, x = READERS[name], torch.arange(1.0, 6)
    state = SimpleNamespace(count=torch.tensor(0), rows=torch.ones(5))
    fused = gs.fuse(read)
    for _ in range(3):
        state.count.add_(1)
        torch.testing.assert_close(fused.reference(x, state), read(x, state))
    with pytest.raises(gs.FusionError):
        gs.fuse(lambda x, state: (state.count.add_(1), read(x, state))).reference(x, state)
    assert state.count == 3
