"""CUDA tensors: their streams, their allocator, their graphs and their gradients."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs

pytestmark = pytest.mark.gpu


def whole(*shape, dtype=torch.float16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 4, shape, generator=generator).to("cuda", dtype)


def normal(*shape, scale=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * scale).to("cuda", torch.bfloat16)


def exact(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def delay():
    """Keeps the current stream busy for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


def error(found, wanted):
    return float((found.double() - wanted).norm() / wanted.norm())


def layer(x, w, bias):
    return gs.gelu(x @ w.T + bias, "tanh")


def layer_operands(depth=520):
    arrays = normal(300, depth), normal(264, depth, scale=depth**-0.5, seed=1), normal(264)
    return [x.requires_grad_() for x in arrays]


def wanted_gradients(function, arrays, seed):
    wide = [x.detach().double().requires_grad_() for x in arrays]
    return torch.autograd.grad(function(*wide), wide, seed.double())


def plain_layer(x, w, bias):
    return F.gelu(x @ w.T + bias, approximate="tanh")


def test_each_call_reads_its_own_addresses():
    pool, w = whole(5, 72 * 64 + 8), whole(64, 40)
    for row, start in ((0, 0), (1, 0), (2, 1), (3, 8), (4, 1), (0, 0)):
        x = pool[row, start : start + 72 * 64].view(72, 64)
        assert torch.equal(gs.matmul(x, w), exact(x, w))


@pytest.mark.parametrize("with_out", [False, True])
def test_work_follows_the_current_stream(with_out):
    a, out = whole(256, 256), whole(256, 256) if with_out else None
    gs.matmul(a, a, out=out), a.clone().mul_(2)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        delay()
        doubled = a * 2
        found = gs.matmul(doubled, a, out=out).clone()
    assert torch.cuda.default_stream().query()
    side.synchronize()
    assert torch.equal(found, exact(a * 2, a))


def test_threads_have_a_stream_each():
    w, wrong = whole(128, 136), []

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            xs = [whole(200, 128, seed=10 * seed + i) for i in range(10)]
            results = [gs.matmul(x, w) for x in xs * 5]
            wrong.append(
                sum(not torch.equal(y, exact(x, w)) for x, y in zip(xs * 5, results, strict=True))
            )

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert wrong == [0] * 6


def test_a_handles_stream_waits_for_the_operands_and_stays_alive():
    a, side = whole(128, 128), torch.cuda.Stream()
    gs.matmul(a, a), a * 2
    handle, alive = gs.Handle(stream=side), weakref.ref(side)
    del side
    gc.collect()
    delay()
    with handle:
        found = gs.matmul(a * 2, a)
    assert not alive().query()
    alive().synchronize()
    assert torch.equal(found, exact(a * 2, a))


def test_a_warm_call_never_waits():
    x, w, scales = whole(6, 16), whole(2, 16, 8), whole(2, 8)
    ends, two = torch.tensor([2, 6], device="cuda"), torch.tensor(2.0, device="cuda")
    experts = gs.fuse(lambda x, w, s, e: gs.per_group(s, e) * gs.grouped_matmul(x, w, ends=e))
    deep, long, packed = whole(8, 65536), whole(9000), gs.pack(w[0].cpu())

    def calls():
        experts(x, w, scales, ends), gs.grouped_matmul(x, w, ends=[2, 6]), gs.matmul(x, packed)
        gs.gemm(x, w[0], scales[0], alpha=two, beta=0.5), gs.segment_sum(x, 0, ends=ends)
        gs.matmul(deep, deep.T), gs.cumsum(long), gs.grouped_matmul([x, x[:3]], [w[0], w[1]])

    calls()
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    calls()
    assert not torch.cuda.current_stream().query()


def test_memory_comes_from_pytorch():
    a = whole(64, 65536)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with gs.Handle() as handle:
        result = gs.matmul(a, a.T)
    assert torch.cuda.memory_allocated() - before == result.nbytes
    workspace = handle.last_operation.workspace_bytes
    assert torch.cuda.max_memory_allocated() - before >= result.nbytes + workspace > result.nbytes
    assert result.resize_(1000, 1000).shape == (1000, 1000)


def test_a_graph_replays_every_kind_of_call_with_new_contents():
    x, w, deep, long = (
        whole(6, 16),
        whole(2, 16, 8),
        whole(8, 8191),
        whole(9000, dtype=torch.float32),
    )
    ends = torch.tensor([2, 6], device="cuda")

    def calls():
        return [
            gs.gemm(x, w[0], w[1, 0], alpha=0.5, beta=2),
            gs.grouped_matmul(x, w, ends=ends),
            gs.grouped_matmul(x, w, ends=[1, 6]),
            *gs.grouped_matmul([x, x[:3]], [w[0], w[1]]),
            gs.matmul(deep, deep.T, out_dtype=torch.float32),
            gs.cumsum(long),
        ]

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = calls()
    gs.gemm(x, w[0], w[1, 0], alpha=7.0, beta=3), gs.grouped_matmul(x, w, ends=[5, 6])
    for seed in (1, 2):
        for tensor in (x, w, deep, long):
            tensor.copy_(whole(*tensor.shape, seed=seed))
        ends[0] += 1
        graph.replay()
        assert all(map(torch.equal, captured, calls()))
    assert torch.equal(captured[1], torch.cat([exact(x[:4], w[0]), exact(x[4:], w[1])]))


def test_a_first_call_may_be_captured():
    a = whole(200, 136)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gs.fuse(lambda a: -abs(a @ a.T) - 7)(a)
    graph.replay()
    assert torch.equal(found, -abs(exact(a, a.T)) - 7)


@pytest.mark.parametrize("depth", [64, 520])
def test_gradients_are_as_accurate_as_pytorchs(depth):
    arrays, seed = layer_operands(depth), normal(300, 264, seed=2)
    with gs.Handle() as handle:
        result = gs.fuse(layer)(*arrays)
    ours = torch.autograd.grad(result, arrays, seed)
    theirs = torch.autograd.grad(plain_layer(*arrays), arrays, seed)
    for own, other, wanted in zip(
        ours, theirs, wanted_gradients(plain_layer, arrays, seed), strict=True
    ):
        assert error(own, wanted) < 1.1 * error(other, wanted)
    assert handle.last_operation.name.startswith("backward")
    shown = str(handle.last_operation)  # a shallow product is computed again, by two chains
    assert (shown.count(": chain,"), shown.count("wgmma")) == ((2, 4) if depth == 64 else (0, 2))


def test_gradients_reach_the_current_stream_from_a_handles():
    x, w = whole(8, 16), whole(16, 4).requires_grad_()
    gs.matmul(x, w).sum().backward()
    w.grad, side = None, torch.cuda.Stream()
    with gs.Handle(stream=side):
        y = gs.matmul(x * 2, w)
    with torch.cuda.stream(side):
        delay()
    (found,) = torch.autograd.grad(y, w, torch.ones_like(y))
    assert torch.equal(found, 2 * x.sum(0)[:, None].expand(16, 4))


def test_graphed_callables():
    fused, seed = gs.fuse(layer), normal(300, 264, seed=2)
    graphed = torch.cuda.make_graphed_callables(fused, tuple(layer_operands()))
    arrays = [(2 * x.detach()).requires_grad_() for x in layer_operands()]
    found, wanted = (
        [y := f(*arrays), *torch.autograd.grad(y, arrays, seed)] for f in (graphed, fused)
    )
    assert all(map(torch.equal, found, wanted))


def test_a_trace_knows_its_device():
    fused = gs.fuse(lambda a: a @ a + a.is_cuda + 2 * (a.device == torch.device("cuda:0")))
    a = torch.zeros(8, 8)
    assert (fused(a).max(), fused(a.cuda()).max(), fused(a).max()) == (0, 3, 0)


@pytest.mark.parametrize(
    "other", [torch.ones(8, 8), np.ones((8, 8), "f4")], ids=["tensor", "array"]
)
def test_operands_on_two_devices_are_refused(other):
    a = torch.ones(8, 8, device="cuda")
    for call in (lambda: gs.matmul(a, other), lambda: gs.matmul(a, a, out=other)):
        with pytest.raises(ValueError, match="cpu and cuda:0"):
            call()
    assert (gs.gemm(a, a, alpha=other[0, 0] * 2) == 16).all()


def test_the_reference_is_on_the_operands_device():
    a = whole(8, 8)
    assert torch.equal(gs.fuse(torch.matmul).reference(a, a), exact(a, a))


def test_out_may_be_an_operand():
    a, b, c = (whole(264, 264, seed=seed) for seed in range(3))
    wanted = exact(a, b)
    assert torch.equal(gs.gemm(a, b, c, out=c), wanted + whole(264, 264, seed=2))
    assert torch.equal(gs.matmul(a, b, out=a.T), wanted)


def test_more_than_two_billion_elements():
    a, b = whole(66_000, 16), whole(16, 33_000)
    for operand in (b, b[:, 1:]):
        result = gs.matmul(a, operand)
        assert torch.equal(result[-300:], exact(a[-300:], operand))
        del result


def test_more_than_65535_batches():
    a, b = whole(70_000, 8, 16), whole(70_000, 16, 8)
    assert torch.equal(gs.matmul(a, b), exact(a, b))


def test_a_busy_gpu_changes_no_bits():
    deep, large = normal(64, 100_000), normal(8192, 8192)
    wanted = gs.matmul(deep, deep.T)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            large @ large
    assert all(torch.equal(gs.matmul(deep, deep.T), wanted) for _ in range(20))
    torch.cuda.synchronize()


def test_a_chain_of_launches_keeps_its_order():
    """Each kernel may start before the last has ended, and reuses the memory that it read."""
    x, turn = whole(512, 512), torch.eye(512, device="cuda").roll(1, 1).half()
    y = x
    for _ in range(300):
        y = gs.matmul(y, turn)
    assert torch.equal(y, x.roll(300, 1))


def test_tuning_keeps_the_bits():
    fused, arrays = gs.fuse(layer), [x.detach() for x in layer_operands()]
    wanted = fused(*arrays)
    assert "(tuned)" in str(fused.tune(*arrays))
    with gs.Handle() as handle:
        assert torch.equal(fused(*arrays), wanted)
    assert "(tuned)" in str(handle.last_operation)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_long_positive_sum_is_as_accurate_as_cublas(dtype):
    torch.manual_seed(0)
    a, b = (torch.rand(shape, device="cuda").to(dtype) for shape in [(200, 20_000), (20_000, 200)])
    wanted = a.double() @ b.double()
    assert error(gs.matmul(a, b), wanted) < 4 * error(a @ b, wanted)
