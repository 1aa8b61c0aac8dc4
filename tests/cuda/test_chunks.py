"""Middles that no chain takes go through the ordinary kernels, a chunk at a time."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.graph import saving
from gemmsmith.schedule.chains import chunks


def normal(*shape, dtype, device="cpu"):
    generator = torch.Generator(device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def with_gradients(function, floats, *others, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in floats]
    result = function(*leaves, *others)
    return [result.detach(), *torch.autograd.grad(result, leaves, torch.full_like(result, 2))]


def check(function, floats, *others, tolerance, exact=torch.float64):
    wanted = with_gradients(function, floats, *others, dtype=exact)
    for x, y in zip(with_gradients(gs.fuse(function), floats, *others), wanted, strict=True):
        assert (x - y).norm() <= tolerance * y.norm()


def loss(x, w, labels):
    return F.cross_entropy(x @ w.T, labels, label_smoothing=0.1)


def labels(count, classes, device="cpu"):
    found = torch.arange(count, device=device) * 7919 % classes
    return found.masked_fill(found % 9 == 1, -100)


@pytest.fixture
def place(handle, request, monkeypatch):
    """Where the tensors go. Chunks are made small."""
    monkeypatch.setattr(chunks, "LEAST_ROOM", 1 << 16)
    monkeypatch.setattr(saving, "_LARGE_MIDDLE", 1 << 16)
    return "cuda" if request.node.get_closest_marker("gpu") else "cpu"


@pytest.mark.slow
def test_a_loss_and_its_gradients(handle, place):
    x, w = (normal(n, 72, dtype=torch.bfloat16, device=place) / 3 for n in (200, 520))
    check(loss, [x, w], labels(200, 520, place), tolerance=0.006)
    leaves = [x.requires_grad_(), w.requires_grad_()]
    gs.fuse(loss)(*leaves, labels(200, 520, place))
    assert str(handle.last_operation).count("logsumexp") > 1


@pytest.mark.slow
def test_a_loss_in_float16(handle, place):
    x, w = (normal(n, 72, dtype=torch.float16, device=place) / 3 for n in (200, 520))
    check(loss, [x, w], labels(200, 520, place), tolerance=0.001)
    assert "logsumexp" not in str(handle.last_operation)


@pytest.mark.slow
def test_attention_in_float32(handle, place):
    floats = [normal(2, 100, size, dtype=torch.float32, device=place) for size in (4, 4, 6)]
    floats[1] = floats[1].flip(1)
    check(partial(F.scaled_dot_product_attention, is_causal=True), floats, tolerance=3e-6)
    assert handle.last_operation.schedule.peak_bytes < 2 * 100 * 100 * 4


@pytest.mark.parametrize("factor", [1, 3])
def test_scaling_in_place_by_one_writes_nothing(handle, resident, factor):
    """A multiplication would make a signalling NaN quiet."""
    bits = np.array([0x7F800001, *np.arange(1, 5000, dtype="f4").view("u4")], "u4")
    x, other, number = map(
        resident, (bits.view("f4"), np.zeros(5000, "f4"), np.array(factor, "f4"))
    )
    scaled = gs.fuse(lambda x, number: x * number)
    for out in (other, x):
        found = np.asarray(scaled(x, number, out=out))
        assert np.array_equal(found[1:], np.arange(1, 5000) * factor)
        assert (found.view("u4")[0] == bits[0]) == (factor == 1 and out is x)


@pytest.mark.parametrize("rows", [1024, 1408, 1664])
def test_a_chunk_adds_to_a_large_sum_by_tma(rows):
    shapes = (rows, 128256), (rows, 2048), (128256, 2048)
    arrays = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    (launch,) = gs.fuse(lambda g, x, total: g.T @ x + total).plan(*arrays, target="sm_90").launches
    assert launch.kernel.config.accesses == ("TMA", "TMA")


@pytest.mark.gpu
def test_a_large_vocabulary():
    x, w = (normal(n, 2048, dtype=torch.bfloat16, device="cuda") for n in (8192, 128256))
    floats, target = [x, w / 45], labels(8192, 128256, "cuda")
    check(loss, floats, target, tolerance=0.008, exact=torch.float32)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(gs.fuse(loss), floats, target)
    assert torch.cuda.max_memory_allocated() - before - x.nbytes - w.nbytes < 500 << 20
