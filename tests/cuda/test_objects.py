"""A call on CUDA tensors writes in place to the tensors of its objects."""

from types import SimpleNamespace

import pytest
import torch

import gemmsmith as gs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("moves", [False, True])
def test_a_cache_whose_counter_starts_on_the_host(moves):
    def step(x, cache):
        if moves:
            cache.length = cache.length.to(x.device)
        places = torch.arange(len(x), device=x.device) + cache.length
        cache.length.add_(len(x))
        return cache.rows.index_copy_(0, places, x * 2).sum(0)

    ours, theirs = (
        SimpleNamespace(rows=torch.zeros(8, 16, device="cuda"), length=torch.tensor(0))
        for _ in range(2)
    )
    fused, rows, first = gs.fuse(step), ours.rows, ours.length
    for count in (3, 1, 1):
        x = torch.randint(9, (count, 16), device="cuda").float()
        assert torch.equal(fused(x, ours), step(x, theirs))
    assert ours.rows is rows and torch.equal(rows, theirs.rows)
    assert ours.length == 5 and ours.length.device == theirs.length.device
    assert first == (0 if moves else 5)
