"""A loss in bfloat16 takes no pass over its logits between the products."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.cpu import backend
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.graph import saving
from gemmsmith.interop.torch import autograd
from gemmsmith.schedule.chains import chunks
from tests.chains.test_pytorch import Planned, stop
from tests.cuda.test_assembly import assert_assembles
from tests.cuda.test_chunks import labels, normal, with_gradients
from tests.support import slow


def loss(x, w, target):
    return F.cross_entropy((x @ w.T).float(), target)


def capped(x, w, target, weight):
    return F.cross_entropy(9 * torch.tanh(x @ w.T / 9), target, weight, reduction="sum")


def masked(x, w, target, bias):
    return F.cross_entropy(x @ w.T + bias, target)


def passes(plan, words):
    """Its kernels that go over the logits with no product."""
    problems = (step.work for step in plan.schedule.steps if hasattr(step.work, "terms"))
    return [x for x in problems if not x.terms and x.columns >= words and x.rows > 1]


def check(function, floats, *others, exact=torch.float64):
    """Each error is at most twice PyTorch's own."""
    wide = [x.to(exact) if x.is_floating_point() else x for x in others]
    wanted = with_gradients(function, floats, *wide, dtype=exact)
    theirs = with_gradients(function, floats, *others)
    found = with_gradients(gs.fuse(function), floats, *others)
    for x, peer, y in zip(found, theirs, wanted, strict=True):
        rounding = torch.finfo(torch.bfloat16).eps * y.norm() * (x.numel() == 1)
        assert (x - y).norm() <= 2 * (peer - y).norm() + rounding
    return found


def operands(spread=1, tokens=200, words=521, width=72, device="cpu"):
    """Labels repeat, and some are ignored."""
    x, w = (normal(n, width, dtype=torch.bfloat16, device=device) for n in (tokens, words))
    target = labels(tokens, words, device)
    target[::5] = 3
    return [x, w * (spread * width**-0.5)], target


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_ROOM", 1 << 17)
    monkeypatch.setattr(saving, "_LARGE_MIDDLE", 1 << 16)


@pytest.fixture
def as_on_a_gpu(small, monkeypatch):
    """A CPU ignores guards, so it gets the same values, far sooner than the simulator."""
    usual = backend.fusion_policy
    monkeypatch.setattr(
        backend, "fusion_policy", lambda *x: dataclasses.replace(usual(*x), has_guards=True)
    )


def test_peaks_that_are_far_above_their_labels(as_on_a_gpu):
    check(loss, *operands(spread=60))


@pytest.mark.slow
@pytest.mark.parametrize("spread", [1, 60])
def test_values(handle, small, request, spread):
    device = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    floats, target = operands(spread, device=device)
    check(loss, floats, target)
    gs.fuse(loss)(*(x.requires_grad_() for x in floats), target)
    assert not passes(handle.last_operation, 521)


@pytest.mark.slow
def test_caps_and_weights(as_on_a_gpu):
    floats, target = operands(spread=6)
    weight = normal(521, dtype=torch.bfloat16).abs()
    check(capped, floats, target, weight)
    with gs.Handle() as handle:
        gs.fuse(capped)(*(x.requires_grad_() for x in floats), target, weight)
    assert not passes(handle.last_operation, 521)


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_ignored_rows_may_have_their_reference_masked(as_on_a_gpu, fill):
    floats, target = operands()
    bias = normal(521, dtype=torch.bfloat16)
    bias[0] = fill
    check(masked, floats, target.masked_fill(target == 0, 1), bias)


@pytest.mark.slow
def test_rows_that_are_sure_of_their_labels(as_on_a_gpu):
    (_, w), target = operands()
    check(loss, [25 * w[target.clamp(min=0)], w], target)


@pytest.mark.parametrize("sign", [-1, *slow(1)])
def test_a_huge_score_whose_rounding_depends_on_the_order_of_its_sum(as_on_a_gpu, sign):
    (x, w), target = operands()
    x[0], w[target[0]] = sign / 32, 1
    x[0, 0], x[0, 1] = 2**20, (2 - sign) * 2**12
    check(loss, [x, w], target)


@pytest.mark.parametrize("scale", [1e-18, *slow(1e-30, 1e32)])
def test_a_loss_of_an_extreme_scale(as_on_a_gpu, scale):
    floats, target = operands(spread=16 if scale < 1 else 1)
    check(lambda *arrays: loss(*arrays) * scale, floats, target)


@pytest.mark.slow
def test_a_nan_reaches_the_loss(as_on_a_gpu):
    floats, target = operands()
    floats[0][10, 0] = math.nan
    value, dx, dw = with_gradients(gs.fuse(loss), floats, target)
    assert value.isnan() and dw.isnan().all()
    assert dx.isnan().any(1).nonzero().tolist() == [[10]]


def planned(monkeypatch, tokens, words, width):
    monkeypatch.setattr(autograd, "new_tensors", stop)
    x, w = (torch.empty(n, width, dtype=torch.bfloat16).requires_grad_() for n in (tokens, words))
    with gs.Handle(device="cuda-sim"), pytest.raises(Planned) as raised:
        gs.fuse(loss)(x, w, torch.zeros(tokens, dtype=torch.int64))
    return raised.value.args[0]


def test_many_rows_with_few_classes_need_no_square_matrix(monkeypatch):
    assert planned(monkeypatch, 200_000, 1000, 128).schedule.peak_bytes < 2 * chunks.LEAST_ROOM


@pytest.mark.parametrize("sizes", [(8192, 128256, 2048), *slow((8192, 50257, 768))])
def test_the_large_products_spill_nothing(sizes, monkeypatch, tmp_path):
    plan, words = planned(monkeypatch, *sizes), sizes[1]
    assert not passes(plan, words)
    large = [x for x in plan.launches if words in x.kernel.config.problem.shape[-2:]]
    for launch in large[0], large[-1]:
        assert_assembles(PRINTER.source(launch, "ptx"), "sm_90", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [1, 30])
def test_a_large_vocabulary(spread):
    floats, target = operands(spread, 8192, 128256, 2048, "cuda")
    if spread == 1:  # PyTorch's own gradient of the logits is then nearly exact
        target = target.abs()
    found = check(loss, floats, target, exact=torch.float32)
    assert all(map(torch.equal, with_gradients(gs.fuse(loss), floats, target), found))
    torch.cuda.empty_cache()
