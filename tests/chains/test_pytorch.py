"""Attention and cross-entropy in PyTorch's spelling, with their gradients."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.cuda.plan import chains as gpu_chains
from gemmsmith.dispatch.programs import Program
from gemmsmith.graph import saving
from gemmsmith.interop.torch import autograd
from gemmsmith.interop.torch.tensors import CPU, maker
from gemmsmith.schedule.chains import chunks
from tests.support import slow

attend = F.scaled_dot_product_attention


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def labels(*shape, classes):
    found = torch.randint(classes, shape, generator=torch.Generator().manual_seed(0))
    found.view(-1)[::7] = -100
    return found


def with_gradients(function, floats, others=(), dtype=None, seed=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in floats]
    others = [x.to(dtype or x.dtype) if x.is_floating_point() else x for x in others]
    result = function(*leaves, *others)
    seed = normal(*result.shape, dtype=floats[0].dtype, seed=9) if seed is None else seed
    return [result.detach(), *torch.autograd.grad(result, leaves, seed.to(result.dtype))]


def check(function, floats, others=(), seed=None):
    """Each error against float64 is at most twice PyTorch's own."""
    wanted = with_gradients(function, floats, others, torch.float64, seed)
    theirs = with_gradients(function, floats, others, seed=seed)
    found = with_gradients(gs.fuse(function), floats, others, seed=seed)
    for x, peer, exact in zip(found, theirs, wanted, strict=True):
        assert x.dtype == peer.dtype
        rounding = torch.finfo(x.dtype).eps * exact.norm() * (x.numel() == 1)
        assert (x - exact).norm() <= 2 * (peer - exact).norm() + rounding
    return found


@pytest.mark.parametrize("dtype", [torch.float32, *slow(torch.bfloat16, torch.float16)])
@pytest.mark.parametrize("size", [32, *slow(80, 256)])
def test_attention_and_its_gradients_are_chains(dtype, size):
    function = partial(attend, is_causal=True, enable_gqa=True)
    floats = [
        normal(1, n, 2 * size + 99, size, dtype=dtype, seed=i) for i, n in enumerate((4, 2, 2))
    ]
    with gs.Handle() as handle:
        found = check(function, floats)
        assert str(handle.last_operation).count(": chain,") == 2
        assert "product" not in str(handle.last_operation)
    with gs.Handle(threads=1):
        assert all(map(torch.equal, with_gradients(gs.fuse(function), floats), found))


@pytest.mark.slow
@pytest.mark.parametrize("fill", [None, -math.inf, -1e9])
def test_a_query_that_sees_no_key(fill):
    mask = normal(300, 300) > 0
    mask[5] = False
    mask = mask if fill is None else torch.where(mask, 0, fill)
    floats = [normal(3, 300, 16, seed=i) for i in range(3)]
    found = with_gradients(gs.fuse(attend), floats, [mask])
    torch.testing.assert_close(found, with_gradients(attend, floats, [mask]))


@pytest.mark.parametrize("device", ["cpu", *slow("cuda-sim")])
def test_a_row_that_is_filled_and_then_divided_keeps_its_weights(device):
    def function(q, k, v, mask):
        return ((q @ k.mT).masked_fill(mask, -1e9) / 112**0.5).softmax(-1) @ v

    mask = normal(70, 100) > 0
    mask[3] = True
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    floats = [normal(n, 16, dtype=dtype, seed=i) for i, n in enumerate((70, 100, 100))]
    with gs.Handle(device=device):
        check(function, floats, [mask])


def mask_between_views(q, k, v, mask):
    scores = torch.bmm(q, k.mT).view(2, 2, 160, 160) + mask
    return torch.bmm(scores.view(4, 160, 160).softmax(-1), v)


def softmax_between_views(q, k, v, mask):
    slopes = torch.arange(4).view(4, 1, 1) * (torch.arange(160) - torch.arange(160)[:, None]).abs()
    scores = (q @ k.mT - slopes / 64).view(2, 2, 160, 160) + mask[:, :, :1]
    return scores.softmax(-1).view(4, 160, 160) @ v


@pytest.mark.parametrize("function", [mask_between_views, *slow(softmax_between_views)])
def test_a_chain_goes_through_reshapes_of_its_batch(function):
    with gs.Handle() as handle:
        check(function, [normal(4, 160, 8, seed=i) for i in range(3)], [normal(2, 1, 160, 160)])
    assert handle.last_operation.schedule.peak_bytes < 4 * 160 * 160


@pytest.mark.slow
def test_the_gradient_of_a_bias_and_of_a_gradient():
    floats = [
        normal(2, 40, size, dtype=torch.float64, seed=i) for i, size in enumerate((3, 3, 2, 40))
    ]

    def second(function):
        leaves = [x.clone().requires_grad_() for x in floats]
        first = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    def plain(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    torch.testing.assert_close(second(gs.fuse(plain)), second(plain))


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "cross_entropy", "nll_loss"])
def test_pytorchs_own_samples(name):
    from tests.interop import samples  # tests for a GPU import this file, without `expecttest`

    (op,) = (x for x in samples.op_db if x.name == f"nn.functional.{name}")
    cases = [x for x in samples.samples(op, torch.float64, False) if not x[1].get("dropout_p")]
    assert all(samples.compare(op, getattr(F, name), *case) for case in cases)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_logits_that_are_not_finite(smoothing):
    logits = torch.cartesian_prod(*[torch.tensor([0, math.inf, -math.inf, math.nan])] * 2)
    function = partial(F.cross_entropy, reduction="none", label_smoothing=smoothing)
    arguments = logits, torch.zeros(16, dtype=torch.int64)
    from tests.interop.samples import assert_close

    assert_close(gs.fuse(function).reference(*arguments), function(*arguments))


X, T = normal(4, 5, 6), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, t: attend(x, x, x, dropout_p=0.1), gs.FusionError, "dropout"),
        (lambda x, t: attend(x, x, x, X[..., :5] > 0), gs.FusionError, "not passed as an"),
        (lambda x, t: F.cross_entropy(x[:, 0], T), gs.FusionError, "not passed as an"),
        (lambda x, t: F.cross_entropy(x[:, 0], t, X[0, 0]), gs.FusionError, "not passed as an"),
        (lambda x, t: x.masked_fill(X > 0, 0), gs.FusionError, "not passed as an"),
        (lambda x, t: attend(x, x.double(), x), TypeError, "one dtype"),
        (lambda x, t: attend(x, x, x[:, :3]), ValueError, "takes shapes"),
        (lambda x, t: attend(x, x[:3], x[:3], enable_gqa=True), ValueError, "must divide"),
        (lambda x, t: attend(x, x, x, t), TypeError, "the mask must be"),
        (lambda x, t: attend(x[0], x[0], x[0], x[..., :5]), ValueError, "does not suit"),
        (lambda x, t: F.cross_entropy(x[:, 0], t + 6), IndexError, "out of bounds"),
        (lambda x, t: F.cross_entropy(x[:, 0], t[:3]), ValueError, "must have shape"),
        (lambda x, t: F.cross_entropy(x[:, 0], t.int()), TypeError, "int64"),
        (lambda x, t: F.cross_entropy(x[:, 0], t, x[0, :, 0]), ValueError, "cannot have weights"),
        (lambda x, t: F.cross_entropy(x[:, 0], t, label_smoothing=2), ValueError, "from 0 to 1"),
        (lambda x, t: F.cross_entropy(x[:, 0], t, reduction="all"), ValueError, "choose"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        gs.fuse(call).reference(X, T)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_ROOM", 1 << 18)
    monkeypatch.setattr(saving, "_LARGE_MIDDLE", 1 << 16)


class Planned(Exception):
    pass


def stop(program, *_):
    raise Planned(program.plan)


def loss(x, w, target, **options):
    return F.cross_entropy(x @ w.T, target, **options)


def capped(x, w, bias, target, weight):
    logits = 5 * torch.tanh(F.linear(x, w, bias) / 5)
    shifted = logits[:, :-1].flatten(0, 1), target[:, 1:].flatten()
    return F.cross_entropy(*shifted, weight, label_smoothing=0.1)


def operands(dtype=torch.float32):
    return [normal(500, 80, dtype=dtype), normal(1001, 80, dtype=dtype) / 8], [
        labels(500, classes=1001)
    ]


def test_a_loss_and_its_gradients_take_three_products_in_chunks(small_chunks):
    with gs.Handle() as handle:
        check(loss, *operands(), seed=torch.tensor(1.0))
    problems = [step.work for step in handle.last_operation.schedule.steps]
    work = sum(math.prod(x.shape) * x.depth for x in problems if getattr(x, "terms", None))
    assert work == 3 * 500 * 1001 * 80
    assert handle.last_operation.schedule.peak_bytes < 500 * 1001


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_each_reduction(dtype, reduction, small_chunks):
    check(partial(loss, reduction=reduction), *operands(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_option_of_the_loss_at_once(dtype, small_chunks):
    floats = [normal(*shape, dtype=dtype) / 3 for shape in ((4, 150, 80), (1001, 80), (1001,))]
    with gs.Handle() as handle:
        check(capped, floats, [labels(4, 150, classes=1001), normal(1001, dtype=dtype).abs()])
    assert handle.last_operation.schedule.peak_bytes < 2 * 596 * 1001


@pytest.mark.slow
def test_a_loss_written_out_for_a_batch_of_sequences(small_chunks):
    def function(x, w, target):
        z = x @ w.T
        return (z.logsumexp(-1) - z.gather(-1, target[..., None])[..., 0]).mean()

    floats, target = [normal(4, 125, 80), normal(1001, 80) / 8], labels(4, 125, classes=1001).abs()
    with gs.Handle() as handle:
        check(function, floats, [target])
    assert handle.last_operation.schedule.peak_bytes < 2 * 500 * 1001


@pytest.mark.parametrize("tokens", [1024, *slow(256, 512, 2048, 8192)])
def test_a_narrow_gradient_stays_accurate_over_any_number_of_chunks(tokens, monkeypatch):
    """Over a power of two, PyTorch's own gradient of the logits is often exact."""
    monkeypatch.setattr(chunks, "LEAST_ROOM", 1 << 16)
    monkeypatch.setattr(saving, "_LARGE_MIDDLE", 1 << 16)
    floats = [normal(tokens, 128), normal(2048, 128, seed=1) / 11]
    target = torch.randint(2048, (tokens,), generator=torch.Generator().manual_seed(0))
    check(loss, [x.bfloat16() for x in floats], [target], seed=torch.tensor(3.0))


def later_plan(function, floats, others, device, monkeypatch):
    """That of the backward pass. Nothing is run."""

    def blanks(program, *_):
        return [maker(layout, CPU)() for layout in program.layouts]

    monkeypatch.setattr(autograd, "new_tensors", blanks)
    monkeypatch.setattr(Program, "run", stop)
    with gs.Handle(device=device):
        value = gs.fuse(function)(*(x.requires_grad_() for x in floats), *others)
    with pytest.raises(Planned) as raised:
        torch.autograd.grad(value, floats, torch.ones_like(value))
    return raised.value.args[0]


def kernel_sum(x, y, v):
    return torch.exp((x @ y.T - (x * x).sum(1)[:, None] / 2 - (y * y).sum(1) / 2) / 16) @ v


@pytest.mark.parametrize("function", [kernel_sum, *slow(partial(attend, is_causal=True))])
def test_the_memory_of_gradients_is_linear_in_the_length(function, monkeypatch):
    floats = [torch.empty(655360, size, dtype=torch.float16) for size in (64, 64, 16)]
    plan = later_plan(function, floats, (), "cuda-sim", monkeypatch)
    assert str(plan).count(": chain,") == 2 and plan.workspace_bytes < 8 * floats[0].nbytes


@pytest.mark.slow
def test_sums_along_both_axes_of_a_large_middle(monkeypatch):
    monkeypatch.setattr(gpu_chains, "_MOST_CROSSED", 1)
    floats = [normal(n, 16, dtype=torch.float16, seed=n) for n in (256, 264, 264)]
    with gs.Handle(device="cuda-sim") as handle:
        check(kernel_sum, floats)
    assert "down columns" not in str(handle.last_operation)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [(torch.float16, "mean"), pytest.param(torch.bfloat16, "none", marks=pytest.mark.slow)],
)
def test_a_later_backward_pass_makes_the_logits_gradient_at_once(
    dtype, reduction, device, monkeypatch
):
    floats = [torch.empty(n, 2048, dtype=dtype) for n in (8192, 128256)]
    function, target = partial(loss, reduction=reduction), torch.zeros(8192, dtype=torch.int64)
    plan = later_plan(function, floats, [target], device, monkeypatch)
    assert "logsumexp" not in str(plan) and plan.workspace_bytes < 500 << 20


@pytest.mark.parametrize("sizes", [(200, 1001, 80), *slow((1000, 2000, 80), (100, 3000, 1000))])
def test_a_loss_that_is_too_small_for_chunks(sizes):
    tokens, words, width = sizes
    floats = [normal(tokens, width), normal(words, width, seed=1) * (4 * width**-0.5)]
    check(partial(loss, reduction="none"), floats, [labels(tokens, classes=words)])


@pytest.mark.slow
def test_a_whole_vocabulary():
    check(loss, [normal(512, 256), normal(50257, 256, seed=1) / 16], [labels(512, classes=50257)])


@pytest.mark.slow
def test_a_loss_can_be_differentiated_twice_over(small_chunks):
    floats, (target,) = operands()
    leaves = [x.requires_grad_() for x in floats]
    value = gs.fuse(loss)(*leaves, target)
    for factor in (3, -2):
        found = torch.autograd.grad(value * factor, leaves, retain_graph=True)
        torch.testing.assert_close(
            found, torch.autograd.grad(loss(*leaves, target) * factor, leaves)
        )


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float32)])
def test_a_large_vocabulary_needs_under_500_mib(dtype, device, monkeypatch):
    monkeypatch.setattr(autograd, "new_tensors", stop)
    x, w = (torch.empty(n, 2048, dtype=dtype, requires_grad=True) for n in (8192, 128256))
    with gs.Handle(device=device), pytest.raises(Planned) as raised:
        gs.fuse(loss)(x, w, torch.zeros(8192, dtype=torch.int64))
    (plan,) = raised.value.args
    assert plan.arrays == 6  # the gradients come with the loss
    assert plan.workspace_bytes < 500 << 20
