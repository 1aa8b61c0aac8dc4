"""`from_pretrained` gives the model that a checkpoint's dequantised weights would."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import gemmsmith as gs
from gemmsmith.interop.torch.placeholders import Placeholder
from tests.interop.models import TOKENS, decoder, gpt2

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [24, 16]}
MXFP4 = {"quant_method": "mxfp4"}


@pytest.fixture(autouse=True)
def fresh():
    """The kernels have tests of their own."""
    torch.manual_seed(0)
    with gs.Handle(provider="reference"), torch.no_grad():
        yield


def random_layer(config, inputs, outputs, *stack):
    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    if config is MXFP4:
        blocks = torch.randint(256, (*stack, outputs, inputs // 32, 16), dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": 120 + blocks[..., 0] % 3}
    if config is FP8:
        codes = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
        return {
            "weight": codes,
            "weight_scale_inv": torch.rand(-(-outputs // 24), inputs // 16) / 8,
        }
    return {
        "qweight": words(inputs // 8, outputs),
        "qzeros": words(inputs // 16, outputs // 8),
        "scales": torch.rand(inputs // 16, outputs).half() / 64,
        "g_idx": torch.randperm(inputs, dtype=torch.int32) // 16,
    }


def write(model, config, folder):
    """Saves it in two files, quantised at random. Gives the float model of the same values."""
    model.save_pretrained(folder / "float")
    floats, tensors = load_file(folder / "float" / "model.safetensors"), {}
    for key, weight in floats.items():
        is_product = any(x in key for x in ("_proj", ".w1", ".w2", ".w3", "c_attn", "c_fc"))
        if (
            not is_product
            or "bias" in key
            or "o_proj" in key
            or (config is MXFP4) != (weight.ndim > 2)
        ):
            tensors[key] = weight
            continue
        has_inputs_first = ".c_" in key or config is MXFP4
        *stack, inputs, outputs = (weight if has_inputs_first else weight.T).shape
        layer = random_layer(config, inputs, outputs, *stack)
        values = torch.tensor(np.asarray(gs.Quantized.from_checkpoint(layer, config)))
        weight.copy_(values if has_inputs_first else values.T)
        tensors |= {key.removesuffix("weight") + name: x for name, x in layer.items()}
    files = {key: f"model-{number % 2}.safetensors" for number, key in enumerate(tensors)}
    for name in set(files.values()):
        save_file({key: x for key, x in tensors.items() if files[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    settings = json.loads((folder / "float" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return type(model).from_pretrained(None, config=model.config, state_dict=floats)


def schemes(model):
    return [x.scheme for x in model.parameters() if hasattr(x, "scheme")]


@pytest.mark.parametrize(
    ("make", "config", "found"),
    [
        (lambda: decoder("Llama", tie_word_embeddings=True), GPTQ, ["gptq uint4"] * 6),
        (gpt2, GPTQ, ["gptq uint4"] * 4),
        (lambda: decoder("Mixtral"), GPTQ, ["gptq uint4"] * 5),
        (lambda: decoder("Qwen3Moe", moe_intermediate_size=32), FP8, ["fp8 float8_e4m3fn"] * 5),
        (lambda: decoder("GptOss"), MXFP4, ["mxfp4 mxfp4"] * 2),
    ],
)
def test_it_is_the_dequantised_model(make, config, found, tmp_path, monkeypatch):
    wanted = write(make(), config, tmp_path)
    monkeypatch.delattr(Placeholder, "dequantized")  # no weight is ever wide
    model = gs.torch.from_pretrained(tmp_path)
    assert type(model) is type(wanted) and schemes(model) == found and not model.training
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == wanted.config.tie_word_embeddings
    assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert_close(logits := model(TOKENS).logits, wanted(TOKENS).logits)
    model.load_state_dict(wanted.state_dict())
    for same in (gs.torch.optimize(model), pickle.loads(pickle.dumps(model))):
        assert schemes(same) == found and torch.equal(same(TOKENS).logits, logits)


@pytest.fixture
def llama(tmp_path):
    return write(decoder("Llama"), GPTQ, tmp_path)


def rewrite(folder, change):
    """As one file, with the name that AutoGPTQ would give it."""
    tensors = {}
    for path in folder.glob("*.safetensors*"):
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    save_file(change(tensors), folder / "gptq_model-4bit-16g.safetensors")


def test_an_old_checkpoint(llama, tmp_path):
    (tmp_path / "float" / "config.json").replace(tmp_path / "config.json")
    (tmp_path / "quantize_config.json").write_text(
        '{"bits": 4, "group_size": 16, "desc_act": true}', "utf-8-sig"
    )
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 2}')
    rewrite(tmp_path, lambda x: x | {"model.layers.0.mlp.up_proj.bias": torch.zeros(64)})
    model = gs.torch.from_pretrained(str(tmp_path), dtype=torch.float64, device="cpu")
    assert_close(model(TOKENS).logits, llama.double()(TOKENS).logits)
    step = model(TOKENS[:, -1:], cache=model(TOKENS[:, :-1]).cache).logits
    assert_close(step, llama(TOKENS).logits[:, -1:], rtol=0, atol=1e-6)
    assert model.generation_config.max_new_tokens == 2
    model.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(saved.state_dict(), llama.state_dict())


def test_a_folder_from_macos_in_the_home_directory(llama, tmp_path, monkeypatch):
    rewrite(tmp_path, dict)
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path.parent))
    model = gs.torch.from_pretrained(f"~/{tmp_path.name}")
    assert_close(model.state_dict(), llama.state_dict())


def test_a_float_checkpoint_is_optimised(llama, tmp_path):
    model = gs.torch.from_pretrained(tmp_path / "float")
    assert type(model.lm_head) is gs.torch.Linear and not schemes(model)
    assert torch.equal(model.lm_head.weight, llama.lm_head.weight)


def test_a_folder_that_was_saved_over_and_a_renamed_class(llama, tmp_path):
    """`save_pretrained` leaves the index of the shards that it replaces."""
    config = tmp_path / "float" / "config.json"
    (tmp_path / "model.safetensors.index.json").replace(
        config.with_name("model.safetensors.index.json")
    )
    config.write_text(config.read_text().replace("LlamaFor", "LLaMAFor"))
    model = gs.torch.from_pretrained(config.parent)
    assert type(model) is type(llama) and torch.equal(model.lm_head.weight, llama.lm_head.weight)
    config.write_text(config.read_text().replace("CausalLM", "Ranking"))
    with pytest.raises(ValueError, match="names 'LLaMAForRanking'"):
        gs.torch.from_pretrained(config.parent)


def test_codes_without_a_config_are_not_taken_for_values(tmp_path):
    write(decoder("Llama"), FP8, tmp_path)
    (tmp_path / "float" / "config.json").replace(tmp_path / "config.json")
    with pytest.raises(ValueError, match=r"e4m3fn codes, but .* no `quantization_config`"):
        gs.torch.from_pretrained(tmp_path)


def test_gradients_and_new_values_follow_act_order(llama, tmp_path):
    ours, theirs = (
        x.model.layers[0].mlp.up_proj for x in (gs.torch.from_pretrained(tmp_path), llama)
    )
    with torch.enable_grad():
        x = torch.randn(3, 32, requires_grad=True)
        assert_close(*(torch.autograd.grad(layer(x).square().sum(), x) for layer in (ours, theirs)))
    ours.weight.copy_(values := torch.rand(64, 32))
    assert_close(ours(torch.eye(32)), values.T, rtol=0, atol=0.04)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {k: v for k, v in x.items() if k != f"{UP}.qzeros"}, f"'{UP}': `qzeros` is"),
        (lambda x: {k: v for k, v in x.items() if k != f"{UP}.scales"}, f"'{UP}.qweight'"),
        (lambda x: {k: v for k, v in x.items() if UP not in k}, f"lacks .* '{UP}.weight'"),
        (lambda x: x | {"model.layers.0.mlp.act.scales": torch.ones(64)}, "mlp.act.scales"),
    ],
)
def test_a_damaged_layer_is_named(llama, change, message, tmp_path):
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        gs.torch.from_pretrained(tmp_path)


def test_a_damaged_file_or_an_unknown_scheme_is_named(llama, tmp_path):
    file, config = tmp_path / "model-1.safetensors", tmp_path / "config.json"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot read .*model-1\.safetensors"):
        gs.torch.from_pretrained(tmp_path)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"model-1\.safetensors"):
        gs.torch.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(ValueError, match="has no `weight_map`"):
        gs.torch.from_pretrained(tmp_path)
    config.write_text(config.read_text().replace('"gptq"', '"aqlm"'))
    with pytest.raises(ValueError, match="`quant_method` is 'aqlm'"):
        gs.torch.from_pretrained(tmp_path)
    config.unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        gs.torch.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        gs.torch.from_pretrained(tmp_path / "absent")


def test_a_placeholder_follows_cuts_and_is_dequantised_for_anything_else():
    from gemmsmith.operands.checkpoints.fp8 import METHOD
    from gemmsmith.operands.checkpoints.layers import Layer

    layer = Layer(random_layer(FP8, 32, 60), FP8)
    whole = Placeholder((60, 32), torch.float32, lambda: METHOD.read(layer), True)
    values = whole.dequantized()
    for change in (lambda x: x.chunk(4)[1].T, lambda x: torch.cat(x.split(20, 1)[::-1], 1)):
        assert torch.equal(change(whole).dequantized(), change(values))
    assert torch.equal(whole.flip(0), values.flip(0))
