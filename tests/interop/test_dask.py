"""Fused functions on Dask arrays."""

import resource

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import gemmsmith as gs
from gemmsmith.interop.dask import blocks, lazy
from tests.support import assert_identical, shallow_stack, whole_numbers

A, B, V = whole_numbers(11, 9), whole_numbers(9, 14), whole_numbers(14)
CHUNKINGS = [((4, 9), (9, 5)), (((10, 0, 1), (2, 7)), (4, (1, 13))), (-1, None)]

FUNCTIONS = [
    lambda z, v: gs.relu(z + v).astype(np.float16),
    lambda z, v: (z.sum(), z.mean(0), z.var(1), z.max(1), gs.logsumexp(z, 1)),
    lambda z, v: (
        z.argmin(1),
        z.argmax(0),
        z.argmax(),
        *gs.topk(z, 6),
        *gs.topk(z, 2, 0, largest=False),
    ),
    lambda z, v: (z - z.max(1, keepdims=True), z @ z.T @ z, z[2:, ::3].reshape(-1), z.T[:, 0] * v),
    lambda z, v: (
        z.cumsum(1),
        np.take_along_axis(z, z.argmax(1, keepdims=True), 1),
        np.ones_like(z),
    ),
    lambda z, v: (
        ((z[:, None] - z[None, :5]) ** 2).sum(-1).min(1),
        np.concatenate([np.tril(z), z[z.argmax(0)] + np.arange(14)]),
        np.bincount(z.argmax(1), z[:, 0], minlength=14),
    ),
]


def chunked(chunks):
    return [
        x if sizes is None else da.from_array(x, sizes)
        for x, sizes in zip((A, B), chunks, strict=True)
    ]


@pytest.mark.parametrize("chunks", CHUNKINGS)
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.sweep(2)
def test_any_chunking(function, chunks):
    fused = gs.fuse(lambda a, b, v: tuple(x if type(x := function(a @ b, v)) is tuple else [x]))
    results = fused(*chunked(chunks), V)
    assert all(isinstance(result, da.Array) for result in results)
    for result, found, wanted in zip(results, dask.compute(*results), fused(A, B, V), strict=True):
        assert (
            (result.shape, result.dtype)
            == (found.shape, found.dtype)
            == (wanted.shape, wanted.dtype)
        )
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_deep_k_is_added_up_in_parts(monkeypatch):
    monkeypatch.setattr(lazy, "_JOINED_BYTES", 0)
    a, b = chunked(CHUNKINGS[1])
    found = gs.fuse(lambda a, b: gs.relu(a @ b - 3))(a, b)
    assert any(name.startswith("sum") for name in found.dask.layers)
    assert_identical(found.compute(), np.maximum(A @ B - 3, 0))


def test_other_operations():
    a, b = chunked(CHUNKINGS[0])
    images = whole_numbers(5, 2, 6)
    pairs = [
        (gs.matmul(a.astype("i1"), gs.pack(B.astype("i1"))), (A @ B).astype("i4")),
        (gs.gemm(a, b, V, alpha=2), 2 * A @ B + V),
        (gs.matmul(da.from_array(images, 2), images[0].T), images @ images[0].T),
        (gs.conv(da.from_array(images, 2), images[:3, :, :2]), gs.conv(images, images[:3, :, :2])),
        (gs.grouped_matmul(a, np.stack([B, B]), ends=da.from_array(np.array([3, 11]))), A @ B),
        (
            gs.matmul(a, gs.Quantized(B.astype("i1"), 2.0, format="int4", block=(None, None))),
            2 * A @ B,
        ),
    ]
    for found, wanted in pairs:
        assert_identical(found.compute(), wanted)


def test_a_task_takes_one_thread():
    a = da.ones((256, 256), chunks=256)
    gs.matmul(a, a).compute(scheduler="synchronous")
    assert "threads  1," in str(blocks._own.handle.last_operation)


def test_mistakes():
    a, b = chunked(CHUNKINGS[0])
    with pytest.raises(ValueError, match="inner sizes 9 and 11"):
        gs.matmul(a, a)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        gs.matmul(a[a[:, 0] > 0], b)
    with pytest.raises(TypeError, match="`out=`"):
        gs.matmul(a, b, out=np.empty((11, 14), "f4"))


def misdeclared(change, dtype=np.float32):
    return da.from_array(A, 4).map_blocks(change, meta=np.empty((0, 0), dtype))


USES = [gs.relu, lambda a: gs.matmul(a, B), gs.fuse(lambda a: a[1:].reshape(-1).max())]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda chunk: np.ma.masked_equal(chunk, 1), TypeError, "masked"),
        (lambda chunk: chunk.astype("f8") / 3, TypeError, "dtype float64.*declares float32"),
        (lambda chunk: chunk.astype(object), TypeError, "dtype object"),
        (lambda chunk: chunk[:1], ValueError, r"shape \(1, \d\).*declares"),
        (lambda chunk: np.tile(chunk, 2), ValueError, "shape.*declares"),
        (lambda chunk: chunk.ravel(), ValueError, "shape.*declares"),
    ],
)
def test_a_chunk_that_is_not_as_declared_is_refused(use, change, error, words):
    result = use(misdeclared(change))
    with pytest.raises(error, match=words):
        result.compute()


def test_an_array_that_is_known_to_be_masked_is_refused_at_once():
    with pytest.raises(TypeError, match="masked"):
        gs.relu(da.from_array(np.ma.masked_equal(A, 1), 4))


@pytest.mark.parametrize("dtype", ["i1", ">f4"])
def test_a_chunk_of_a_narrower_dtype_is_converted(dtype):
    a = misdeclared(lambda chunk: chunk.astype(dtype))
    assert_identical(gs.relu(a).compute(), np.maximum(A, 0))


@pytest.mark.parametrize(
    ("chunks", "shape"),
    [
        (((3, 1), (1, 5)), (6, 4)),
        (((1, 1), (3, 0, 1), (4, 5), (2, 1)), (2, 1, 6, 6, 3)),
        (((4, 1), (3,), (1, 1)), (2, 15)),
        (((2, 1), (0,)), (0, 5, 2)),
        (((1,), (1,)), ()),
    ],
)
def test_any_reshape_of_uneven_chunks(chunks, shape):
    x = np.arange(np.prod(shape, dtype=int)).reshape(*map(sum, chunks))
    found = gs.fuse(lambda x: x.reshape(shape))(da.from_array(x, chunks))
    assert_identical(np.asarray(found.compute()), x.reshape(shape))


LINKS = {
    "element-wise": lambda x, w: x * x - x,
    "residual": lambda x, w: x + x @ w,
    "reduction": lambda x, w: x - x.max(1, keepdims=True),
    "view": lambda x, w: x[::-1].T,
}


def chain(link, x, w, length):
    for _ in range(length):
        x = link(x, w)
    return x


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_a_long_chain_takes_linear_work_and_no_deep_stack(link, monkeypatch):
    x, w, steps = da.ones((4, 4), chunks=2), np.ones((4, 4)), []
    monkeypatch.setattr(lazy, "Step", lambda *fields: steps.append(0) or blocks.Step(*fields))
    gs.fuse(chain)(link, x, w, 40)
    short = len(steps)
    with shallow_stack():
        gs.fuse(chain)(link, x, w, 160)
    assert len(steps) - short <= 5 * short


def test_a_chain_that_is_cut_into_tasks_keeps_its_values():
    def link(x, w):
        return (x * 3 + x[::-1] - x.T + w) % 7

    x, w = whole_numbers(4, 4, dtype=np.int32), whole_numbers(4, dtype=np.int32)
    for each, length in ((link, 3), (lambda x, w: x * 3 + w, 70)):
        found = gs.fuse(chain)(each, da.from_array(x, 2), w, length)
        assert_identical(found.compute(), chain(each, x, w, length))


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as made:
        yield made


def test_a_search_on_a_cluster_keeps_its_memory_flat(client):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    search = gs.fuse(lambda queries, points: gs.topk(queries @ points.T, 5))
    queries, peaks = whole_numbers(256, 64), []
    for count in (400_000, 4_000_000):  # the second has 1 GB of points, and 4 GB of scores
        points = da.random.default_rng(0).random((count, 64), np.float32, chunks=(50_000, 64))
        values, indices = client.compute(search(queries, points), sync=True)
        peaks.append(max(client.run(peak).values()))
        if len(peaks) == 1:
            for found, wanted in zip(
                (values, indices), search(queries, points.compute()), strict=True
            ):
                np.testing.assert_allclose(found, wanted, rtol=1e-6)
    assert indices.max() > 3_000_000
    assert peaks[1] - peaks[0] < 64 << 20


def test_a_lazy_scalar():
    a = da.from_array(A, 4)
    assert_identical(gs.gemm(a, B, alpha=a[0].sum()).compute(), A[0].sum() * (A @ B))
