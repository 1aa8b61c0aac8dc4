"""Lists of large products, which share one launch of the warp-specialised kernel."""

import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith.cuda.plan import policy
from tests.cuda.families import BF16, F16
from tests.support import assert_identical, slow
from tests.support import whole_numbers as whole

SIZES = [(130, 72, 64), (9, 136, 136), (40, 8, 200)]


@pytest.fixture
def all_are_large(hopper, monkeypatch):
    monkeypatch.setattr(policy, "_WORTH_MAPS", 1)


def agree(function, *lists):
    fused = gs.fuse(function)
    found = fused.grouped(*lists)
    for one, arrays in zip(found, zip(*lists, strict=True), strict=True):
        assert_identical(one, fused.reference(*arrays))


def factors(dtype, seed=0):
    left = [whole(m, k, dtype=dtype, seed=seed) for m, _, k in SIZES]
    return left, [whole(n, k, dtype=dtype, seed=seed + 1).T for _, n, k in SIZES]


@pytest.mark.usefixtures("all_are_large")
def test_each_has_its_own_sizes_and_arrays(handle, device, monkeypatch):
    launches, load = [], device.load
    monkeypatch.setattr(device, "load", lambda ptx, x: launches.append(ptx) or load(ptx, x))
    residuals = [whole(m, n, dtype=F16) for m, n, _ in SIZES]
    agree(lambda a, b, c: gs.relu(a @ b) + c, *factors(F16), residuals)
    assert len(launches) == 1 and "wgmma" in launches[0]


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("dtype", slow(BF16, np.int8))
def test_a_pair_whose_operands_need_copies(handle, dtype):
    (a, b), (_, c) = factors(dtype), factors(dtype, seed=2)
    agree(lambda a, b, c: (a[:, 1:] @ b[1:]) - (a[:, 1:] @ c[1:]), a, b, c)
    assert "wgmma" in str(handle.last_operation)


@pytest.mark.gpu
@pytest.mark.parametrize("handle", ["cuda"], indirect=True)
@pytest.mark.usefixtures("hopper")
def test_realistic_sizes_with_new_addresses_and_in_a_graph():
    def operands(rows):
        return [torch.randint(-2, 3, (n, 1024), device="cuda").half() for n in rows]

    def check(found, a, b):
        assert all(torch.equal(z, x @ y.T) for z, x, y in zip(found, a, b, strict=True))

    fused, kept = gs.fuse(lambda a, b: a @ b.T), []
    for rows in [(700, 3, 2049, 512)] * 3 + [(1000, 130, 600, 5)]:
        kept.append((a := operands(rows), b := operands([1536, 64, 520, 1000])))
        check(fused.grouped(a, b), a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = fused.grouped(a, b)
    a[0].neg_()
    graph.replay()
    check(found, a, b)
