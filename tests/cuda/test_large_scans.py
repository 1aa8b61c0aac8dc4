"""Scans of realistic sizes, against PyTorch. Small whole numbers make every sum exact."""

import pytest
import torch

import gemmsmith as gs

pytestmark = pytest.mark.gpu

LENGTH = 2**24 + 4321


def whole(*shape, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randint(-3, 4, shape, device="cuda", dtype=torch.int8).to(dtype)


def check(x, axis, method="auto", **cut):
    """Exact sums can be had from differences of one long sum."""
    lines, length = x.movedim(axis, 0), x.shape[axis]
    size = cut.get("segment_size") or length
    ends = cut.get("ends", torch.arange(size, length + size, size, device="cuda").clamp(max=length))
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    sums = torch.cat([lines[:1].long() * 0, lines.long().cumsum(0)])
    segment = torch.searchsorted(ends, torch.arange(length, device="cuda"), right=True)
    options = {"method": method, **cut}
    back = gs.cumsum(x, axis, exclusive=True, reverse=True, **options)
    for found, wanted in [
        (gs.cumsum(x, axis, **options), sums[1:] - sums[starts[segment]]),
        (back, sums[ends[segment]] - sums[1:]),
        (gs.segment_sum(x, axis, **options), sums[ends] - sums[starts]),
    ]:
        assert torch.equal(found, wanted.movedim(0, axis).to(found.dtype))


def ragged(length, mean):
    cuts = torch.randint(0, length + 1, (length // mean,), device="cuda")
    return torch.cat([cuts.sort().values, cuts.new_full((1,), length)])


@pytest.mark.parametrize("size", [None, 16, 256, 1000, 50_257, 65_536])
@pytest.mark.parametrize(
    ("dtype", "method"),
    [(torch.float32, "auto"), (torch.float16, "auto"), (torch.bfloat16, "matmul")],
)
def test_fixed_segments(dtype, method, size):
    check(whole(LENGTH, dtype=dtype), 0, method, segment_size=size)


@pytest.mark.parametrize("mean", [3, 500, 3_000_000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
def test_ragged_segments(dtype, mean):
    check(whole(LENGTH, dtype=dtype), 0, ends=ragged(LENGTH, mean))


@pytest.mark.parametrize("shape", [(4099, 4100), (600, 140_000), (100_000, 3), (3, 2_000_000)])
def test_columns(shape):
    check(whole(*shape), 0)
    check(whole(*shape), 0, ends=ragged(shape[0], 1 + shape[0] // 9))


@pytest.mark.parametrize("reverse", [False, True])
def test_more_than_2_to_the_31_values(reverse):
    """Sums of bytes wrap, so that ones give the same 256 results again and again."""
    x = torch.ones(2**32 + 2**20, dtype=torch.uint8, device="cuda")
    gs.cumsum(x, exclusive=True, reverse=reverse, out=x)
    period = torch.arange(256, device="cuda").to(torch.uint8)
    assert (x.view(-1, 256) == (period.flip(0) if reverse else period)).all()
    assert gs.segment_sum(x).cpu().tolist() == [len(x) // 256 * sum(range(256))]


def test_the_same_bits_beside_other_work():
    x = torch.randn(2**25, dtype=torch.float64, device="cuda")
    a = torch.randn(8192, 8192, device="cuda")
    alone, side = gs.cumsum(x), torch.cuda.Stream()
    torch.testing.assert_close(alone, x.cumsum(0), atol=1e-7, rtol=0)
    torch.cuda.synchronize()
    for _ in range(10):
        with torch.cuda.stream(side):
            a @ a
        assert all(torch.equal(gs.cumsum(x), alone) for _ in range(5))
    torch.cuda.synchronize()


def test_a_graph_replays_with_new_values_and_ends():
    x, ends = whole(LENGTH), torch.tensor([5, 3_000_000, LENGTH], device="cuda")
    gs.cumsum(x, ends=ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gs.cumsum(x, ends=ends)
    for _ in range(3):
        x.copy_(x.roll(1))
        ends[:2] += 1_000_001
        graph.replay()
        parts = x.tensor_split(ends[:2].tolist())
        assert torch.equal(found, torch.cat([part.cumsum(0) for part in parts]))
