"""The warp-specialised kernel gathers an operand's rows itself."""

import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.descriptions import PRINTER
from tests.cuda.families import BF16, E4M3, check, halves, in_blocks
from tests.cuda.test_assembly import assert_assembles
from tests.indices.test_kernels import indices, scattered, squared_distances
from tests.support import assert_identical, slow, whole_numbers


def gated(x, index, up, gate, ends):
    rows = x[index]
    return gs.relu(gs.grouped_matmul(rows, gate, ends=ends)) * gs.grouped_matmul(
        rows, up, ends=ends
    )


def test_experts_take_their_tokens_in_place(handle, hopper, uses):
    x, up, gate = halves((30, 72), (3, 40, 72), (3, 40, 72), dtype=BF16)
    x[0], index = np.nan, indices(29, 150) % 29 + 1
    index[140:] = 0  # padding, which gives zeros whatever it holds
    check(gated, x, index, up.mT, gate.mT, np.array([70, 70, 140]))
    uses("bf16")


@pytest.mark.parametrize("height", [1, *slow(16, 48)])
def test_quantised_rows_stay_quantised(handle, hopper, height):
    x, w = in_blocks(48, 256, (height, 128)), in_blocks(128, 256, (128, 128))
    rows = indices(48, 2, 12)
    wanted = x.dequantize()[rows] @ w.dequantize().T
    assert_identical(gs.fuse(lambda x, w, i: x[i] @ w.T)(x, w, rows), wanted)
    assert "e4m3.e4m3" in str(handle.last_operation)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    ("tiling", "is_transposed"),
    [
        (Tiling(128, 64, 2, cluster=(2, 1)), False),
        (Tiling(128, 64, 2, cluster=(1, 2)), False),
        (Tiling(64, 128, 2, is_pingpong=True), False),
        (Tiling(64, 16, 1), True),
        (Tiling(128, 96, 2, cluster=(2, 1)), True),
    ],
)
def test_tilings(handle, hopper, force, uses, tiling, is_transposed):
    force(tiling, is_transposed)
    x, w = halves((50, 208), (136, 208))
    check(lambda x, w, i: x[:, :203][i] @ w[:, :203].T, x, w, indices(50, 270, dtype=np.int32))
    uses("f16")


X, W = halves((20, 256), (24, 256), dtype=BF16)
CASES = {
    "both operands": (lambda x, w, i: x[i] @ w[i[:9]].T, X, W),
    "split-K": (lambda x, w, i: gs.matmul(x[i], w.T, split_k=2), X, W),
    "a batch": (lambda x, w, i: x[i.reshape(2, -1)] @ w.reshape(2, 12, -1).mT, X, W),
    "two passes": (lambda x, w, i: x[i] @ w.T + (x[i] * 2)[:, :64] @ w[:, :64].T, X, W),
    "float8": (lambda x, w, i: x[i] @ w.T, X.astype(E4M3), W.astype(E4M3)),
    "int4 weights": (lambda x, w, i: x[i] @ w, X, in_blocks(72, 256, (1, 64), "int4").T),
    "reduced": (lambda x, w, i: (x[i] @ w.T).max(1), X, W),
    "by a constant": (lambda x, w, i: x[i] @ np.ones((256, 16), BF16), X, W),
    "copied: unaligned": (lambda x, w, i: x[:, 1:][i] @ w[:, 1:].T.copy(), X, W),
    "copied: float32": (lambda x, w, i: x[i] @ w, X.astype("f4"), whole_numbers(256, 40)),
    "whole matrices": (lambda x, w, i: x[i[:3] % 2] @ w.T, np.stack([X, -X]), W),
}


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", CASES)
def test_operands(handle, hopper, name):
    check(*CASES[name], indices(20, 70))
    text = str(handle.last_operation)
    assert "wgmma" in text and ("of gathered rows" in text) != name.startswith("copied")


@pytest.mark.slow
def test_a_list(handle, hopper):
    x, w = halves((50, 512), (512, 512))
    index = indices(50, 512)
    (found,) = gs.fuse(lambda x, w, i: x[i] @ w.T).grouped([x], [w], [index])
    assert_identical(found, (x[index].astype("f4") @ w.T.astype("f4")).astype(x.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("handle", ["cuda"], indirect=True)
def test_a_large_expert_layer(handle):
    """Every block goes round its ring many times, and the sort takes several passes."""
    x, w, index = whole_numbers(3000, 512), whole_numbers(4, 512, 512), indices(3000, 40_000)
    ends = np.array([100, 100, 25_001, 40_000])

    def layer(x, w, index, ends):
        rows = gs.grouped_matmul(x[index], w.mT, ends=ends, out_dtype="f4")
        return scattered(np.zeros(x.shape, "f4"), index, rows)

    fused = gs.fuse(layer)
    assert_identical(
        fused(x.astype(BF16), w.astype(BF16), index, ends), fused.reference(x, w, index, ends)
    )


def empty(*shape, dtype=BF16):
    return np.empty(shape, dtype)


ENDS, INDEX = np.arange(1, 9) * 512, np.zeros(4096, int)
LARGE = {
    "experts": (gated, empty(512, 2048), INDEX, *(empty(8, 768, 2048).mT for _ in "ab"), ENDS),
    "scatter": (scattered, empty(512, 2048), INDEX, empty(4096, 2048)),
    "plain": (lambda x, w, i: x[i] @ w.T, empty(512, 2048), empty(4096, 2048), INDEX),
    "distances": (lambda x: squared_distances(x, x).min(1), empty(4096, 16, dtype="f4")),
}


@pytest.mark.parametrize("name", ["experts", *slow("scatter", "plain", "distances")])
def test_nothing_spills(name, tmp_path):
    function, *arrays = LARGE[name]
    for kernel in gs.fuse(function).plan(*arrays, target="sm_90").launches:
        assert_assembles(PRINTER.source(kernel, "ptx"), "sm_90", tmp_path)


@pytest.mark.slow
def test_the_gradient_of_many_picks_is_sorted(handle):
    x, index = torch.zeros(2, 40, requires_grad=True), torch.tensor(indices(40, 2, 520) % 40)
    weights = torch.tensor(whole_numbers(2, 520))
    (found,) = torch.autograd.grad(gs.fuse(torch.gather)(x, 1, index), x, weights)
    assert "sort of 1040 keys" in str(handle.last_operation)
    assert torch.equal(found, x.detach().scatter_add(1, index, weights))
