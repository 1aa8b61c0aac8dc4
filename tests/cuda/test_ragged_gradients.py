"""Gradients of the three ragged cuts, with a scale for each group, empty groups and padding."""

import itertools
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gemmsmith as gs
from gemmsmith.graph.gradients import pulled_back
from gemmsmith.graph.traced import Traced
from tests.support import assert_identical, slow, whole_numbers

LENGTH = 11
SHAPES = {  # of `a`, `b` and the scales
    "M": [(LENGTH, 8), (4, 8, 5), (4, 5)],
    "N": [(4, 5, 8), (8, LENGTH), (5, 4)],
    "K": [(5, LENGTH), (LENGTH, 8), (4, 1, 8)],
}
ENDS = {"M": [3, 3, 9, 9], "N": [0, 4, 11, 11], "K": [3, 3, 10, 11]}

Case = namedtuple("Case", "operands seed result gradients")


def scaled(a, b, scales, ends):
    product = gs.grouped_matmul(a, b, ends=ends)
    return product * (scales if product.ndim == 3 else gs.per_group(scales, ends, a.ndim - 2))


def by_slices(form, a, b, scales):
    parts = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ENDS[form]]))))
    if form == "M":
        padding = torch.zeros(LENGTH - ENDS[form][-1], 5)
        return torch.cat([*(a[s] @ b[g] * scales[g] for g, s in parts), padding])
    if form == "N":
        return torch.cat([a[g] @ b[:, s] * scales[:, g, None] for g, s in parts], 1)
    return torch.stack([a[:, s] @ b[s] for _, s in parts]) * scales


def case(form):
    """An idle group's weights, and the padding, are NaN."""
    a, b, _ = operands = [torch.from_numpy(whole_numbers(*shape)) for shape in SHAPES[form]]
    if form == "M":
        a[9:] = b[1] = b[3] = torch.nan
    elif form == "N":
        a[0] = a[3] = torch.nan
    result = by_slices(form, *(x.requires_grad_() for x in operands))
    seed = torch.from_numpy(whole_numbers(*result.shape, seed=1))
    return Case(operands, seed, result.detach(), torch.autograd.grad(result, operands, seed))


def with_gradients(a, b, scales, ends, seed):
    """What autograd traces, for arrays that are not PyTorch's."""
    result = scaled(a, b, scales, ends)
    found = pulled_back([result.node], [seed.node], [x.node for x in (a, b, scales)])
    return result, *map(Traced, found)


@pytest.mark.parametrize("dtype", slow("float32", "float16"))
@pytest.mark.parametrize("form", SHAPES)
def test_with_ends_on_the_device(resident, form, dtype):
    operands, seed, result, gradients = case(form)
    *arrays, seed = (resident(x.detach().numpy().astype(dtype)) for x in (*operands, seed))
    found = gs.fuse(with_gradients)(*arrays, resident(np.int32(ENDS[form])), seed)
    for one, wanted in zip(found, (result, *gradients), strict=True):
        assert_identical(np.asarray(one), wanted.numpy().astype(dtype))


@pytest.mark.parametrize("way", ["eager", *slow("operator")])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["M", *slow("N", "K")])
def test_with_autograd(form, device, way):
    operands, seed, result, gradients = case(form)
    operands = [x.detach().to(device).requires_grad_() for x in operands]
    fused, ends = gs.fuse(scaled), torch.tensor(ENDS[form], device=device)
    run = make_fx(lambda *args: fused(*args))(*operands, ends) if way == "operator" else fused
    found = run(*operands, ends)
    ours = found, *torch.autograd.grad(found, operands, seed.to(device))
    assert all(torch.equal(x.cpu(), y) for x, y in zip(ours, (result, *gradients), strict=True))


@pytest.mark.slow
def test_the_last_groups_bias_gets_the_paddings_gradient():
    x, w, bias = torch.ones(7, 2), torch.ones(2, 2, 1), torch.ones(2, 1, requires_grad=True)
    fused = gs.fuse(lambda x, w, v, e: gs.grouped_matmul(x, w, ends=e) + gs.per_group(v, e))
    fused(x, w, bias, torch.tensor([2, 3])).sum().backward()
    assert bias.grad.tolist() == [[2], [5]]


@pytest.mark.parametrize("is_on_host", [True, *slow(False)])
def test_padding_gives_zeros_but_leaves_a_plain_product_whole(resident, is_on_host):
    def function(x, w, v, e):
        return gs.grouped_matmul(x, w, ends=e), x @ w[1] + gs.per_group(v, e)

    x, w, v, ends = whole_numbers(9, 8), whole_numbers(2, 8, 5), whole_numbers(2, 5), np.r_[2, 6]
    ragged, plain = gs.fuse(function)(
        *map(resident, (x, w, v)), ends if is_on_host else resident(ends)
    )
    assert_identical(
        np.asarray(ragged), np.concatenate([x[:2] @ w[0], x[2:6] @ w[1], 0 * w[0, :3]])
    )
    assert_identical(np.asarray(plain), x @ w[1] + np.repeat(v, [2, 7], 0))
