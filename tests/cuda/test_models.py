"""Optimised models on a GPU. On the simulator, their tensors stay on the host."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.interop.torch.quantized import frozen_parameter, packed_on
from gemmsmith.interop.torch.quantizing import quantized

gpu, slow = pytest.mark.gpu, pytest.mark.slow
WHERE = [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)]


@pytest.fixture
def there(where):
    """The handle for a model that is on `where`."""
    torch.manual_seed(0)
    with gs.Handle(device="cuda-sim" if where == "cpu" else None) as handle:
        yield handle


def mlp():
    return nn.Sequential(nn.Linear(128, 192), nn.GELU(), nn.Linear(192, 16)).bfloat16()


def exactly(model, stock):
    """`stock` in float64 on the CPU, with the values of `model`."""
    stock.load_state_dict(model.state_dict())
    return stock.double()


def with_gradient(model, x):
    y = model(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y.square().sum(), x)


def assert_near(found, wanted, error=0.02):
    for x, y in zip(found, wanted, strict=True):
        assert (x.cpu().double() - y).norm() < error * y.norm()


def test_int4_runs_on_tensor_cores_and_dequantises_in_place(handle):
    torch.manual_seed(0)
    weight, x = quantized(torch.randn(128, 64), "int4"), torch.randn(3, 128).bfloat16()
    packed = packed_on(handle._settings.device, weight)
    with gs.Handle(device="cpu"):
        values = weight.dequantize()
    given = x.cuda() if packed.device != "cuda-sim" else x
    assert_near([gs.matmul(given, packed)], [x.double() @ torch.from_numpy(values).double()])
    assert "wgmma" in str(handle.last_operation) or "sm_90" not in handle.last_operation.name
    found = packed._content.dequantize("float32")
    assert np.array_equal(found.cpu() if torch.is_tensor(found) else found, values)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_before_or_after_moving(weights, where, there):
    stock, x = mlp(), torch.randn(5, 128).bfloat16()
    before = gs.torch.optimize(copy.deepcopy(stock), weights).to(where)
    after = gs.torch.optimize(copy.deepcopy(stock).to(where), weights)
    assert {p.device.type for p in (*before.parameters(), *after.parameters())} == {where}
    found = with_gradient(before, x.to(where))
    with torch.no_grad():
        assert torch.equal(after(x.to(where)), found[0])
    assert "sm_" in there.last_operation.name
    assert_near(found, with_gradient(exactly(after, stock), x.double()))


@gpu
def test_a_quantised_model_is_saved_moved_back_captured_and_autocast():
    torch.manual_seed(0)
    home, x = gs.torch.optimize(mlp(), "int4"), torch.randn(5, 128).bfloat16()
    model, given = copy.deepcopy(home).cuda(), x.cuda()
    torch.save(model, file := io.BytesIO())
    with torch.no_grad():
        wanted = model(given)
        for place, same in ((None, wanted), ("cpu", home(x))):
            file.seek(0)
            loaded = torch.load(file, map_location=place, weights_only=False)
            assert torch.equal(loaded(x.to(same.device)), same)
        assert torch.equal(copy.deepcopy(model).cpu()(x), home(x))
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.equal(model(given.float()), wanted)
        still, graph = torch.zeros_like(given), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = model(still)
        still.copy_(given)
        graph.replay()
        assert torch.equal(found, wanted)


@pytest.mark.parametrize("where", WHERE)
def test_act_order(where, there):
    layer, x = gs.torch.optimize(nn.Linear(128, 64, dtype=torch.bfloat16)), torch.randn(5, 128)
    packed = gs.pack(quantized(torch.randn(128, 64), "int4"))
    layer.weight = frozen_parameter(packed, "gptq uint4", True, torch.bfloat16, torch.randperm(128))
    stock = exactly(layer, nn.Linear(128, 64))
    found = with_gradient(layer.to(where), x.to(where, torch.bfloat16))
    assert_near(found, with_gradient(stock, x.double()))


@pytest.mark.parametrize("where", WHERE)
def test_a_convolution(where, there):
    stock, x = nn.Conv2d(8, 16, 3, padding=1), torch.randn(2, 8, 6, 6)
    fast = gs.torch.optimize(copy.deepcopy(stock)).to(where)
    found = with_gradient(fast, x.to(where))
    assert "sm_" in there.last_operation.name
    assert_near(found, with_gradient(stock.double(), x.double()), 0.005)


@gpu
def test_tf32_is_as_pytorch_allows():
    layer, x = gs.torch.optimize(nn.Linear(128, 64)).cuda(), torch.randn(64, 128, device="cuda")
    wanted = [exactly(layer, nn.Linear(128, 64))(x.cpu().double())]
    assert_near([exact := layer(x)], wanted, 1e-6)
    torch.set_float32_matmul_precision("high")
    try:
        assert_near([rough := layer(x)], wanted, 0.005)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not torch.equal(exact, rough)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_step_of_generation(family, where, there):
    transformers = pytest.importorskip("transformers")
    from tests.interop.models import TOKENS, decoder

    stock = decoder(family, hidden_size=64, head_dim=16, experts_implementation="eager")
    fast = gs.torch.optimize(copy.deepcopy(stock).bfloat16(), "int4").to(where)
    names, options = [], {"output_logits": True, "return_dict_in_generate": True}
    fast.model.norm.register_forward_hook(lambda *_: names.append(there.last_operation.name))
    config = transformers.GenerationConfig(max_new_tokens=2, min_new_tokens=2, **options)
    tokens = TOKENS.to(where) + 2
    found = fast.generate(tokens, config, attention_mask=torch.ones_like(tokens))
    with torch.no_grad():
        wanted = exactly(fast, stock)(found.sequences[:, :-1].cpu()).logits[:, -1]
    assert_near([found.logits[-1]], [wanted], 0.05)
    assert names[-1].startswith("feed_forward") == (family == "Llama")


@pytest.mark.parametrize("where", WHERE)
def test_adapters_over_a_quantised_conv1d_and_linear_layer_train(where, there):
    transformers = pytest.importorskip("transformers")
    from tests.interop.models import Adapted

    first = transformers.pytorch_utils.Conv1D(64, 128).requires_grad_(False)
    stock = nn.Sequential(Adapted(nn.Linear(128, 128)), first, nn.GELU(), Adapted(nn.Linear(64, 8)))
    fast = gs.torch.optimize(copy.deepcopy(stock).bfloat16().to(where), "int4")
    x = torch.randn(16, 128).bfloat16()
    found, wanted = (
        torch.autograd.grad(m(y).square().sum(), [p for p in m.parameters() if p.requires_grad])
        for m, y in ((fast, x.to(where)), (exactly(fast, stock), x.double()))
    )
    assert len(found) == 4
    assert_near(found, wanted, 0.03)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize(
    ("family", "config"), [("Llama", "GPTQ"), ("Llama", "FP8"), ("GptOss", "MXFP4")]
)
def test_a_checkpoint_is_loaded_to_the_device(family, config, where, there, tmp_path):
    pytest.importorskip("transformers")
    from tests.interop import models, test_pretrained

    with torch.no_grad():
        with gs.Handle(device="cpu"):
            stock = models.decoder(family)
            stock = test_pretrained.write(stock, getattr(test_pretrained, config), tmp_path)
        model = gs.torch.from_pretrained(tmp_path, device=where, dtype=torch.float16)
        found = model(models.TOKENS.to(where)).logits
        assert "sm_" in there.last_operation.name
        assert_near([found], [stock(models.TOKENS).logits])


@gpu
@slow
def test_each_format_of_checkpoint_multiplies():
    pytest.importorskip("safetensors")
    from tests.narrow.test_checkpoints import CONFIGS, layer

    for tensors, config, values in map(layer, CONFIGS):
        weight = gs.pack(gs.Quantized.from_checkpoint(tensors, config)).to("cuda")
        x = torch.randn(3, values.shape[-2]).bfloat16()
        assert_near([gs.matmul(x.cuda(), weight)], [x.double() @ torch.tensor(values).double()])


@gpu
@slow
def test_generation_with_a_static_cache_which_transformers_compiles():
    pytest.importorskip("transformers")
    from tests.interop.models import TOKENS, decoder

    torch.manual_seed(0)
    stock, tokens = decoder("Llama", hidden_size=64, head_dim=16), TOKENS.cuda() + 2
    fast = gs.torch.optimize(copy.deepcopy(stock).bfloat16().cuda(), "int4")
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 5}
    found = fast.generate(tokens, cache_implementation="static", max_new_tokens=5, **options)
    with torch.no_grad():
        wanted = exactly(fast, stock)(found.sequences[:, :-1].cpu()).logits[:, -1]
    assert_near([found.logits[-1]], [wanted], 0.05)
    torch.compiler.reset()
