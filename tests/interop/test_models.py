"""`optimize` and the back end for `torch.compile`, on small models with random weights."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn

import gemmsmith as gs
from gemmsmith.interop.torch.backend import compile_graph

TOKENS = torch.arange(12).reshape(2, 6)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def small():
    return nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 8, bias=False)).eval()


def gpt2():
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=32, vocab_size=50, eos_token_id=1, bos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
    return transformers.BertModel(
        transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    ).eval()


@pytest.mark.parametrize(("weights", "error"), [(None, 1e-6), ("int8", 0.01), ("int4", 0.1)])
def test_optimize(weights, error):
    model, x = small(), torch.randn(3, 5, 64)
    before, wanted, original = (
        copy.deepcopy(model.state_dict()),
        model(x).detach(),
        weakref.ref(model[0].weight),
    )
    assert gs.torch.optimize(model, weights) is model
    gc.collect()
    assert original() is None
    torch.testing.assert_close(model(x), wanted, rtol=0, atol=error)
    assert list(model.state_dict()) == list(before)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=error / 10)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), model(x))


def test_loading_packs_anew():
    model, other, x = gs.torch.optimize(small()), small(), torch.randn(3, 64)
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(x), other(x))
    torch.testing.assert_close(model.double()(x.double()), other.double()(x.double()))
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight"):
        model.load_state_dict({})
    with pytest.raises(RuntimeError, match=r"size mismatch for 2\.weight"):
        model.load_state_dict({**other.state_dict(), "2.weight": torch.ones(2, 2)})


def test_a_packed_weight_can_be_read_but_not_changed():
    layer = nn.Linear(4, 3)
    before = layer.weight.detach().clone()
    gs.torch.optimize(layer)
    assert torch.equal(layer.weight + 0, before)
    assert layer.weight.T.tolist() == layer.weight.numpy().T.tolist() == before.T.tolist()
    assert torch.equal(gs.matmul(torch.eye(3), layer.weight), before)
    for copied in (copy.deepcopy, torch.from_dlpack, lambda x: pickle.loads(pickle.dumps(x))):
        assert torch.equal(copied(layer.weight.T), before.T)
    with torch.inference_mode():
        assert torch.equal(layer.weight.to(torch.float64).mul_(2), 2 * before.double())
    for change in (
        lambda w: w.data.zero_(),
        lambda w: w[0].zero_(),
        lambda w: w.__setitem__(0, 0),
        lambda w: setattr(w, "data", before),
        lambda w: torch.add(before, 1, out=w),
        nn.init.eye_,
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            change(layer.weight)


def test_gradients_still_reach_the_input():
    model, x = small(), torch.randn(3, 64, requires_grad=True)
    wanted = torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(gs.torch.optimize(model)(x).sum(), x), wanted)


def test_conv1d_layers_a_tied_weight_and_generate():
    model, options = gpt2(), {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 49}
    wanted, logits = model.generate(TOKENS, **options), model(TOKENS).logits
    gs.torch.optimize(model)
    assert "Packed(shape=(32, 96)" in repr(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model.generate(TOKENS, **options), wanted)
    torch.testing.assert_close(model(TOKENS).logits, logits)


def compiled(model):
    """Also gives the names of the fused calls."""
    names = []

    def backend(module, examples):
        run = compile_graph(module, examples)
        called = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
        names.extend(name for name in called if name.startswith("fused"))
        return run

    return torch.compile(model, backend=backend, fullgraph=True), names


def test_the_back_end_is_registered():
    model, x = small(), torch.randn(3, 64)
    with gs.Handle() as handle:
        torch.testing.assert_close(torch.compile(model, backend="gemmsmith")(x), model(x))
    assert handle.last_operation is not None


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_encoder(is_packed):
    model = bert()
    with torch.no_grad():
        wanted = [model(TOKENS[:, :n]).last_hidden_state for n in (6, 4, 3)]
        fast, names = compiled(gs.torch.optimize(model) if is_packed else model)
        torch.testing.assert_close(
            [fast(TOKENS[:, :n]).last_hidden_state for n in (6, 4, 3)], wanted
        )
    linear = "fused_packed_linear" if is_packed else "fused_linear"
    assert {f"{linear}_gelu", f"{linear}_dropout_add_layer_norm"} <= set(names)


def test_a_residual_block_that_works_in_place_and_its_gradients():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.relu = (
                nn.Conv2d(4, 4, 3, padding=1),
                nn.BatchNorm2d(4),
                nn.ReLU(True),
            )

        def forward(self, x):
            y = self.norm(self.conv(x))
            y += x
            return self.relu(y).sort().values

    model, x = Block().eval(), torch.randn(2, 4, 5, 5)
    fast, names = compiled(model)
    torch.testing.assert_close(fast(x), model(x))
    assert names == ["fused_conv2d_batch_norm_add_relu"]
    gradients = (
        torch.autograd.grad(f(x).square().sum(), model.parameters()) for f in (fast, model)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_region_is_not_moved_past_a_change_to_its_input():
    def function(a, b):
        z = a @ b
        a.mul_(2)
        return (z + a).relu(), nn.functional.dropout(b @ b, 1.0)

    (fast, names), a, b = compiled(function), torch.randn(4, 4), torch.randn(4, 4)
    torch.testing.assert_close(fast(a.clone(), b), function(a.clone(), b))
    assert names == ["fused_matmul", "fused_matmul"]


def test_autocast_is_left_to_pytorch():
    model, x = small(), torch.randn(3, 64)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(model)[0](x), model(x))


def test_results_that_are_aliases_stay_so():
    def function(a):
        y = a @ a
        z = y.float()
        z[0] = 7
        return y, z

    a = torch.randn(4, 4)
    torch.testing.assert_close(compiled(function)[0](a), function(a))


def test_one_result_has_a_gradient_with_respect_to_another():
    a = torch.randn(4, 4, requires_grad=True)
    y, z = compiled(lambda a: ((y := a @ a), y * 3))[0](a)
    assert torch.autograd.grad(z.sum(), y)[0].unique().tolist() == [3]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_transforms_are_left_to_pytorch(transform):
    x, w = torch.randn(3, 4), torch.randn(4, 4)
    function = transform(lambda x: (x @ w).tanh().sum())
    torch.testing.assert_close(compiled(function)[0](x), function(x))
    with pytest.raises(TypeError, match=r"under torch\.func"):
        transform(lambda x: gs.matmul(x, w).sum())(x)
