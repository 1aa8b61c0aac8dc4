"""The back end on the parts of a transformer: attention, the loss, and Inductor's share."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from benchmarks.networks import BERT_BASE, LLAMA_1B, Bert, Llama
from gemmsmith.interop.torch.compiler import costs, regions, subgraphs
from gemmsmith.jit import store
from tests.interop.compiler.checks import (
    TINY,
    check_accuracy,
    check_loss_curve,
    compiled,
    is_near,
    operators_run,
    outcome,
    products_in,
    tokens,
)
from tests.support import slow

WITH_INDUCTOR = {"inductor": True}


def agree(function, *args, **options):
    torch.testing.assert_close(
        outcome(compiled(function, **options), *args),
        outcome(function, *args),
        atol=1e-5,
        rtol=1e-4,
    )


def trained(*shape):
    return torch.randn(shape, requires_grad=True)


def test_attention_and_its_gradients_serve_any_length(names):
    def function(q, k, v):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        y = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).view(2, -1)

    fast = compiled(function, dynamic=True)
    for length in (33, 7):
        args = trained(2, length, 6, 8), trained(2, length, 3, 8), trained(2, length, 3, 8)
        with gs.Handle(provider="reference"):
            torch.testing.assert_close(outcome(fast, *args), outcome(function, *args))
    assert names == ["fused_attention", "fused_attention_backward"]


@pytest.mark.parametrize("mask", ["none", "bool", "float", "grouped"])
@pytest.mark.slow
def test_attention_of_one_tensor_with_masks(mask, names):
    def function(x, mask):
        shared = x[:, :2] if is_grouped else x
        return F.scaled_dot_product_attention(
            x, shared, shared, attn_mask=mask, scale=0.3, enable_gqa=is_grouped
        )

    is_grouped, allowed = mask == "grouped", torch.rand(2, 4, 40, 40) < 0.7
    allowed[:, :, 3] = False
    masks = {"none": None, "bool": allowed[0, 0], "float": torch.randn(2, 1, 1, 40)}
    agree(function, trained(2, 4, 40, 16), masks.get(mask, allowed))
    assert [name.removesuffix("_add_add") for name in names] == [
        "fused_attention",
        "fused_attention_backward",
    ]


@pytest.mark.slow
def test_attention_in_a_checkpointed_block(lowered, names):
    def block(x, w):
        y = x @ w
        return F.scaled_dot_product_attention(y, y, x, is_causal=True).tanh()

    def function(x, w):
        return checkpoint(block, x, w, use_reentrant=False)

    agree(function, trained(1, 2, 40, 8), trained(8, 8), options=WITH_INDUCTOR)
    assert sum(name.startswith("fused_attention") for name in names) == 3


@pytest.mark.slow
def test_attention_that_stays_with_pytorch(names):
    def function(x, bias):
        dropped = F.scaled_dot_product_attention(x, x, x, dropout_p=1.0)
        return dropped + F.scaled_dot_product_attention(x, x, x, bias)

    agree(function, trained(1, 2, 5, 8), trained(5, 5))
    assert not any("attention" in name for name in names)


@pytest.mark.slow
def test_attention_that_is_written_out_or_inside_a_module_is_a_chain():
    def written_out(x):
        return (x @ x.mT / 4).softmax(-1) @ x

    layer = nn.MultiheadAttention(32, 2, batch_first=True)
    x = torch.randn(2, 64, 32)
    for function in (written_out, lambda x: layer(x, x, x * 2, need_weights=False)[0]):
        with torch.no_grad(), gs.Handle() as handle:
            agree(function, x)
            run = operators_run(compiled(function), x)
        assert not any("softmax" in name or "attention" in name for name in run)
        assert function is not written_out or "chain" in str(handle.last_operation)


def shifted_and_capped(x, w, bias, labels):
    logits = (torch.tanh(F.linear(x, w, bias) / 3.0) * 3.0).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, w.shape[0]), labels[:, 1:].reshape(-1), ignore_index=2)


def weighted_and_smoothed(x, w, bias, labels):
    logits = (x @ w.T).flatten(0, 1)
    weights = bias.detach().abs()
    return F.cross_entropy(logits, labels.flatten(), weights, reduction="sum", label_smoothing=0.1)


def narrowed(x, w, bias, labels):
    with torch.autocast("cpu"):
        logits = F.linear(x, w, bias)
    return F.cross_entropy(logits.float().view(-1, logits.size(-1)), labels.view(-1))


def layer_and_labels(length=5):
    return trained(2, length, 8), trained(11, 8), trained(11), torch.randint(11, (2, length))


@pytest.mark.parametrize("function", [shifted_and_capped, weighted_and_smoothed, narrowed])
@pytest.mark.sweep(3)
def test_a_loss_takes_its_layer_at_any_length(function, names):
    fast, tolerance = compiled(function, dynamic=True), 2e-2 if function is narrowed else 1e-5
    for length in (5, 7):
        args = layer_and_labels(length)
        with gs.Handle(provider="reference"):
            found = outcome(fast, *args)
        torch.testing.assert_close(found, outcome(function, *args), atol=tolerance, rtol=tolerance)
    assert len(names) == 1 and names[0].startswith("fused_linear_loss")


def with_a_write(x, w, bias, labels):
    y = x * 2
    logits = y @ w.detach().T
    y.zero_()
    return F.cross_entropy(logits.view(-1, 11), labels.view(-1))


def with_a_hidden_write(x, w, bias, labels):
    y = x * 2
    logits = y @ w.detach().T
    y.data.zero_()
    return F.cross_entropy(logits.view(-1, 11), labels.view(-1))


def with_the_logits(x, w, bias, labels):
    logits = F.linear(x, w, bias)
    return F.cross_entropy(logits.view(-1, 11), labels.view(-1)) + logits.sum()


def of_some_classes(x, w, bias, labels):
    return F.cross_entropy(F.linear(x, w, bias)[..., 1:].reshape(-1, 10), labels.view(-1) % 10)


def for_each_token(x, w, bias, labels):
    return F.cross_entropy(F.linear(x, w, bias).view(-1, 11), labels.view(-1), reduction="none")


@pytest.mark.parametrize(
    "function",
    [with_a_write, with_a_hidden_write, with_the_logits, of_some_classes, for_each_token],
)
@pytest.mark.sweep(5)
def test_a_loss_that_needs_its_logits(function, names):
    with gs.Handle(provider="reference"):
        agree(function, *layer_and_labels())
    assert not any("loss" in name for name in names)


@pytest.mark.slow
def test_a_loss_with_no_gradient_has_any_reduction(names):
    with torch.inference_mode():
        agree(for_each_token, *layer_and_labels())
    assert names == ["fused_linear_loss"]


def test_a_view_as_another_dtype_is_no_reshape_of_the_logits():
    def function(x, labels):
        return F.cross_entropy((x @ x).view(torch.float16).float(), labels)

    with gs.Handle(provider="reference"):
        agree(function, torch.arange(4.0).view(2, 2).bfloat16(), torch.tensor([0, 1]))


def test_vmap_may_hold_attention_and_a_loss_that_it_does_not_map_over():
    def function(scales, x, labels):
        def scaled(scale):
            y = F.scaled_dot_product_attention(x, x, x)[0]
            return scale * F.cross_entropy(y @ x[0].T, labels)

        return torch.func.vmap(scaled)(scales)

    with gs.Handle(provider="reference"):
        agree(function, torch.randn(3), torch.randn(1, 5, 8), torch.arange(5))


def test_inductor_gets_what_is_not_worth_fusing(lowered, names):
    def function(x, w):
        y = F.gelu(F.gelu(x) @ w)
        return F.layer_norm(y.sort().values, [4])

    with gs.Handle(provider="reference"):
        agree(function, torch.randn(3, 4), torch.randn(4, 4), options=WITH_INDUCTOR)
    assert names == ["fused_mm_gelu"]
    assert {"erf", "var_mean", "sort", "region"} <= {*lowered[0]}
    assert not {"gelu", "native_layer_norm", "mm"} & {*lowered[0]}


@pytest.mark.parametrize("device", [None, *slow("cuda-sim")])
def test_kernels_are_compiled_while_inductor_works(device, lowered, monkeypatch):
    def read(description):
        if "Config(" in description:  # a kernel, which is not yet in memory
            threads.append(threading.current_thread().name)
        return original(description)

    x, w, threads, original = torch.randn(37, 64), torch.randn(64, 24), [], store.read
    with gs.Handle(device=device):
        monkeypatch.setattr(store, "read", read)
        agree(lambda x, w: (x @ w).abs().neg().exp(), x, w, options=WITH_INDUCTOR)
    assert threads and all(name.startswith("gemmsmith-compile") for name in threads)


def test_it_runs_with_no_compiler(names):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}), gs.Handle(provider="reference"):
        agree(lambda x: (x.sin() @ x).relu(), torch.randn(4, 4), options=WITH_INDUCTOR)
    assert names == ["fused_mm_relu"]


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="'indcutor' is an option of neither"):
        compiled(torch.sin, options={"indcutor": False})(torch.ones(1))


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_fake_cuda_tensors_are_fused_as_pytorchs_settings_allow(precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with FakeTensorMode():
        args = [torch.empty(256, 256, device="cuda") for _ in range(2)]
        graph = make_fx(lambda x, w: torch.mm(x, w).relu())(*args).graph
    with products_in(precision):
        regions.fuse(graph)
    (call,) = graph.find_nodes(op="call_function", target=subgraphs.REGION)
    region = subgraphs._KNOWN[call.args[0]]
    plan = region.planned(*region.outlines(args))
    assert plan.name == "fused_mm_relu on sm_90"
    assert ("tf32" in str(plan)) == (precision == "tf32")


class Planned(BaseException):
    pass


@pytest.mark.parametrize(
    ("kind", "sizes", "shape", "wanted"),
    [
        (
            *(Bert, BERT_BASE, (64, 512)),
            "addmm addmm addmm attention addmm_add_native_layer_norm addmm_gelu addmm",
        ),
        (
            *(Llama, LLAMA_1B, (4, 2048)),
            "matmul_mul_neg_cat_mul_add " * 2
            + "matmul attention matmul_add matmul_silu_matmul_mul matmul_add",
        ),
    ],
)
@pytest.mark.slow
def test_a_layer_is_seven_kernels_on_hopper(
    kind, sizes, shape, wanted, lowered, names, monkeypatch
):
    """A norm joins a product only where clusters of blocks would not slow that."""
    from gemmsmith.interop.torch.backend import compile_graph

    def backend(module, examples):
        compile_graph(module, examples, options=WITH_INDUCTOR)
        raise Planned

    monkeypatch.setattr(costs, "gpu_target", lambda _: "sm_90")
    with torch.device("meta"):
        model = kind(sizes._replace(layers=1)).bfloat16()
    with torch.no_grad(), pytest.raises(Planned):
        torch.compile(model.to_empty(device="cpu"), backend=backend)(torch.zeros(shape).long())
    assert [name.removeprefix("fused_") for name in reversed(names)] == wanted.split()


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.slow
def test_the_loss_of_a_large_vocabulary_needs_under_500_mib(target, monkeypatch):
    def stop(region, arguments):
        raise Planned(region.planned(*region.outlines(arguments)))

    def function(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float().flatten(0, 1), labels.flatten())

    monkeypatch.setattr(costs, "gpu_target", lambda _: target)
    monkeypatch.setattr(subgraphs.Subgraph, "run", stop)
    shapes = (4, 2048, 2048), (128256, 2048)
    layer = [torch.empty(x, dtype=torch.bfloat16, requires_grad=True) for x in shapes]
    with pytest.raises(Planned) as raised:
        compiled(function)(*layer, torch.zeros(4, 2048, dtype=torch.int64))
    (plan,) = raised.value.args
    assert plan.name.startswith("fused_linear_loss") and plan.arrays == 6
    assert plan.workspace_bytes < 500 << 20


@pytest.mark.parametrize("kind", [Bert, Llama])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_model_is_as_close_to_eager_as_inductors(kind, is_autocast):
    model = kind(TINY) if is_autocast else kind(TINY).bfloat16()
    with torch.autocast("cpu", enabled=is_autocast):
        check_accuracy(model, tokens(kind, 2, 40))


@pytest.mark.parametrize("is_lowered", [False, *slow(True)])
def test_a_stage_takes_the_strides_that_the_last_one_gives(is_lowered, request):
    """As transformers fills an empty cache. Inductor drops the join, and so keeps the transpose."""

    def function(x, w):
        keys = torch.cat([torch.tensor([]), (x @ w).view(2, -1, 2, 4).transpose(1, 2)], -2)
        return keys, keys.reshape(4, -1, 4).sin()

    if not is_lowered:
        request.getfixturevalue("lowered")
    fast = compiled(function, dynamic=is_lowered, options=WITH_INDUCTOR)
    for length in (9, 5)[: 1 + is_lowered]:
        args = trained(2, length, 8), trained(8, 8)
        with gs.Handle(provider="reference"):
            torch.testing.assert_close(outcome(fast, *args), outcome(function, *args))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_stages_and_dynamic_sizes_with_inductor():
    def function(x, w, labels):
        logits = F.silu(x @ w) * (x @ w.T)
        return logits, F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    fast = compiled(function, dynamic=True, options=WITH_INDUCTOR)
    for length in (5, 9):
        args = trained(2, length, 8), trained(8, 8), torch.randint(8, (2, length))
        torch.testing.assert_close(
            outcome(fast, *args), outcome(function, *args), atol=1e-4, rtol=1e-4
        )


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_training_step_on_the_simulator(lowered):
    model, args = Llama(TINY).bfloat16(), tokens(Llama, 1, 64)
    with gs.Handle(device="cuda-sim") as handle:
        found = outcome(compiled(model, options=WITH_INDUCTOR), *args, module=model)
    assert "sm_90" in handle.last_operation.name
    assert is_near(found, outcome(model, *args, module=model))


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_fine_tuning_follows_eagers_loss_curve(is_autocast, one_thread):
    check_loss_curve("cpu", is_autocast)
