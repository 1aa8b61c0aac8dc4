"""A step of generation in an optimised decoder layer is two fused calls, and changes nothing."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama

import gemmsmith as gs
from tests.interop.models import TOKENS, Adapted, decoder

MASK = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
WINDOW = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 0}


def twins(family="Llama", weights=None, **options):
    torch.manual_seed(0)
    stock = decoder(family, **options)
    for parameter in stock.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    fast = gs.torch.optimize(copy.deepcopy(stock), weights)
    stock.load_state_dict(fast.state_dict())
    return stock, fast


def generated(model, **options):
    """The logits of three tokens, and whether the last of them took the fused calls."""
    names, handle = [], gs.dispatch.handle.current()
    hook = model.model.norm.register_forward_hook(lambda *_: names.append(handle.last_operation))
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found = model.generate(TOKENS, attention_mask=MASK, max_new_tokens=3, **options)
    hook.remove()
    return found.logits, str(names[-1]).startswith("feed_forward")


@pytest.fixture
def reference():
    with gs.Handle(provider="reference"):
        yield


@pytest.mark.parametrize(
    ("family", "weights", "options", "cache"),
    [
        ("Llama", "int4", {"mlp_bias": True, "attention_bias": True}, "static"),
        ("Mistral", None, WINDOW, None),
        ("Qwen2", "int8", WINDOW, None),
        ("Qwen3", None, {"attn_implementation": "eager"}, None),
    ],
)
def test_each_family(family, weights, options, cache, reference):
    stock, fast = twins(family, weights, **options)
    found, is_fused = generated(pickle.loads(pickle.dumps(fast)), cache_implementation=cache)
    assert is_fused
    assert_close(found, generated(stock, cache_implementation=cache)[0])


def test_our_kernels_see_a_write_between_steps():
    stock, fast = twins()
    for _ in range(2):
        found, is_fused = generated(fast)
        assert is_fused
        assert_close(found, generated(stock)[0])
        for model in (stock, fast):
            model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
            model.model.layers[0].input_layernorm.variance_epsilon = 0.5


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.mlp.down_proj.register_forward_hook(lambda _, args, y: 2 * y),
        lambda x: x.mlp.register_forward_pre_hook(lambda _, args: 2 * args[0]),
        lambda x: setattr(x.input_layernorm, "forward", torch.tanh),
        lambda x: setattr(x.mlp, "act_fn", nn.GELU().eval()),
        lambda x: setattr(x.self_attn, "v_proj", Adapted(x.self_attn.v_proj).eval()),
        lambda x: nn.utils.parametrize.register_parametrization(x.mlp.up_proj, "weight", nn.Tanh()),
        lambda x: nn.utils.parametrize.register_parametrization(x.mlp.up_proj, "bias", nn.Tanh()),
        lambda x: setattr(x.self_attn.train(), "attention_dropout", 1.0),
    ],
)
def test_a_changed_layer_runs_its_own_code(change, reference):
    stock, fast = twins(mlp_bias=True)
    for model in (stock, fast):
        torch.manual_seed(0)
        change(model.model.layers[0])
        model.model.layers[0].mlp.eval()
    assert_close(generated(fast)[0], generated(stock)[0])


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("owner", "name"),
    [(llama, "rotate_half"), (llama.LlamaDecoderLayer, "forward"), (llama.LlamaMLP, "forward")],
)
def test_a_patch_to_transformers_takes_effect(owner, name, monkeypatch, reference):
    stock, fast = twins()
    original = getattr(owner, name)
    patch = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs).tanh())
    monkeypatch.setattr(owner, name, patch)
    assert_close(generated(fast)[0], generated(stock)[0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointed_training_is_as_before(reference):
    gradients = []
    for model in twins():
        model.train().gradient_checkpointing_enable()
        calls = []
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, x=calls: x.append(1))
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(([x.grad for x in model.parameters()], calls))
    assert_close(*gradients)
