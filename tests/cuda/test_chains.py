"""The kernel for two products, on the simulator and on a GPU that has `wgmma`."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.chains.config import KeyTiling
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.cuda.plan import chains
from gemmsmith.cuda.plan.chains import Planner
from tests.cuda.chains import (
    CHAINS,
    attention,
    biased,
    capped,
    causal,
    gradients,
    heads,
    matern,
    rbf,
    with_logsumexp,
)
from tests.cuda.families import BF16, F16
from tests.cuda.test_assembly import assert_assembles
from tests.support import slow

QUICK = ["causal", "gradients", "decoding", "rbf", "aligned mask"]


def check(handle, function, *arrays):
    """Each row is within a few roundings of float64's, and is NaN where that is."""
    found = gs.fuse(function)(*arrays)
    with np.errstate(invalid="ignore"), gs.Handle(provider="reference"):
        wanted = function(*(x if x.dtype.kind in "bi" else x.astype(np.float64) for x in arrays))
    assert ": chain," in str(handle.last_operation)
    epsilon = float(ml_dtypes.finfo(arrays[0].dtype).eps)
    for ours, exact in zip(
        *(x if isinstance(x, tuple) else [x] for x in (found, wanted)), strict=True
    ):
        ours = np.asarray(ours).astype(np.float64)
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(exact))
        errors, sizes = (np.linalg.norm(np.nan_to_num(x), axis=-1) for x in (ours - exact, exact))
        assert np.linalg.norm(errors) < epsilon / 2 * np.linalg.norm(sizes)
        assert (errors <= 2 * epsilon * np.maximum(sizes, sizes.mean())).all()


def planned(function, *shapes, dtype=BF16, target="sm_90"):
    return gs.fuse(function).plan(*(np.empty(x, dtype) for x in shapes), target=target)


@pytest.mark.parametrize("name", [*QUICK, *slow(*(x for x in CHAINS if x not in QUICK))])
def test_values(handle, hopper, name):
    function, arguments = CHAINS[name]
    check(handle, function, *arguments())
    shown = str(handle.last_operation)
    if "simulated" in shown and "1 kernel," in shown and name != "float32 bias":
        assert "with 0 bank conflicts" in shown


@pytest.mark.slow
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("keys", [32, 64, 128])
@pytest.mark.parametrize("rows", [60, 300])
def test_every_tiling(handle, hopper, monkeypatch, rows, keys, overlaps):
    monkeypatch.setattr(Planner, "tilings", lambda _: [KeyTiling(1 + (rows > 64), keys, overlaps)])
    check(handle, causal, *heads(rows, 330, 32, [3]))


NARROW = ["heads of 32", "rbf", "window", "alibi", "padding", "documents", "logsumexp", "matern"]
NARROW += ["normalised", "mlp", "grouped heads", "odd heads", "keys as values"]


@pytest.mark.parametrize("name", [NARROW[0], *slow(*NARROW[1:])])
def test_four_consumers(handle, hopper, monkeypatch, name):
    monkeypatch.setattr(chains, "_prefers_tall", lambda *_: True)
    monkeypatch.setattr(chains, "_split_keys", lambda *_: 0)
    function, arguments = CHAINS[name]
    check(handle, function, *arguments())
    assert 5 * 128 in [x.kernel.threads for x in handle.last_operation.launches]


@pytest.mark.parametrize(
    ("function", "shapes", "consumers"),
    [
        (causal, [(128, 2048, 64)] * 3, 4),
        (attention, [(768, 512, 64)] * 3, 4),
        (attention, [(768, 300, 64)] * 3, 2),
        (attention, [(16, 1024, 64)] * 3, 2),
        (causal, [(128, 2048, 128)] * 3, 2),
        (biased, [(128, 2048, 64)] * 3 + [(2048, 2048)], 2),
    ],
)
def test_four_consumers_need_narrow_products_and_many_rows(function, shapes, consumers):
    kernels = (x.kernel for x in planned(function, *shapes).launches)
    assert next(x for x in kernels if "chain" in x.family).config.tiling.consumers == consumers


def test_masked_rows_and_extreme_scores(handle, hopper):
    q, k, v = heads(8, 300, 32)
    bias = np.zeros((8, 300), BF16)
    bias[0], bias[1, :260], bias[2, 7], bias[3, 290] = -np.inf, -np.inf, np.nan, np.inf
    bias[4, :140], bias[5] = ml_dtypes.finfo(BF16).min, ml_dtypes.finfo(BF16).min
    q[6] *= BF16(2.0**40)
    check(handle, biased, q, k, v, bias)


@pytest.mark.slow
def test_rows_with_no_keys_to_visit(handle, hopper):
    check(handle, causal, *heads(400, 100, 32))


@pytest.mark.slow
def test_nothing_past_the_last_key_or_column_is_read(handle, hopper, resident):
    padded = [np.pad(x, 8, constant_values=np.nan) for x in heads(70, 150, 40, dtype=F16)]
    arrays = [x[8:-8, 8:-8] for x in padded]
    found = gs.fuse(attention)(*map(resident, arrays))
    assert "1 kernel," in str(handle.last_operation)
    wanted = attention(*(x.astype(np.float64) for x in arrays))
    np.testing.assert_allclose(np.asarray(found), wanted, atol=2e-3)


@pytest.mark.parametrize(
    ("depth", "dtype", "target"),
    [(64, np.float32, "sm_90"), (64, F16, "sm_80"), (264, F16, "sm_90")],
)
def test_other_chains_take_ordinary_kernels(depth, dtype, target):
    assert "chain," not in str(planned(attention, *[(512, depth)] * 3, dtype=dtype, target=target))


def test_one_query_shares_its_keys_among_the_multiprocessors():
    plan = planned(attention, (8, 4, 1, 128), *[(8, 1, 2**15, 128)] * 2)
    assert "chain, 128 of 4 x 32768" in str(plan)


LARGE = {
    "causal": (causal, [(2, 1024, 128)] * 3),
    "gradients": (gradients, [(1024, 128)] * 4 + [(1024, 1)] * 2),
    "causal, 64": (causal, [(2, 1024, 64)] * 3),
    "causal, tall": (causal, [(128, 2048, 64)] * 3),
    "logsumexp, tall": (with_logsumexp, [(128, 2048, 64)] * 3),
    "capped, tall": (capped, [(128, 2000, 64)] * 3),
    "matern, tall": (matern, [(2**16, 64), (2**16, 64), (2**16, 64)]),
    "causal, 256": (causal, [(2, 1000, 256)] * 3),
    "gradients, 64": (gradients, [(1024, 64)] * 4 + [(1024, 1)] * 2),
    "gradients, 256": (gradients, [(1024, 256)] * 4 + [(1024, 1)] * 2),
    "capped": (capped, [(2, 1024, 128)] * 3),
    "bias": (biased, [(2, 1000, 128)] * 3 + [(1000, 1000)]),
    "odd bias": (biased, [(2, 1001, 128)] * 3 + [(1001, 1001)]),
    "decoding": (attention, [(8, 4, 1, 128), *[(8, 1, 2**15, 128)] * 2]),
    "rbf": (rbf, [(2**16, 64), (2**16, 64), (2**16, 16)]),
}


@pytest.mark.parametrize("name", [*list(LARGE)[:1], *slow(*list(LARGE)[1:])])
def test_nothing_spills_or_is_serialised(name, tmp_path):
    function, shapes = LARGE[name]
    launches = planned(function, *shapes).launches
    chains = [x for x in launches if x.kernel.family.startswith("chain")]
    assert chains
    for launch in chains:
        assert_assembles(PRINTER.source(launch, "ptx"), "sm_90", tmp_path)
