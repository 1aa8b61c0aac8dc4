"""Reductions of a large product go through its rows in chunks, so that memory stays bounded."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.plan import policy
from gemmsmith.schedule import passes
from tests.cuda.families import BF16, F16, check, halves
from tests.cuda.test_reductions import assert_close, hard_rows, scores
from tests.support import normal, slow


def layer_norm(z):
    return (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)


def rms_norm(z):
    scale = 1 / np.sqrt((z * z).mean(-1, keepdims=True) + 1e-5)
    return z * scale, scale


def softmax(z):
    powers = np.exp(z - z.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def both_ways(z):
    return z.argmax(-2), z.argmax(-1), z.min(-2)


def plan_of(function, batch, columns, depth=4096, target="sm_90"):
    x, w = (np.empty((*shape, depth), BF16) for shape in (batch, [columns]))
    return gs.fuse(lambda x, w: function(x @ w.T)).plan(x, w, target=target)


def products_in(plan):
    return [step.work for step in plan.schedule.steps if step.work.terms]


@pytest.mark.parametrize(
    ("function", "batch", "columns", "target"),
    [
        (layer_norm, [32768], 4096, "sm_90"),
        (layer_norm, [8192], 4096, "sm_80"),
        (rms_norm, [3, 3000], 5120, "sm_90"),
        (softmax, [100, 2, 50], 4096, "sm_90"),
        (softmax, [4096], 20000, "sm_90"),
        (both_ways, [8192], 128256, "sm_90"),
    ],
)
def test_memory_is_bounded(function, batch, columns, target):
    assert plan_of(function, batch, columns, target=target).workspace_bytes < 48 << 20


def test_chunks_fill_whole_waves():
    plan = plan_of(layer_norm, [8192], 4096)
    assert [x.shape for x in products_in(plan)] == [(2048, 4096)] * 4
    assert len(plan.launches) == 8


@pytest.mark.parametrize(
    ("function", "count"),
    [(layer_norm, 2048), (lambda z: softmax(z) / z.max(), 8192), (lambda z: z - z.max(0), 8192)],
)
def test_a_product_stays_whole_if_it_is_small_or_its_rows_need_each_other(function, count):
    assert {x.rows * x.columns for x in products_in(plan_of(function, [count], 4096))} == {
        count * 4096
    }


def test_a_packed_weight_keeps_one_order_for_any_number_of_rows():
    x, w = np.empty((8192, 512), BF16), gs.pack(np.zeros((512, 4096), BF16))
    plan = gs.fuse(lambda x, w: layer_norm(x @ w)).plan(x, w, target="sm_90")
    assert len(products_in(plan)) == 1


@pytest.fixture
def in_chunks(handle, monkeypatch):
    """Chunks have 32 rows, and kernels hold 64 columns, or 128 with no product."""
    extents = policy._extents

    def narrowed(seeds, *others):
        most = 64 if seeds[0].op == "matmul" else 128
        found = extents(seeds, *others)
        return found._replace(whole_row=min(most, found.whole_row), reduced_row=found.columns)

    monkeypatch.setattr(policy, "_extents", narrowed)
    monkeypatch.setattr(policy, "_chunk_rows", lambda *_: 32)
    monkeypatch.setattr(passes, "MOST_BYTES", 0)
    yield
    assert len(products_in(handle.last_operation)) > 2


@pytest.mark.parametrize("function", [layer_norm, *slow(rms_norm, softmax)])
@pytest.mark.parametrize("batch", [(97,), *slow((2, 40), (7, 12))])
def test_work_after_a_reduction_of_rows(in_chunks, function, batch):
    x, w = halves((*batch, 16), (72, 16))
    assert_close(lambda *arrays: function(scores(*arrays)), x, w, normal(*batch, 72))


@pytest.mark.parametrize("function", [softmax, *slow(layer_norm, rms_norm)])
def test_rows_that_no_kernel_holds(in_chunks, function):
    x, w = halves((70, 16), (136, 16))
    assert_close(lambda *arrays: function(scores(*arrays)), x, w, normal(136))


def test_a_product_that_is_also_returned_is_reduced_unrounded(in_chunks):
    def function(x, w):
        z = x @ w.T
        return z, z - z.max(1, keepdims=True)

    x, w = (a * F16(9) for a in halves((100, 64), (72, 64)))
    exact = x.astype("f4") @ w.T.astype("f4")
    z, shifted = map(np.asarray, gs.fuse(function)(x, w))
    assert np.array_equal(z, exact.astype(F16)) and not np.array_equal(z, exact)
    assert np.array_equal(shifted, (exact - exact.max(1, keepdims=True)).astype(F16))


@pytest.mark.parametrize("shape", [(257, 40), *slow((40, 257))])
def test_ties_and_nan_along_both_axes(in_chunks, shape):
    x, w = halves((shape[0], 16), (shape[1], 16))
    added = hard_rows(*sorted(shape))
    added = added if added.shape == shape else added.T
    check(lambda *arrays: both_ways(scores(*arrays)), x, w, added)
