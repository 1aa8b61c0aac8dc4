"""The back end for `torch.compile`, on CUDA tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from benchmarks.networks import Bert, Llama
from gemmsmith.interop.torch.backend import compile_graph
from tests.interop.compiler.checks import (
    TINY,
    check_accuracy,
    check_loss_curve,
    compiled,
    is_near,
    outcome,
    products_in,
    tokens,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("GEMMSMITH_INDUCTOR")
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_training_replays_in_cuda_graphs():
    model = Llama(TINY).bfloat16().cuda()
    fast, launches = compiled(model, options={"inductor": True, "triton.cudagraphs": True}), []
    for _ in range(4):
        args = tokens(Llama, 2, 128, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        with gs.Handle() as handle:
            found = [x.detach().clone() for x in outcome(fast, *args, module=model)]
        assert is_near(found, outcome(model, *args, module=model))
        launches.append(handle.last_operation is not None)
    assert launches[0] and not launches[-1]


def test_autocast_and_dynamic_sizes_without_inductor():
    model = Bert(TINY).cuda()
    fast = compiled(model, dynamic=True, options={"inductor": False})
    for length in (64, 72):
        args = tokens(Bert, 2, length, device="cuda")
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16), gs.Handle() as handle:
            assert is_near([fast(*args)], [model(*args)])
        assert "sm_" in handle.last_operation.name


def test_training_at_any_length_under_autocast():
    """Its few tokens take the sparse form of the embedding's gradient."""
    model = Llama(TINY._replace(words=1000)).cuda()
    fast = compiled(model, dynamic=True, options={"inductor": True})
    for length in (72, 101):
        args = tokens(Llama, 2, length, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            assert is_near(*(outcome(x, *args, module=model) for x in (fast, model)))


@pytest.mark.parametrize("backend", [compile_graph, "inductor"], ids=["ours", "Inductor"])
def test_a_quantised_model_with_cuda_graphs(backend):
    layers = torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 128)
    stock = torch.nn.Sequential(*layers).bfloat16().cuda()
    model = gs.torch.optimize(copy.deepcopy(stock), "int4")
    stock.load_state_dict(model.state_dict())
    fast = torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)
    for x in torch.randn(4, 5, 128, device="cuda").bfloat16():
        with torch.no_grad():
            assert is_near([fast(x)], [stock(x)])


@pytest.mark.slow
def test_fine_tuning_follows_eagers_loss_curve():
    check_loss_curve("cuda", is_autocast=True)


@pytest.mark.parametrize("kind", [Bert, Llama])
@pytest.mark.slow
def test_a_model_is_as_close_to_eager_as_inductors(kind):
    check_accuracy(kind(TINY).bfloat16().cuda(), tokens(kind, 2, 128, device="cuda"))


@pytest.mark.slow
def test_float32_is_rounded_only_if_pytorch_may():
    x, w = (torch.randn(256, 256, device="cuda") for _ in range(2))
    wanted, errors = F.linear(x.double(), w.double()).relu(), []
    for precision in ("ieee", "tf32"):
        torch.compiler.reset()
        with products_in(precision):
            found = compiled(lambda x, w: F.linear(x, w).relu())(x, w)
        errors.append((found - wanted).norm() / wanted.norm())
    assert errors[0] < 2e-6 < errors[1] < 2e-3
