"""Gradients on a device, where a forward pass keeps its deep products."""

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs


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


def test_a_product_that_no_gradient_needs_is_not_kept(handle):
    gs.fuse(lambda x, w, bias: 2 * (x @ w.T) + bias)(*operands(264))
    assert str(handle.last_operation).count("store") == 1


def test_a_gradient_of_a_gradient_passes_through_a_deep_product(handle):
    def second(function):
        arrays = operands(264, torch.float32)
        (first,) = torch.autograd.grad(function(*arrays).sum(), arrays[2], create_graph=True)
        return torch.autograd.grad(first.square().sum(), arrays[0])

    torch.testing.assert_close(second(gs.fuse(layer)), second(layer))
