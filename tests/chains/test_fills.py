"""Masks that fill with a finite number skip tiles too, and change no row that needs them."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.kernel.chains import ChainProblem
from tests.chains.test_pytorch import check, normal, with_gradients
from tests.support import slow

LENGTH = 520
LEAST = torch.finfo(torch.float32).min


def filled(q, k, v, is_seen, fill=-1e9):
    return (q @ k.mT).masked_fill(~is_seen, fill).softmax(-1) @ v


def filled_and_scaled(q, k, v, is_seen):
    return ((q @ k.mT).masked_fill(~is_seen, -1e4) / 4).softmax(-1) @ v


def added(q, k, v, is_seen):
    return (q @ k.mT + (1 - is_seen.to(q.dtype)) * torch.finfo(q.dtype).min).softmax(-1) @ v


def by_matrix(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def causal_and_padded(q, k, v, padding):
    """As in GPT-2, where a row of padding attends to the future."""
    place = torch.arange(q.shape[-2], device=q.device)
    scores = torch.where(place[:, None] >= place, q @ k.mT, torch.finfo(q.dtype).min)
    return (scores + padding).softmax(-1) @ v


def seen(padding, length=LENGTH):
    """Causal, but for the first keys. So the first rows see nothing."""
    place = torch.arange(length)
    return (place[:, None] >= place) & (place >= padding)


def heads(dtype=torch.float32, length=LENGTH):
    return [normal(4, length, 16, dtype=dtype, seed=i) for i in range(3)]


CASES = {
    filled: lambda x: x,
    filled_and_scaled: lambda x: x,
    added: lambda x: x,
    by_matrix: lambda x: torch.where(x, 0.5, LEAST),
    F.scaled_dot_product_attention: lambda x: torch.where(x, 0, -math.inf),
    causal_and_padded: lambda x: torch.where(x[-1], 0, LEAST),
}


def chains_of(handle):
    steps = handle.last_operation.schedule.steps
    return [step.work for step in steps if isinstance(step.work, ChainProblem)]


@pytest.mark.parametrize("function", [filled, *slow(*list(CASES)[1:])])
def test_rows_that_see_nothing_get_what_pytorch_gives(function):
    mask = CASES[function](seen(padding=70))
    with gs.Handle() as handle:
        found = with_gradients(gs.fuse(function), heads(), [mask])
    assert [bool(x.ranges) for x in chains_of(handle)] == [True, True]
    torch.testing.assert_close(found, with_gradients(function, heads(), [mask]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("function", [by_matrix, *slow(filled, filled_and_scaled, added)])
def test_hidden_tiles_are_not_read(function):
    mask = CASES[function](seen(padding=0) & (torch.arange(LENGTH) < 256))
    wanted, (q, k, v) = check(function, heads(), [mask]), heads()
    k[:, 256:] = v[:, 256:] = math.nan
    assert all(map(torch.equal, with_gradients(gs.fuse(function), [q, k, v], [mask]), wanted))


def test_a_fill_counts_in_a_row_whose_scores_are_as_low():
    (q, k, v), mask = heads(), seen(padding=0)
    k[..., 0], q[1, 100], q[2, 300] = 1, 0, 0
    q[1, 100, 0], q[2, 300, 0] = -1e9, -3e9
    found = gs.fuse(filled)(q, k, v, mask)
    torch.testing.assert_close(found, filled(q, k, v, mask))
    torch.testing.assert_close(found[2, 300], v[2, 301:].mean(0))


@pytest.mark.parametrize(
    "scores",
    [
        lambda s, is_seen: np.where(is_seen, s, -100),
        lambda s, is_seen: s + np.where(is_seen, np.float32(0), -1e9),
        lambda s, is_seen: np.where(is_seen, s, -1e9) * -1e-9,
        lambda s, is_seen: np.tanh(np.where(is_seen, s, -1e9)),
        lambda s, is_seen: np.where(is_seen, s, -1e9) + s,
    ],
)
def test_what_a_score_could_outweigh_skips_nothing(scores):
    def function(q, k, v, is_seen):
        return np.exp((s := scores(q @ k.mT, is_seen)) - gs.logsumexp(s, -1, keepdims=True)) @ v

    plan = str(gs.fuse(function).plan(*(x.numpy() for x in (*heads(), seen(padding=0)))))
    assert plan.count(": chain,") == 1 and "skips" not in plan


@pytest.mark.slow
def test_other_lengths_follow_from_the_first_plan():
    fused = gs.fuse(causal_and_padded)
    for length in (520, 530, 577, 700, 520):
        arguments = *heads(length=length), torch.where(seen(9, length)[-1], 0, LEAST)
        torch.testing.assert_close(fused(*arguments), causal_and_padded(*arguments))
