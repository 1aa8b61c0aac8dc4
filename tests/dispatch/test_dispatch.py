"""How a handle, tuning and threadpoolctl decide what runs, for every kind of product."""

import re

import numpy as np
import pytest
import threadpoolctl

import gemmsmith as gs
from gemmsmith.dispatch import tuner
from gemmsmith.dispatch.programs import Launcher
from tests import processes
from tests.support import assert_identical, normal, whole_numbers

X, W, ENDS = whole_numbers(120, 120), whole_numbers(3, 120, 120), np.array([50, 50, 120])
CALLS = {
    "lists": lambda: np.stack(gs.grouped_matmul([X.T] * 3, list(W.mT))),
    "rows": lambda: gs.grouped_matmul(X, W.mT, ends=ENDS),
    "depth": lambda: gs.grouped_matmul(X, X.T, ends=ENDS),
    "chain": lambda: np.stack(gs.fuse(lambda x, w: x @ w @ w).grouped([X] * 3, list(W))),
}


def threads_of(plan):
    return int(re.search(r"threads +(\d+)", str(plan))[1])


@pytest.mark.parametrize("kind", CALLS)
def test_the_reference_provider_runs_every_kind(kind):
    with gs.Handle(device="cpu") as native:
        expected = CALLS[kind]()
    with gs.Handle(provider="reference") as reference:
        assert_identical(CALLS[kind](), expected)
    assert reference.last_operation.name.endswith(" on reference")
    assert "reference" not in native.last_operation.name


@pytest.mark.parametrize("kind", CALLS)
def test_the_bytes_that_an_error_asks_for_are_enough(kind):
    expected = CALLS[kind]()
    with gs.Handle(workspace_limit=0), pytest.raises(gs.WorkspaceError) as caught:
        CALLS[kind]()
    needed = int(re.search(r"needs (\d+) bytes", str(caught.value))[1])
    with gs.Handle(workspace_limit=needed) as handle:
        assert_identical(CALLS[kind](), expected)
    assert handle.last_operation.workspace_bytes <= needed


def test_a_plan_says_why_candidates_lost():
    fused = gs.fuse(lambda x, w, ends: gs.grouped_matmul(x, w, ends=ends))
    text = str(fused.plan(X, W, ENDS))
    assert "cut along M into 3 groups" in text
    assert re.search(r"lost +.*: estimated to take", text)
    assert re.search(r"lost +.*: (?!estimated)", text)


@pytest.mark.parametrize("limit", [None, 60_000])
def test_every_plan_that_tuning_tries_gives_the_same_bits(monkeypatch, limit):
    def times(plans, like, handle, arrays):
        for plan in plans:
            results = like.memory.new(like.layouts, None)
            launcher = Launcher(like.backend, like.memory, plan, like.written)
            launcher.launch(like.buffers(arrays, results), handle._streams.host)
            tried.append(results)
        return [1 / place for place, _ in enumerate(plans, 1)]

    monkeypatch.setattr(tuner, "_times", times)
    fused = gs.fuse(lambda x, w: ((y := x @ w).sum(axis=0), y.sum(axis=1)))
    args, tried = (normal(530, 610), normal(610, 301 + bool(limit))), []
    with gs.Handle(threads=2, workspace_limit=limit):
        expected = fused(*args)
        assert "(tuned)" in str(fused.tune(*args))
        for results in [*tried, fused(*args)]:
            for found, wanted in zip(results, expected, strict=True):
                assert_identical(found, wanted)


def test_another_process_remembers_the_tuning(tmp_path):
    setup = """
        f = gs.fuse(lambda x, w, e: gs.relu(gs.grouped_matmul(x, w, ends=e) + 1))
        args = np.ones((200, 64), "f4"), np.ones((2, 64, 96), "f4"), np.array([20, 200])
    """
    last_wins = """
        from gemmsmith.dispatch import tuner
        tuner._times = lambda plans, *_: [1 / n for n, _ in enumerate(plans, 1)]
        assert "(tuned)" not in str(f.plan(*args))
        print(f.tune(*args))
    """
    tuned = processes.run(setup, last_wins, GEMMSMITH_CACHE_DIR=tmp_path)
    assert "(tuned)" in tuned
    assert processes.run(setup, "print(f.plan(*args))", GEMMSMITH_CACHE_DIR=tmp_path) == tuned


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_threadpoolctl_caps_a_handle_until_its_block_ends(limit):
    fused, x = gs.fuse(np.matmul), whole_numbers(400, 400)
    with gs.Handle(threads=4):
        with threadpoolctl.threadpool_limits(limit):
            assert threads_of(fused.plan(x, x)) == limit
            with threadpoolctl.threadpool_limits(1):
                assert threads_of(fused.plan(x, x)) == 1
            assert threads_of(fused.plan(x, x)) == limit
        assert threads_of(fused.plan(x, x)) == 4
