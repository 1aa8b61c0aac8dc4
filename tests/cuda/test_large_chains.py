"""Chains of realistic sizes. Our error against float64 is at most twice PyTorch's own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs

pytestmark = pytest.mark.gpu

BF16, F16 = torch.bfloat16, torch.float16


def normal(*shapes, dtype=BF16):
    torch.manual_seed(0)
    return [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]


def error(found, wanted):
    return float((found.detach().double() - wanted).norm() / wanted.norm())


def with_gradients(function, *arrays):
    leaves = [x.detach().requires_grad_() for x in arrays]
    result = function(*leaves)
    (seed,) = normal(result.shape)
    return result.detach(), *torch.autograd.grad(result, leaves, seed.flip(-1).to(result.dtype))


def check(function, *arrays, trains=False):
    run = with_gradients if trains else lambda f, *operands: [f(*operands)]
    fused = gs.fuse(function)
    found, peer = run(fused, *arrays), run(function, *arrays)
    wanted = run(function, *(x.double() if x.is_floating_point() else x for x in arrays))
    for ours, again, theirs, exact in zip(found, run(fused, *arrays), peer, wanted, strict=True):
        assert error(ours, exact) <= 2 * error(theirs, exact)
        assert torch.equal(ours, again)


def attention(q, k, v, mask=None, is_causal=False):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)


causal = partial(attention, is_causal=True)


@pytest.mark.parametrize(("depth", "dtype"), [(128, BF16), (64, F16), (256, BF16)])
def test_causal_attention_and_its_gradients(depth, dtype):
    check(causal, *normal(*[(2, 12, 1536, depth)] * 3, dtype=dtype), trains=True)


def test_grouped_heads_as_a_projection_leaves_them():
    arrays = normal((2, 1100, 16, 128), *[(2, 1100, 4, 128)] * 2)
    check(causal, *(x.transpose(1, 2) for x in arrays), trains=True)


def test_a_bias():
    check(attention, *normal(*[(2, 12, 1536, 128)] * 3, (1, 12, 1536, 1536)))


@pytest.mark.parametrize("keys", [32768, 5001])
def test_one_query_against_a_long_cache(keys):
    check(attention, *normal((1, 16, 1, 128), *[(1, 4, keys, 128)] * 2))


def test_a_kernel_sum():
    def kernel_sum(x, y, v):
        squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * (x @ y.T)
        return torch.exp(squares * (-1 / 64)) @ v

    check(kernel_sum, *normal((20000, 64), (8192, 64), (8192, 16), dtype=F16))


def test_memory_grows_with_the_sequence_alone():
    """The scores of these two heads would take 13 GB in float32."""
    arrays = normal(*[(1, 2, 40960, 128)] * 3)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result, *_ = with_gradients(gs.fuse(causal), *arrays)
    assert torch.cuda.max_memory_allocated() - before < 16 * arrays[0].nbytes
    q, k, v = (x.double() for x in arrays)
    assert error(result[:, :, -1:], attention(q[:, :, -1:], k, v)) < 4e-3
