"""Each argument of `scaled_dot_product_attention`, against PyTorch's own errors."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gemmsmith as gs
from tests.chains.test_pytorch import normal

ROWS, KEYS = 150, 333


def some_keys(*shape):
    return (normal(*shape, KEYS) > -0.5) | (torch.arange(KEYS) == 0)


def shapes(size=64, width=None, heads=(4, 4), rows=ROWS, keys=KEYS):
    width = width or size
    return (2, heads[0], rows, size), (2, heads[1], keys, size), (2, heads[1], keys, width)


CASES = {
    **{f"heads of {n}": (shapes(n), None, {"is_causal": True}) for n in (32, 72, 96, 160, 256)},
    "narrower values": (shapes(192, 128), None, {"scale": 0.2}),
    "a negative scale": (shapes(), some_keys(ROWS), {"scale": -0.1}),
    "more queries": (shapes(rows=400, keys=130), None, {"is_causal": True}),
    "groups": (shapes(heads=(6, 2)), some_keys(6, ROWS), {"enable_gqa": True}),
    "one head of keys": (shapes(heads=(4, 1)), None, {}),
    "padding": (shapes(), some_keys(2, 1, 1), {}),
    "a bias": (shapes(), normal(4, ROWS, KEYS), {}),
    "added padding": (shapes(), torch.where(some_keys(2, 1, 1), 0, -math.inf), {}),
    "decoding": (shapes(128, heads=(8, 2), rows=1, keys=5000), None, {"enable_gqa": True}),
    "no batch": ([(ROWS, 48), (KEYS, 48), (KEYS, 48)], None, {}),
}


def results(function, floats, mask, seed, dtype):
    """The tokens are an outer axis in memory, as they are in a model."""
    leaves = [x.movedim(-2, 0).contiguous().movedim(0, -2) for x in floats]
    leaves = [x.detach().to(dtype).requires_grad_() for x in leaves]
    is_added = mask is not None and mask.is_floating_point()
    result = function(*leaves, mask.to(dtype) if is_added else mask)
    return [result.detach(), *torch.autograd.grad(result, leaves, seed.to(dtype))]


def check(name, dtype, device):
    sizes, mask, options = CASES[name]
    floats = [normal(*x, dtype=dtype, seed=i).to(device) for i, x in enumerate(sizes)]
    seed = normal(*sizes[0][:-1], sizes[2][-1], dtype=dtype, seed=9).to(device)
    if mask is not None:
        mask = mask.to(device, dtype if mask.is_floating_point() else None)
    function = partial(F.scaled_dot_product_attention, **options)
    fused, arguments = gs.fuse(function), (floats, mask, seed)
    found = results(fused, *arguments, dtype)
    # PyTorch's fused kernels give NaN for a mask with a negative scale.
    with sdpa_kernel(SDPBackend.MATH) if options.get("scale", 1) < 0 else nullcontext():
        theirs, wanted = (results(function, *arguments, x) for x in (dtype, torch.float64))
    for x, peer, exact in zip(found, theirs, wanted, strict=True):
        assert (x - exact).norm() <= 2 * (peer - exact).norm()
    assert all(map(torch.equal, results(fused, *arguments, dtype), found))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_on_a_cpu(name, dtype):
    check(name, dtype, "cpu")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((x, torch.bfloat16) for x in CASES), ("groups", torch.float16), ("padding", torch.float32)],
)
def test_on_a_gpu(name, dtype):
    check(name, dtype, "cuda")
