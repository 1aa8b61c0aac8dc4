"""Gathers, scatters, sorts and distances, compiled for the CPU and for a GPU."""

import shutil

import ml_dtypes
import numpy as np
import pytest
import torch

import gemmsmith as gs
from tests.api.layouts import unwritten
from tests.support import assert_identical, normal, slow, whole_numbers

NO_GPU = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="no GPU")


@pytest.fixture(params=["cpu", "cuda-sim", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request):
    with gs.Handle(device=request.param):
        yield request.param


def indices(length, *shape, dtype=np.int64):
    return np.random.default_rng([length, *shape]).integers(-length, length, shape).astype(dtype)


def check(function, *args, kernels=None):
    fused = gs.fuse(function)
    assert_identical(fused(*args), function(*args))
    assert kernels is None or f" {kernels} kernel" in str(fused.plan(*args))


def test_gathered_rows_are_an_operand_and_a_bias(device):
    x, w, table = whole_numbers(11, 20), whole_numbers(20, 19), whole_numbers(11, 19)
    check(lambda x, w, t, i: x[i] @ w + t[i], x, w, table, indices(11, 2, 17), kernels=1)


GATHERS = {
    "embedding": lambda x, i: x[0][i],
    "columns": lambda x, i: x[0][:, i[0]] * 2,
    "values": lambda x, i: x[0, 0][i],
    "a right operand": lambda x, i: x[0] @ x[1][i[0]].T,
    "whole matrices": lambda x, i: x[i[0]] @ x[0, 0],
    "along K": lambda x, i: x[0][i[0]].T @ x[1][i[1]],
    "float64": lambda x, i: x[0].astype("f8")[i[0]] @ x[1].T,
    "reduced": lambda x, i: x[0][i].sum(1),
    "a short sum": lambda x, i: (x[0][i.T] * x[1, 0, :2, None] + 1).sum(1) - x[2, 0],
    "halves": lambda x, i: (z := x[0][i[0]] @ x[1][i[1, :32]].T)[:, :16] * z[:, 16:],
    "not a view": lambda x, i: x[i].reshape(-1) + 1,
    "complex": lambda x, i: (x[0] + 1j * x[1])[i[0, ::-2]],
    "labels": lambda x, i: (x[0] @ x[1].T)[np.arange(9), i[0, :9]],
}


@pytest.mark.sweep(8)
@pytest.mark.parametrize("name", GATHERS)
def test_gathers(device, name):
    check(GATHERS[name], whole_numbers(9, 9, 24), indices(9, 2, 35, dtype=np.int16))


def scattered(base, index, terms):
    total = base.copy()
    np.add.at(total, index, terms)
    return total


def test_a_scatter_adds_in_order(device):
    check(scattered, normal(13, 72), indices(13, 70), normal(70, 72))


@pytest.mark.sweep(7)
@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("f4", (300,), 0),
        ("i1", (3, 40), 1),
        ("f8", (2, 5, 3), 1),
        ("f2", (5, 16), 0),
        ("c8", (5, 3), 0),
        ("?", (40, 2), 0),
    ],
)
def test_scatters(device, dtype, shape, axis):
    index = indices(shape[axis], 37)
    terms = whole_numbers(*shape[:axis], 37, *shape[axis + 1 :], dtype=dtype)
    function = lambda x, i, y: scattered(x, (*[slice(None)] * axis, i), y)  # noqa: E731
    check(function, whole_numbers(*shape, dtype=dtype), index, terms)


@pytest.mark.parametrize("dtype", ["i1", *slow("u2", "i8")])
def test_keys_of_any_range_are_sorted(device, dtype):
    limits = np.iinfo(dtype)
    keys = np.random.default_rng(0).integers(limits.min, limits.max, 20, dtype, endpoint=True)
    check(lambda x: np.argsort(x, kind="stable"), np.tile(keys, 2))


@pytest.mark.slow
def test_a_long_skewed_scatter(device):
    index = np.where(np.arange(2500) % 3, indices(700, 2500), 699)
    check(scattered, normal(700), index, normal(2500))


def experts(x, router, up, down):
    weights, chosen = gs.topk(x @ router, 2)
    order = np.argsort(chosen.ravel(), kind="stable")
    ends, tokens = np.bincount(chosen.ravel(), minlength=len(up)).cumsum(), order // 2
    hidden = gs.relu(gs.grouped_matmul(x[tokens], up, ends=ends))
    total = np.zeros(x.shape, x.dtype)
    np.add.at(
        total, tokens, gs.grouped_matmul(hidden, down, ends=ends) * weights.ravel()[order, None]
    )
    return total


@pytest.mark.sweep(3)
def test_an_expert_layer_with_its_routing(device):
    shapes = (21, 8), (8, 5), (5, 8, 12), (5, 12, 8)
    check(experts, *(whole_numbers(*shape) for shape in shapes))


@pytest.mark.parametrize("wild", [5, -6, 2**62])
def test_an_index_out_of_range_is_an_error_on_the_cpu(wild):
    x, out = whole_numbers(5, 5), unwritten(5, 5)
    for function in (lambda x, i: x[i] @ x, lambda x, i: scattered(x, i, x)):
        with pytest.raises(IndexError, match=f"index {wild} is out of bounds"):
            gs.fuse(function)(x, np.array([0, 1, wild, 2, 3]), out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    "place", ["cuda-sim", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]
)
def test_an_index_out_of_range_stays_inside_on_a_gpu(place):
    x, wild = whole_numbers(13, 72), indices(13, 70)
    wild[:4] = 13, -14, 2**63 - 1, -(2**63)
    with gs.Handle(device=place):
        assert_identical(gs.fuse(lambda x, i: x[i] @ x.T)(x, wild)[:4], x[[-1, 0, -1, 0]] @ x.T)
        terms = whole_numbers(70, 72)
        assert_identical(gs.fuse(scattered)(x, wild, terms), scattered(x, wild[4:], terms[4:]))


@pytest.mark.sweep(3)
def test_gradients_of_gathers_and_scatters(device):
    def layer(x, w, index):
        return x.index_add(0, index, x[index] @ w)

    x, w = (torch.tensor(whole_numbers(*s), requires_grad=True) for s in [(6, 8), (8, 8)])
    index = torch.tensor(indices(6, 15) % 6)
    results = (f(x, w, index).square().sum() for f in (gs.fuse(layer), layer))
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, w)) for y in results), rtol=0, atol=0)


def squared_distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def test_close_points_keep_their_distances(device):
    x = 1000 + normal(19, 21)
    y = np.concatenate([x + normal(19, 21, seed=1) / 1000, x[:2]])
    fused = gs.fuse(squared_distances)
    np.testing.assert_allclose(fused(x, y), squared_distances(x.astype("f8"), y), rtol=1e-6)
    assert "1 kernel," in (text := str(fused.plan(x, y))) and "squared distances" in text


DISTANCES = {
    "nearest": lambda x, y: np.square(y[0][None] - x[0][:, None]).sum(2).argmin(1),
    "batches": lambda x, y: ((d := x[:, :, None] - y[:, None]) * d).sum(-1),
    "points in columns": lambda x, y: (abs(x[0].T[:, None] - y[0].T[..., None]) ** 2).sum(0),
    "one set": lambda x, y: squared_distances(x.reshape(-1, 70), x.reshape(-1, 70)),
    "a few centres": lambda x, y: squared_distances(x.reshape(-1, 70), y[0, :3]),
    "float64": lambda x, y: squared_distances(x[0].astype("f8"), y[0, :2]),
    "beside a product": lambda x, y: squared_distances(x[0], y[0]) + x[0] @ y[0].T,
}


@pytest.mark.sweep(7)
@pytest.mark.parametrize("name", DISTANCES)
def test_distances(device, name):
    args = whole_numbers(2, 33, 70), whole_numbers(2, 17, 70)
    check(DISTANCES[name], *args)
    assert "squared distances" in str(gs.fuse(DISTANCES[name]).plan(*args))


@pytest.mark.sweep(3)
def test_narrow_distances_are_summed_wide(device):
    x, y = (normal(n, 64, dtype=ml_dtypes.bfloat16) for n in (20, 70))
    wanted = squared_distances(x.astype("f8"), y.astype("f8"))
    np.testing.assert_allclose(gs.fuse(squared_distances)(x, y).astype("f8"), wanted, rtol=2**-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_close_points_keep_their_gradients(dtype):
    x = torch.tensor(1000 + normal(5, 3), dtype=dtype, requires_grad=True)
    y = (x.detach() + 1e-3 * torch.tensor(normal(5, 3, seed=1)))[None].requires_grad_()
    weights = torch.eye(5, dtype=dtype)[None]
    with gs.Handle(provider="reference"):
        found = torch.autograd.grad(gs.fuse(torch.cdist)(x, y), (x, y), weights)
    exact = torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist")
    torch.testing.assert_close(found, torch.autograd.grad(exact, (x, y), weights.double()))
