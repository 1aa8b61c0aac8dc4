"""What is planned for an H100. None of these kernels is run."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.kernels import lift
from tests.cuda.families import BF16


def planned(m, n, k, function=lambda x, w: x @ w.T):
    return gs.fuse(function).plan(np.empty((m, k), BF16), np.empty((n, k), BF16), target="sm_90")


def test_sizes_with_one_tiling_share_their_code():
    shapes = [(8192, 8192, 8192), (4096, 4096, 4096), (2048, 14336, 4096), (4090, 4040, 6400)]
    plans = [planned(*shape).launches[0] for shape in shapes]
    assert len({plan.kernel.config.tiling for plan in plans}) == 1
    assert len({lift(x.config, len(x.maps), len(own))[0] for x, own in plans}) == 1


def test_a_plan_shows_its_cluster_its_fallback_and_its_rivals():
    shown = str(planned(8192, 8192, 8192))
    assert "cluster  2 x 1 preferred; fallback 1 x 1" in shown
    assert "128 x 256" in shown
    assert "ping-pong" in shown


def test_a_short_k_hides_its_epilogue():
    plan = planned(16384, 3072, 768, lambda x, w: gs.gelu(x @ w.T, "tanh"))
    assert plan.launches[0].kernel.config.tiling.is_pingpong


@pytest.mark.parametrize("shape", [(1, 4096, 4096), (128, 128, 1 << 18), (1024, 1024, 1024)])
def test_a_small_result_still_fills_the_device(shape):
    assert 96 <= planned(*shape).launches[0].kernel.blocks <= 132


@pytest.mark.parametrize(
    ("shape", "is_split"), [((128, 128, 1 << 18), True), ((4096, 4096, 1 << 14), False)]
)
def test_k_is_split_only_where_the_result_is_too_small(shape, is_split):
    assert len(planned(*shape).launches) == 1 + is_split
