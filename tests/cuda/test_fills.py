"""A chain that skips finite fills, and its second launch."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.cuda.plan import chains
from gemmsmith.schedule.chains import masks
from tests.cuda.chains import biased, distances, heads, scores, softmax, times
from tests.cuda.families import BF16
from tests.cuda.test_assembly import assert_assembles
from tests.cuda.test_chains import check, planned


def padded(q, k, v):
    """The first three rows see nothing."""
    is_seen = (distances(q, k) >= 0) & (np.arange(k.shape[-2]) > 2)
    return times(softmax(np.where(is_seen, scores(q, k), -(2.0**30))), v)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(chains, "_WORTH_REPEATING", 1)
    monkeypatch.setattr(masks, "_WORTH_A_KERNEL", 1)


def test_only_the_rows_that_see_nothing_read_every_key(handle, hopper, small):
    q, k, v = heads(300, 300, 32)
    check(handle, padded, q, k, v)
    v[-1] = np.nan
    is_spoilt = np.isnan(np.asarray(gs.fuse(padded)(q, k, v)).astype(np.float32)).any(1)
    assert is_spoilt[:3].all() and not is_spoilt[128:256].any()


@pytest.mark.slow
def test_a_matrix_of_least_values(handle, hopper, small):
    q, k, v = heads(200, 264, 16, [4])
    bias = np.where(distances(q, k) >= 70, 0, ml_dtypes.finfo(BF16).min).astype(BF16)
    check(handle, biased, q, k, v, bias)
    assert "second launch" in str(handle.last_operation)
    v[:, -1] = np.nan
    assert not np.isnan(np.asarray(gs.fuse(biased)(q, k, v, bias))[:, 128:].astype("f4")).any()


def test_both_launches_share_one_kernel(tmp_path):
    launches = planned(padded, *[(32, 2048, 128)] * 3).launches
    assert len(launches) > 2
    first, second = (PRINTER.source(x, "ptx") for x in (launches[0], launches[-1]))
    assert first == second
    assert_assembles(first, "sm_90", tmp_path)
