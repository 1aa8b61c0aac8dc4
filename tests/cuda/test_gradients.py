"""Gradients on a device, where a forward pass keeps its deep products."""

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.support import slow


def layer(x, w, bias):
    return F.gelu(x @ w.T + bias, approximate="tanh")


def operands(depth, dtype=torch.bfloat16):
    torch.manual_seed(0)
    arrays = torch.randn(24, depth), torch.randn(40, depth) * depth**-0.5, torch.randn(40)
    return [x.to(dtype).requires_grad_() for x in arrays]


def products(handle):
    return str(handle.last_operation).count(": product,")


@pytest.mark.parametrize(("depth", "multiplied"), [(64, 3), (264, 2)])
def test_only_a_shallow_product_is_computed_again(handle, depth, multiplied):
    arrays = operands(depth)
    result = gs.fuse(layer)(*arrays)
    with gs.Handle(provider="reference"):  # the forward call's handle is the one that counts
        found = torch.autograd.grad(result.sum(), arrays)
    assert products(handle) == multiplied
    wide = [x.double() for x in arrays]
    for one, wanted in zip(found, torch.autograd.grad(layer(*wide).sum(), wide), strict=True):
        assert (one - wanted).norm() < 4e-3 * wanted.norm()


@pytest.mark.parametrize(
    ("function", "dtype", "mean"),
    [
        (lambda z: torch.softmax(z, -1), torch.bfloat16, 1),
        (lambda z: torch.softmax(z / 264, -1), torch.float16, 17),  # the product would overflow
        (lambda z: torch.sigmoid(z * 2 - 528), torch.bfloat16, 1),
    ],
    ids=["softmax", "overflow", "cancellation"],
)
def test_keeping_a_product_costs_no_accuracy(handle, function, dtype, mean):
    torch.manual_seed(0)
    x, w = ((mean + torch.randn(shape) / 20).to(dtype) for shape in [(4, 264), (264, 8)])
    seed, fused = torch.randn(4, 8).to(dtype), gs.fuse(lambda x, w: function(x @ w))
    (found,) = torch.autograd.grad(fused(x, w.requires_grad_()), w, seed)
    assert products(handle) == 1
    (wanted,) = torch.autograd.grad(function(x.double() @ w.double()), w, seed.double())
    assert (found - wanted).norm() < 1e-2 * wanted.norm()


def test_an_activations_input_is_kept_narrow(handle):
    result = gs.fuse(layer)(*operands(264))
    assert {x.dtype for x in result.grad_fn.saved_tensors} == {torch.bfloat16}


def test_a_product_that_no_gradient_needs_is_not_kept(handle):
    gs.fuse(lambda x, w, bias: 2 * (x @ w.T) + bias)(*operands(264))
    assert str(handle.last_operation).count("store") == 1


@pytest.mark.parametrize(
    "handle", [*slow("cuda-sim"), pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_gradient_of_a_gradient_passes_through_a_deep_product(handle):
    def second(function, dtype):
        arrays = [x.to(dtype) for x in operands(264, torch.float32)]
        (first,) = torch.autograd.grad(function(*arrays).sum(), arrays[2], create_graph=True)
        return torch.autograd.grad(first.square().sum(), arrays[0])[0]

    found, wanted = second(gs.fuse(layer), torch.float32), second(layer, torch.float64)
    assert (found - wanted).norm() < 1e-6 * wanted.norm()
