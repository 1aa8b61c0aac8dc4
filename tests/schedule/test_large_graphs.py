"""Large graphs: their chunks add up, their cost is linear, and they have a limit."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.schedule import slice_pushdown
from gemmsmith.schedule.fusion import chunks, kernels
from tests.graph.checks import assert_like_numpy
from tests.schedule.programs import ANYTHING, Program
from tests.support import assert_identical, shallow_stack, whole_numbers

X, W = whole_numbers(8, 8), np.eye(8, dtype=np.float32)[::-1].copy()

LINKS = {
    "residual": lambda x, w: x @ w - x,
    "scan": lambda x, w: np.cumsum(x, 1),
    "reductions": lambda x, w: x - x.max(),
    "transposes": lambda x, w: x.T,
    "slices": lambda x, w: x[::-1] + x,
    "reshapes": lambda x, w: x.T.reshape(-1).reshape(8, 8),
    "convolution": lambda x, w: gs.conv(x, w[..., None]),
}


def chain(link, x, w, length):
    for _ in range(length):
        x = link(x, w)
    return x @ w


@pytest.mark.parametrize("seed", range(200, 204))
def test_a_graph_can_be_cut_anywhere(seed, monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_NODES", 2 + seed % 4)
    program = Program(seed, ANYTHING, length=8)
    assert_like_numpy(program, *program.arguments)


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_each_kernel_of_a_long_chain_is_chosen_from_a_few_nodes(link, monkeypatch):
    sizes, choose = [], kernels.next_group

    def counting(*arguments):
        group, splits = choose(*arguments)
        sizes.append(len(group.candidates))
        return group, splits

    monkeypatch.setattr(kernels, "next_group", counting)
    with shallow_stack(400):
        gs.fuse(chain).plan(link, X, W, 220)
    assert max(sizes) < 150


def test_slices_pass_down_a_chain_together(monkeypatch):
    made, make = [], slice_pushdown.node
    monkeypatch.setattr(slice_pushdown, "node", lambda *fields: made.append(0) or make(*fields))
    x, link = np.arange(8.0 * 60).reshape(60, 8), lambda x, w: x[1:][::-1] + 1
    assert_identical(gs.fuse(chain)(link, x, W, 50), chain(link, x, W, 50))
    assert len(made) <= 2 * 50


def test_a_cut_does_not_store_the_scores_of_a_search():
    def search(x, w, points, layers):
        return (chain(lambda x, w: x @ w, x, w, layers) @ points.T).argmax(1)

    points = np.broadcast_to(X[0], (1 << 24, 8))
    for layers in range(chunks._MAX_DEPTH - 5, chunks._MAX_DEPTH):
        assert gs.fuse(search).plan(X, W, points, layers).workspace_bytes < 1 << 24


def test_a_chain_beyond_the_limit_is_refused_before_any_kernel_is_chosen(monkeypatch):
    monkeypatch.setattr(kernels, "next_group", None)
    with pytest.raises(gs.FusionError, match="chain of more than 4,096 products"):
        gs.fuse(chain)(lambda x, w: x @ w, X, W, 4096)
