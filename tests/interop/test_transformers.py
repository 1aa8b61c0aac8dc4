"""The attention and MLP modules of transformers fuse unchanged."""

import importlib

import pytest
import torch
from torch.testing import assert_close

import gemmsmith as gs
from tests.support import slow

FAMILIES = ["Llama", *slow("Qwen3", "Gemma", "Mixtral")]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 50}


def module_of(family, part, *args, **options):
    name = family.lower()
    code = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    config = getattr(code, f"{family}Config")(**SIZES, **options)
    torch.manual_seed(0)
    module = getattr(code, family + part)(32 if part == "RMSNorm" else config, *args)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.2)
    return module


def hidden(length=5):
    return torch.randn(2, length, 32, requires_grad=True)


def angles(length=5):
    turns = torch.rand(2, length, 4).repeat(1, 1, 2) * 6
    return turns.cos(), turns.sin()


def assert_fuses(module, x, *args, traces, **kwargs):
    """Values and gradients are eager's, and the trace is soon reused."""
    fused = gs.fuse(module)

    def with_gradients(function):
        results = function(x, *args, **kwargs)
        results = results if isinstance(results, tuple) else (results,)
        total = sum(y.sin().sum() for y in results if y is not None)
        return results, torch.autograd.grad(total, [x, *module.parameters()])

    assert_close(with_gradients(fused), with_gradients(module), atol=1e-4, rtol=1e-4)
    fused(x, *args, **kwargs)
    traces.clear()
    fused(x, *args, **kwargs)
    assert not traces
    return fused


@pytest.mark.parametrize("family", FAMILIES[:3])
@pytest.mark.parametrize(("part", "kernels"), [("MLP", 2), ("RMSNorm", 1)])
def test_feed_forward(family, part, kernels, traces):
    fused = assert_fuses(module_of(family, part), x := hidden(), traces=traces)
    assert len(fused.plan(x).launches) <= kernels


@pytest.mark.slow
@pytest.mark.parametrize("experts", [None, "eager", "grouped_mm", "batched_mm"])
def test_mixtrals_experts(experts, traces):
    options = {"num_local_experts": 4, "experts_implementation": experts}
    module = module_of("Mixtral", "SparseMoeBlock", **options)
    assert_fuses(module, hidden(), traces=traces)
    assert module.experts.config._experts_implementation == experts


def test_eager_experts_are_ragged_products():
    module, x = module_of("Mixtral", "SparseMoeBlock", num_local_experts=4), hidden()
    assert_close(gs.fuse(module).reference(x), module(x))


def test_attention_in_inference(traces):
    module = module_of("Llama", "Attention", 0, attn_implementation="sdpa")
    fused, given = gs.fuse(module), (hidden(), angles(), None)
    with torch.no_grad():
        for _ in range(4):
            assert_close(fused(*given), module(*given))
    assert len(traces) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("core", "is_masked"), [("sdpa", False), ("sdpa", True), ("eager", True)])
def test_attention(family, core, is_masked, traces):
    module = module_of(family, "Attention", 0, attn_implementation=core)
    mask = torch.full((2, 1, 5, 5), -1e9).triu(1) if is_masked else None
    assert_fuses(module, hidden(), angles(), attention_mask=mask, traces=traces)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma", "Mixtral"])
def test_a_whole_layer_on_a_gpu(family):
    options = {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm"}
    layer, x, turns = module_of(family, "DecoderLayer", 0, **options), hidden(), angles()
    with torch.no_grad(), gs.Handle(device="cuda-sim"):
        found = gs.fuse(layer)(x, position_embeddings=turns)
    assert_close(found, layer(x, position_embeddings=turns), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_a_cache_grows(family, traces):
    from transformers import DynamicCache

    module = module_of(family, "Attention", 0, attn_implementation="sdpa").requires_grad_(False)
    fused, ours, theirs = gs.fuse(module), DynamicCache(), DynamicCache()
    for length in (130, *[1] * 20):
        x, turns = hidden(length).detach(), angles(length)
        assert_close(fused(x, turns, None, ours), module(x, turns, None, theirs))
        assert_close(*((cache.layers[0].keys, cache.layers[0].values) for cache in (ours, theirs)))
    assert len(traces) < 16


@pytest.mark.parametrize("options", [{"provider": "reference"}, *slow({}, {"device": "cuda-sim"})])
def test_a_static_cache_is_written_in_place(options, traces):
    from transformers import StaticCache

    module = module_of("Llama", "Attention", 0, attn_implementation="sdpa")
    fused, (ours, theirs) = gs.fuse(module), (StaticCache(module.config, 12) for _ in range(2))
    addresses, seen = set(), 0
    for length in (4, *[1] * 6):
        traces.clear()
        mask = torch.arange(12) <= torch.arange(seen, seen := seen + length)[:, None]
        given = hidden(length).detach(), angles(length), mask[None, None]
        with torch.no_grad(), gs.Handle(**options):
            assert_close(fused(*given, ours), module(*given, theirs))
        assert_close(*((cache.layers[0].keys, cache.layers[0].values) for cache in (ours, theirs)))
        addresses.add(ours.layers[0].keys.data_ptr())
    assert len(addresses) == 1 and not traces
    with pytest.raises(gs.FusionError, match="no_grad"):
        fused(*given, ours)
    assert ours.get_seq_length() == 10


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_whole_model_trains(family):
    model = module_of(family, "ForCausalLM", attn_implementation="sdpa")
    ids, options = (
        torch.randint(50, (2, 5)),
        {"output_router_logits": True} if family == "Mixtral" else {},
    )

    def gradients(function):
        loss = function(ids, labels=ids, use_cache=False, **options).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    assert_close(gradients(gs.fuse(model)), gradients(model), atol=1e-4, rtol=1e-4)
