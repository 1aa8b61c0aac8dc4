"""What `optimize` does beyond linear layers, and how well it quantises."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gemmsmith as gs
from gemmsmith.interop.torch.quantizing import most_sensitive, quantized
from tests.interop.models import TOKENS, Adapted, decoder
from tests.support import our_modules_in


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)


@pytest.fixture
def reference():
    """The kernels have tests of their own."""
    with gs.Handle(provider="reference") as handle:
        yield handle


def with_gradients(model, x, result=lambda y: y):
    y = result(model(x))
    trained = [p for p in (x, *model.parameters()) if p.requires_grad]
    return y, torch.autograd.grad(y.square().mean(), trained)


def last(x):
    return x.to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Conv1d(4, 6, 3, 2, 1), torch.randn(2, 9, 4).mT),
        (lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2), torch.randn(4, 9)),
        (lambda: nn.Conv2d(1, 6, 3, bias=False), torch.randn(2, 1, 5, 5)),
        (lambda: nn.Conv2d(4, 4, 3, 1, 1, groups=4), last(torch.randn(2, 4, 5, 5))),
        (lambda: last(nn.Conv2d(4, 6, 3, 1, 1, padding_mode="reflect")), torch.randn(2, 4, 5, 5)),
        (lambda: nn.Conv2d(3, 6, 3), torch.randn(2, 1, 5, 5).expand(-1, 3, -1, -1)),
        (lambda: nn.Conv2d(3, 6, 3), torch.randn(2, 5, 5, 3).transpose(1, 3)),
        (lambda: nn.Conv2d(3, 6, 3), torch.randn(5, 5, 3).permute(2, 0, 1)),
        (lambda: nn.Conv3d(2, 3, (1, 2, 3)), torch.randn(1, 2, 3, 4, 5)),
    ],
)
def test_a_convolution(make, x, reference):
    stock, x = make(), x.requires_grad_()
    fast = pickle.loads(pickle.dumps(gs.torch.optimize(copy.deepcopy(stock), "int8")))
    assert_close(fast(x), stock(x), check_stride=True)
    assert reference.last_operation.name.startswith("conv")
    assert_close(with_gradients(fast, x), with_gradients(stock, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_convolution_reads_its_filter_in_place_and_suits_pytorchs_tools():
    stock, x = nn.Conv2d(4, 6, 3), torch.randn(2, 4, 5, 5)
    fast = gs.torch.optimize(copy.deepcopy(stock)).requires_grad_(False)
    for _ in range(2):
        assert_close(fast(x), stock(x))
        stock.weight.data.mul_(2), fast.weight.data.mul_(2)
    for tool in (torch.jit.script, torch.fx.symbolic_trace, torch.func.vmap):
        assert_close(tool(fast)(x), stock(x))
    for wrong, message in ((x[:, :3], "to have 4 channels"), (x[..., :2], "Kernel size can't")):
        with pytest.raises(RuntimeError, match=message):
            fast(wrong)


@pytest.mark.parametrize(
    ("family", "weights"), [("Mixtral", None), ("GptOss", None), ("GptOss", "int4")]
)
def test_experts(family, weights, reference):
    stock = decoder(family, experts_implementation="eager")
    fast = gs.torch.optimize(copy.deepcopy(stock), weights)
    stock.load_state_dict(fast.state_dict())
    for ours, theirs in zip(fast.parameters(), stock.parameters(), strict=True):
        theirs.requires_grad_(ours.requires_grad)
    experts = fast.model.layers[0].mlp.experts
    assert getattr(experts.down_proj, "scheme", None) == weights
    assert isinstance(experts, type(stock.model.layers[0].mlp.experts))
    with torch.profiler.profile() as profile:
        experts(torch.randn(1, 32), torch.tensor([[2, 0]]), torch.ones(1, 2))
    assert not [x.name for x in profile.events() if "mm" in x.name or "dequantized" in x.name]
    assert_close(*(with_gradients(x, TOKENS, lambda y: y.logits) for x in (fast, stock)))
    assert our_modules_in(pickle.dumps(fast)) <= {"gemmsmith", "gemmsmith.torch"}
    assert_close(copy.deepcopy(fast).double()(TOKENS).logits, stock.double()(TOKENS).logits)


def test_adapters_over_a_quantised_base_train(reference):
    stock = nn.Sequential(Adapted(nn.Linear(64, 64)), nn.GELU(), Adapted(nn.Linear(64, 8)))
    fast, x = gs.torch.optimize(copy.deepcopy(stock), "int4"), torch.randn(16, 64)
    stock.load_state_dict(fast.state_dict())
    assert [hasattr(layer.weight, "scheme") for layer in fast[0].children()] == [True, False, False]
    curves = []
    for model in (fast, stock):
        optimiser = torch.optim.SGD(model.parameters(), 1)
        curves.append(curve := [])
        for _ in range(20):
            optimiser.zero_grad()
            curve.append(loss := (model(x) - x[:, :8]).square().mean())
            loss.backward()
            optimiser.step()
    assert_close(*curves)
    assert curve[-1] < curve[0] / 2


def test_a_quantised_model_is_prepared_and_its_head_copied_as_peft_does_it(reference):
    model = gs.torch.optimize(nn.Sequential(nn.Linear(64, 8)).bfloat16(), "int8")
    codes = model[0].weight.operand
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32)
    assert model[0].weight.dtype == torch.float32 and model[0].weight.operand is codes

    wrapper, x = nn.Module(), torch.randn(3, 64)
    wrapper.modules_to_save = nn.ModuleDict()
    wrapper.modules_to_save["default"] = head = copy.deepcopy(model)
    assert_close(y := head.requires_grad_()(x), model(x))
    y.sum().backward()
    assert_close(head[0].weight.grad, x.sum(0).expand(8, 64))
    assert model[0].weight.operand is codes


def test_int4_beats_plain_rounding_and_clips_little():
    weight = torch.randn(200, 48) * torch.logspace(-30, 30, 48)
    ours, plain = quantized(weight, "int4"), gs.quantize(weight, "uint4", block=(32, 1))
    steps = plain.scales.repeat(32, 0)[:200]
    errors = [abs(x.dequantize() - weight.numpy()) / steps for x in (ours, plain)]
    assert np.square(errors[0]).mean() < 0.96 * np.square(errors[1]).mean()
    assert errors[0].max() < 0.6 and ours.nbytes < 0.9 * plain.nbytes


def test_int4_finds_its_own_codes_again_in_a_state_dict():
    saved, loaded = (gs.torch.optimize(nn.Linear(200, 48), "int4") for _ in range(2))
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_int4_keeps_zeros_constants_and_a_bad_value_to_their_groups():
    weight = torch.tensor([0, 3.75, -1e38, 1, 1]).repeat(64, 1)
    weight[3, 3], weight[40, 4] = torch.nan, torch.inf
    found = torch.from_numpy(quantized(weight, "int4").dequantize())
    weight[:32, 3] = weight[32:, 4] = torch.nan
    assert_close(found, weight, equal_nan=True, rtol=0.004, atol=0)


def test_the_ends_and_the_small_layers_get_eight_bits():
    sizes = [32 if i in (5, 9) else 64 for i in range(20)]
    assert np.flatnonzero(most_sensitive(sizes)).tolist() == [0, 5, 9, 19]
    model = gs.torch.optimize(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), "int4")
    assert [layer.weight.scheme for layer in gs.torch.optimize(model, "int4")] == ["int4", "int8"]
    with pytest.raises(ValueError, match="layer '0' is already int4"):
        gs.torch.optimize(model, "int8")
