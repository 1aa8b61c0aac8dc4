"""A model that `optimize` has changed behaves as a model."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import gemmsmith as gs
from gemmsmith.interop.torch import quantized
from tests.interop.models import TOKENS, gpt2, small
from tests.support import our_modules_in

each_format = pytest.mark.parametrize("weights", [None, "int8"])


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)


def twins(weights=None, make=small):
    """A stock model with the optimised one's values, the optimised one, and an input."""
    stock = make()
    fast = gs.torch.optimize(copy.deepcopy(stock), weights)
    stock.load_state_dict(fast.state_dict())
    return stock, fast, torch.randn(3, 64)


def products_in_pytorch(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events()} & {"aten::mm", "aten::addmm"}


@pytest.mark.parametrize(("weights", "error"), [(None, 1e-6), ("int8", 0.01), ("int4", 0.1)])
def test_optimize(weights, error):
    model, x = small(), torch.randn(3, 5, 64)
    before, wanted = copy.deepcopy(model.state_dict()), model(x).detach()
    original = weakref.ref(model[0].weight)
    assert gs.torch.optimize(model, weights) is model
    gc.collect()
    assert original() is (None if weights else model[0].weight)
    assert isinstance(model[0], nn.Linear) and isinstance(model[0].weight, nn.Parameter)
    assert_close(model(x), wanted, rtol=0, atol=error)
    assert list(model.state_dict()) == list(dict(model.named_parameters())) == list(before)
    assert_close(model.state_dict(), before, rtol=0, atol=error / 10)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), model(x))
        assert type(other[0].weight) is type(model[0].weight)


@each_format
def test_the_products_are_ours_in_both_passes(weights):
    stock, fast, x = twins(weights)
    x.requires_grad_()
    assert products_in_pytorch(lambda: stock(x).sum().backward())
    assert not products_in_pytorch(lambda: fast(x).sum().backward())


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize(
    "write",
    [
        fused_step,
        lambda m: m[0].weight.data.mul_(2),
        lambda m: m[0].weight.detach().numpy().fill(0.5),
        lambda m: m.state_dict()["0.weight"][3].zero_(),
        lambda m: setattr(m[2].weight, "data", torch.ones(8, 48)),
        lambda m: setattr(m[2], "weight", nn.Parameter(torch.ones(5, 48))),
        lambda m: nn.utils.vector_to_parameters(torch.full((3504,), 0.01), m.parameters()),
        lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
        lambda m: parametrizations.weight_norm(m[0]).parametrizations.weight.original0.data.add_(1),
    ],
)
def test_a_write_takes_effect(write):
    stock, fast, x = twins()
    before = fast(x)
    write(stock), write(fast)
    assert_close(fast(x), stock(x))
    assert not torch.equal(fast(x), before)


@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 3, 64)])
def test_training_with_an_optimiser_made_earlier(shape):
    stock = nn.Sequential(nn.Linear(64, 8), nn.ReLU(inplace=True), Conv1D(4, 8))
    stock[0].bias.requires_grad_(False)
    fast, x = copy.deepcopy(stock), torch.randn(shape)
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (stock, fast)]
    gs.torch.optimize(fast)
    for model, optimiser in zip((stock, fast), optimisers, strict=True):
        given = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(given).square().sum(), given, create_graph=True)
        (model(given).sum() + slope.square().sum()).backward()
        optimiser.step()
    assert_close(fast.state_dict(), stock.state_dict())
    assert fast[0].bias.grad is None


def exported(model, x):
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    return torch.export.load(file).module()(x + 1)


def with_autocast(model, x):
    with torch.autocast("cpu"):
        return model[0](x.bfloat16().float())


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def with_other_weights(model, x):
    ones = {name: torch.full(p.shape, 0.1) for name, p in model.named_parameters()}
    return torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())(ones), model(x)


USES = {
    "functional_call": with_other_weights,
    "vmap": lambda model, x: torch.func.vmap(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "export": exported,
    "make_fx": lambda model, x: make_fx(model)(x)(x + 1),
    "jit.trace": lambda model, x: torch.jit.trace(model, x)(x + 1),
    "jit.script": lambda model, x: torch.jit.script(model)(x),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
    "double": lambda model, x: model.double()(x.double()),
    "sparse": lambda model, x: model[2](x[:, :48].to_sparse()),
    "inference": lambda model, x: torch.inference_mode()(copy.deepcopy)(model).requires_grad_(
        False
    )(x),
}


@each_format
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("use", USES)
def test_pytorchs_tools_take_it(use, weights):
    torch.compiler.reset()
    stock, fast, x = twins(weights)
    assert_close(USES[use](fast, x), USES[use](stock, x))


def test_a_dispatch_mode_sees_the_products():
    stock, fast, x = twins()
    assert counted(fast, x) == counted(stock, x) > 0


@each_format
def test_autocast_is_obeyed(weights):
    stock, fast, x = twins(weights)
    assert_close(with_autocast(fast, x), with_autocast(stock, x), rtol=0.01, atol=0.01)


@each_format
def test_a_wrong_input_gives_pytorchs_error(weights):
    _, fast, x = twins(weights)
    for wrong, message in ((x[:, :5], "cannot be multiplied"), (x.double(), "same dtype")):
        with pytest.raises(RuntimeError, match=message):
            fast(wrong)


def test_it_leaves_the_cpu_unless_it_is_quantised():
    assert twins()[1].to("meta")(torch.empty(3, 64, device="meta")).shape == (3, 8)
    with pytest.raises(RuntimeError, match=r"on the CPU or a GPU, and cannot become .* on meta"):
        twins("int8")[1].to("meta")
    with pytest.raises(ValueError, match="on the CPU or a GPU only, but layer '0' is on meta"):
        gs.torch.optimize(small().to("meta"), "int8")


@each_format
@pytest.mark.parametrize("assign", [False, True])
def test_loading(weights, assign):
    (_, model, x), other = twins(weights), small()
    model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert torch.equal(model(x), gs.torch.optimize(other, weights)(x))
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight"):
        model.load_state_dict({})
    with pytest.raises(RuntimeError, match=r"size mismatch for 2\.weight"):
        model.load_state_dict({**other.state_dict(), "2.weight": torch.ones(2, 2)})


@each_format
def test_assigned_values_are_copied_and_a_parameter_is_tied(weights):
    (_, model, _), values = twins(weights), torch.full((8, 48), 0.5)
    kind, model[2].weight = type(model[2].weight), values
    values.zero_()
    assert type(model[2].weight) is kind
    assert_close(model[2](torch.ones(48)), torch.full((8,), 24.0))
    model[2].weight = shared = nn.Parameter(values)
    assert model[2].weight is shared


def test_a_second_optimize_applies_its_options_or_refuses():
    once, twice, x = twins()
    gs.torch.optimize(once, "int8")
    for _ in range(2):
        assert torch.equal(gs.torch.optimize(twice, "int8")(x), once(x))
    twice.insert(0, nn.Linear(64, 64))
    for weights in (None, "int4"):
        with pytest.raises(ValueError, match="layer '1' is already int8"):
            gs.torch.optimize(twice, weights)
    assert type(twice[0]) is nn.Linear


def test_a_quantised_weight_can_be_read_but_not_changed():
    layer = gs.torch.optimize(nn.Linear(4, 3), "int8")
    before = layer.weight + 0
    assert_close(layer(torch.eye(4)), before.T + layer.bias)
    assert layer.weight.T.tolist() == layer.weight.numpy().T.tolist() == before.T.tolist()
    assert torch.equal(gs.matmul(torch.eye(3), layer.weight), before)
    for copied in (copy.deepcopy, torch.from_dlpack, lambda x: pickle.loads(pickle.dumps(x))):
        assert torch.equal(copied(layer.weight.T), before.T)
    with torch.inference_mode():
        assert torch.equal(layer.weight.to(torch.float64).mul_(2), 2 * before.double())
    for change in (
        lambda w: w.data.zero_(),
        lambda w: w[0].zero_(),
        lambda w: w.T.chunk(2)[1].data.zero_(),
        lambda w: w.__setitem__(0, 0),
        lambda w: setattr(w, "data", before),
        lambda w: torch.add(before, 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        nn.init.eye_,
    ):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode(), pytest.raises(RuntimeError, match="cannot be changed in place"):
                change(layer.weight)
    assert torch.equal(layer.weight, before)
    assert not layer.requires_grad_(True).weight.requires_grad


def test_writes_to_a_quantised_state_dict_take_effect():
    (_, model, _), x = twins("int8"), torch.ones(48)
    first, second = (model.state_dict()["2.weight"] for _ in range(2))
    first.copy_(torch.ones(8, 48))
    second.data[1:] *= 2
    assert_close(model[2](x), torch.tensor([48.0, *[96] * 7]))
    model[2].weight.data.copy_(torch.tensor(3))
    assert_close(model[2](x), torch.full((8,), 144.0))


def test_a_quantised_state_dict_is_saved_as_plain_tensors():
    state = twins("int4")[1].state_dict()
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    for loaded in (torch.load(file), safetensors.torch.load(safetensors.torch.save(state))):
        assert {type(x) for x in loaded.values()} == {torch.Tensor}
        assert_close(loaded, state, rtol=0, atol=0)


def test_gradients_pass_a_quantised_layer_unless_it_has_changed():
    stock, fast, x = twins("int4")
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).square().sum(), (x, m[0].bias)) for m in (fast, stock)))
    loss = fast(x).sum()
    fast.load_state_dict(small().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_codes_are_freed_with_their_model():
    model = twins("int8")[1]
    codes = weakref.ref(quantized.packed_for(model[0].weight.key))
    assert model[0].weight.nbytes == 48 * 64 + 48 * 4
    del model
    gc.collect()
    assert codes() is None


def test_only_weights_that_overlap_are_tied():
    model, memory = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(12, 4)
    for layer, start in zip(model, (0, 4, 6), strict=True):
        layer.weight = nn.Parameter(memory[start : start + 4])
    assert [x.weight.requires_grad for x in gs.torch.optimize(model, "int8")] == [False, True, True]


@each_format
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_language_model(weights, is_tied, tmp_path):
    stock, fast, _ = twins(weights, lambda: gpt2(tie_word_embeddings=is_tied))
    assert isinstance(fast.transformer.h[0].mlp.c_fc, Conv1D)
    assert not products_in_pytorch(lambda: fast(TOKENS))
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 49}
    assert torch.equal(fast.generate(TOKENS, **options), stock.generate(TOKENS, **options))
    for model in (stock, fast):
        torch.manual_seed(0)
        model.resize_token_embeddings(60, mean_resizing=False)
    assert (fast.lm_head.weight is fast.transformer.wte.weight) == is_tied
    assert_close(fast(TOKENS + 48).logits, stock(TOKENS + 48).logits)
    fast.save_pretrained(tmp_path)
    assert_close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())


@each_format
def test_pytorchs_transformer_layer_never_unpacks_a_weight(weights):
    stock, fast, x = twins(weights, lambda: nn.TransformerEncoderLayer(64, 2, 48, batch_first=True))
    with torch.no_grad(), torch.profiler.profile() as profile:
        found = fast.eval()(x[None])
    names = {event.name for event in profile.events()}
    assert "gemmsmith::dequantized_weight" not in names
    assert ("aten::_transformer_encoder_layer_fwd" in names) == (weights is None)
    assert_close(found, stock.eval()(x[None]))


def test_a_quantised_weight_used_outside_its_layer_stays_packed():
    stock, fast, x = twins("int8")
    assert not products_in_pytorch(lambda: F.linear(x, fast[0].weight))
    assert_close(F.linear(x, fast[0].weight), F.linear(x, stock[0].weight))


def saved_by_torch(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("save", [pickle.dumps, saved_by_torch])
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_new_pickles_name_only_public_paths(weights, save):
    model = nn.Sequential(nn.Linear(64, 32), Conv1D(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    model[3].weight = model[2].weight
    gs.torch.optimize(model, weights)(torch.randn(3, 64))
    public = {"gemmsmith.torch", "gemmsmith"} if weights else {"gemmsmith.torch"}
    assert our_modules_in(save(model)) == public
    assert our_modules_in(save(model.state_dict(keep_vars=True))) == (public if weights else set())
    for plain in (model.state_dict(), model[0].weight.detach(), model[0].weight.T):
        assert not our_modules_in(save(plain))


def test_pickles_of_format_version_1_load_whole():
    """Version 0.1.0 wrote each model, with its state dict, an input and its output."""
    file = Path(__file__).parent / "data" / "optimized_v1.pt"
    assert "gemmsmith.interop.torch.modules" in our_modules_in(file.read_bytes())
    saved = torch.load(file, weights_only=False)
    assert {weights for weights, _ in saved} == {None, "int8", "int4"}
    for (weights, _), (model, state, x, y) in saved.items():
        assert list(model.state_dict()) == list(state)
        assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert_close(model(x), y)
        assert isinstance(model[0], nn.Linear) and isinstance(model[2], Conv1D)
        assert model[4].weight is model[5].weight
        assert model[0].weight.requires_grad == (weights is None)
        assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
