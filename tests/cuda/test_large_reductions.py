"""Reductions of realistic sizes, against PyTorch. Small whole numbers make every product exact."""

import numpy as np
import pytest
import torch

import gemmsmith as gs

pytestmark = pytest.mark.gpu

SHAPES = [(40_000, 1024, 128), (1000, 50_257, 64), (3, 300_001, 200), (2050, 4096, 1032)]


def whole(*shape, dtype=torch.float16):
    torch.manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


def of_product(function, m, n, k, dtype=torch.float16):
    """What the function gives when it is fused with a product, and that product in float64."""
    x, w = whole(m, k, dtype=dtype), whole(n, k, dtype=dtype)
    fused = gs.fuse(lambda x, w: function(gs.matmul(x, w.T, out_dtype=np.float32)))
    return fused(x, w), x.double() @ w.double().T


def assert_top(found, z, k, largest=True):
    values, indices = z.sort(dim=1, descending=largest, stable=True)
    assert torch.equal(found[0].to(z.dtype), values[:, :k])
    assert torch.equal(found[1], indices[:, :k])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("axis", [1, 0])
@pytest.mark.parametrize("shape", SHAPES)
def test_single_values(shape, axis, dtype):
    def reductions(z):
        return z.argmin(axis), z.sum(axis), (z / 16).logsumexp(axis), z.var(axis)

    found, z = of_product(reductions, *shape, dtype)
    for one, wanted in zip(found, reductions(z), strict=True):
        torch.testing.assert_close(one, wanted.to(one.dtype), rtol=2e-6, atol=1e-5)


@pytest.mark.parametrize(("k", "largest"), [(10, True), (24, False), (128, True), (300, True)])
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_top_k_of_a_product(shape, k, largest):
    assert_top(*of_product(lambda z: gs.topk(z, k, largest=largest), *shape), k, largest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64])
@pytest.mark.parametrize(("rows", "columns", "k"), [(64, 128_256, 50), (2, 40_000, 2000)])
def test_top_k_of_an_array(rows, columns, k, dtype):
    x = (1000 * torch.randn(rows, columns, device="cuda")).to(dtype)
    assert_top(gs.topk(x, k), x, k)


@pytest.mark.parametrize("columns", [100, 768, 2048, 5000])
def test_softmax_and_norms(columns):
    def norms(z):
        centred = (z - z.mean(1, keepdim=True)) / z.std(1, keepdim=True)
        return centred, (z / 16).log_softmax(1)

    found, z = of_product(norms, 9000, columns, 64)
    for results in found, gs.fuse(norms)(z.float()):
        for one, wanted in zip(results, norms(z), strict=True):
            torch.testing.assert_close(one.double(), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("count", [1, 40])
def test_picking_and_its_gradient(count):
    x, w = (
        whole(*shape, dtype=torch.float32).requires_grad_() for shape in [(500, 32), (3000, 32)]
    )
    labels, seed = torch.randint(3000, (500, count), device="cuda"), whole(500, count).float()

    def pick(x, w, labels):
        return (x @ w.T).gather(1, labels)

    results = [f(x, w, labels) for f in (gs.fuse(pick), pick)]
    found, wanted = ((y, *torch.autograd.grad(y, (x, w), seed)) for y in results)
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize(
    ("format", "block"), [("float8_e4m3fn", (128, 128)), ("int4", (1, 32)), ("nvfp4", (1, 16))]
)
def test_quantising(format, block):
    x = torch.randn(1000, 4096, device="cuda")
    found, wanted = (gs.quantize(y, format, block=block).dequantize() for y in (x, x.cpu()))
    assert torch.equal(torch.as_tensor(found).cpu(), torch.as_tensor(wanted))


def test_a_search_takes_little_memory_and_repeats_its_bits():
    x, w = (torch.randn(rows, 128, device="cuda").half() for rows in (4096, 1 << 20))
    search = gs.fuse(lambda x, w: (*gs.topk(x @ w.T, 10), (x @ w.T).logsumexp(1)))
    torch.cuda.reset_peak_memory_stats()
    before, first = torch.cuda.memory_allocated(), search(x, w)
    assert torch.cuda.max_memory_allocated() - before < 64 << 20
    assert all(map(torch.equal, first, search(x, w)))
