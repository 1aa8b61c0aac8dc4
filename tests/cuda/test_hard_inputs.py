"""Ordinary inputs that GPU libraries get wrong: very large, very many, misaligned or beside NaN."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs

pytestmark = pytest.mark.gpu

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _fresh_memory():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def whole(*shape, dtype=torch.float16):
    return torch.randint(-3, 4, shape, dtype=torch.int8, device="cuda").to(dtype)


def is_exact(found, a, b):
    return torch.equal(found, (a.double() @ b.double()).to(found.dtype))


@pytest.mark.parametrize("width", [7, 50257])
def test_odd_leading_dimensions_stay_on_tensor_cores(width):
    a, b = whole(300, width), whole(width * 72 + 1)[1:].view(72, width)
    with gs.Handle() as handle:
        assert is_exact(gs.matmul(a, b.T, out_dtype=torch.float32), a, b.T)
        assert "mma" in str(handle.last_operation)
        assert is_exact(gs.matmul(a[:, :5], b[:5]), a[:, :5], b[:5])
        assert "mma" in str(handle.last_operation)


@pytest.mark.parametrize("dtype", [BF16, torch.int8, torch.float32], ids=str)
def test_an_operand_of_more_than_2_to_the_31_elements(dtype):
    a, b = whole((1 << 22) + 1000, 512, dtype=dtype), whole(16, 512, dtype=dtype).T
    found = gs.matmul(a, b)
    assert is_exact(found[:300], a[:300], b) and is_exact(found[-2000:], a[-2000:], b)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64], ids=str)
def test_a_result_of_more_than_2_to_the_31_elements(dtype):
    a, b = whole(66_000, 16, dtype=dtype), whole(33_000, 16, dtype=dtype).T
    found = gs.fuse(lambda a, b: gs.matmul(a, b).to(torch.float16))(a, b)
    assert is_exact(found[:100], a[:100], b) and is_exact(found[-1000:], a[-1000:], b)


def test_element_wise_work_and_reductions_of_more_than_2_to_the_31_elements():
    x = whole((1 << 21) + 100, 1024)
    x[-1, -2] = 9
    doubled = gs.fuse(lambda x: 2 * x + 1)(x)
    assert torch.equal(doubled[-200:], 2 * x[-200:] + 1) and torch.equal(doubled[0], 2 * x[0] + 1)
    assert torch.equal(gs.fuse(lambda x: x.sum(1))(x)[-200:], x[-200:].sum(1))
    assert gs.fuse(lambda x: x.argmax())(x) == x.numel() - 2


def test_experts_with_more_than_2_to_the_31_weights():
    x, w = whole(40, 4096, dtype=BF16), whole(130, 4096, 4096, dtype=BF16).mT
    ends = torch.tensor([10] * 129 + [40], device="cuda")
    found = gs.grouped_matmul(x, w, ends=ends)
    assert is_exact(found[:10], x[:10], w[0]) and is_exact(found[10:], x[10:], w[-1])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32, torch.float64], ids=str)
def test_more_than_65535_batches(dtype):
    a, b = whole(70_000, 5, 16, dtype=dtype), whole(70_000, 16, 8, dtype=dtype)
    assert is_exact(gs.matmul(a, b), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_more_than_65535_groups(dtype):
    sizes = torch.randint(0, 3, (70_000,), device="cuda")
    ends, group = sizes.cumsum(0), torch.repeat_interleave(sizes)
    x, w = whole(len(group), 16, dtype=dtype), whole(len(sizes), 16, 8, dtype=dtype)
    wanted = (x[:, :, None] * w[group]).sum(1)
    assert torch.equal(gs.grouped_matmul(x, w, ends=ends), wanted)
    assert torch.equal(gs.grouped_matmul(w.mT, x.T, ends=ends), wanted.T)
    y = whole(len(group), 8, dtype=dtype)
    outer = torch.zeros_like(w).index_add_(0, group, x[:, :, None] * y[:, None])
    assert torch.equal(gs.grouped_matmul(x.T, y, ends=ends), outer)


def test_another_kernel_holds_most_of_the_multiprocessors():
    """A float64 product of so many tiles keeps a block on each for about a tenth of a second."""
    tiles = torch.cuda.get_device_properties(0).multi_processor_count * 9 // 10
    one = torch.ones(1, 1, dtype=torch.float64, device="cuda")
    slow = one.expand(128 * tiles, 1 << 20), one.expand(1 << 20, 128)
    deep, long = (
        torch.randn(64, 1 << 17, device="cuda").to(BF16),
        torch.randn(1 << 24, device="cuda"),
    )
    x, w = deep.view(-1, 256), deep.view(-1, 256)[:768]
    norm = gs.fuse(lambda x, w: F.layer_norm(x @ w.T, (768,)))

    def calls():
        return gs.cumsum(long), gs.matmul(deep, deep.T), norm(x, w)

    wanted, side = calls(), torch.cuda.Stream()
    gs.matmul(*slow)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        held = gs.matmul(*slow)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = calls()
    assert not side.query()
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, wanted)) and (held == 1 << 20).all()


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("block", [None, (1, None), (1, 128)], ids=str)
def test_a_long_positive_sum_in_fp8(rows, block):
    a, b = ((torch.rand(n, 16384, device="cuda") + 0.5).to(E4M3) for n in (rows, 2048))
    wanted = a.double() @ b.double().T

    def operand(x):
        if block is None:
            return x
        scales = torch.ones(len(x), 16384 // (block[1] or 16384), device="cuda")
        return gs.Quantized(x, scales, format="float8_e4m3fn", block=block)

    found = gs.matmul(operand(a), operand(b).T, split_k=1, out_dtype=torch.float32)
    assert (found / wanted - 1).abs().max() < 1e-3


@pytest.mark.parametrize("dtype", [BF16, E4M3, torch.float32, torch.float64], ids=str)
def test_a_group_of_one_row_beside_neighbours_full_of_nan(dtype):
    x, y, w = (
        whole(*shape, dtype=torch.float32) for shape in [(300, 256), (300, 144), (3, 144, 256)]
    )
    x[:131] = x[132:] = y[:131] = y[132:] = w[0] = w[2] = torch.nan
    x, y, w, ends = x.to(dtype), y.to(dtype), w.to(dtype), torch.tensor([131, 132, 300]).cuda()
    rows = gs.grouped_matmul(x, w.mT, ends=ends)
    assert is_exact(rows[131:132], x[131:132], w[1].T) and rows[132:].isnan().all()
    assert is_exact(gs.grouped_matmul(w, x.T, ends=ends)[:, 131:132], w[1], x[131:132].T)
    assert is_exact(gs.grouped_matmul(x.T, y, ends=ends)[1], x[131:132].T, y[131:132])


def masked_loss(x, w, mask, labels):
    z = gs.matmul(x, w.T, out_dtype=torch.float32) + mask
    picked = np.take_along_axis(z, labels.clamp(min=0)[:, None], 1)[:, 0]
    return torch.where(labels == -100, 0, gs.logsumexp(z, 1) - picked)


def test_masked_tiles_and_ignored_labels():
    x, w = ((torch.randn(n, 128, device="cuda") / 4).to(BF16).requires_grad_() for n in (200, 5000))
    mask, labels = torch.zeros(5000, device="cuda"), torch.randint(3000, 5000, (200,)).cuda()
    mask[:3000], labels[::7] = -torch.inf, -100
    found = gs.fuse(masked_loss)(x, w, mask, labels)
    wanted = F.cross_entropy(x.double() @ w.double().T + mask, labels, reduction="none")
    torch.testing.assert_close(found.double(), wanted, rtol=1e-4, atol=1e-4)
    ours, theirs = (torch.autograd.grad(loss.sum(), (x, w)) for loss in (found, wanted))
    assert not found[::7].any() and not ours[0][::7].any()
    for one, other in zip(ours, theirs, strict=True):
        assert (one.double() - other).norm() < 2e-2 * other.double().norm()
