import os
from pathlib import Path

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_identical, whole_numbers

X, W = whole_numbers(60, 40), whole_numbers(40, 50)


@gs.fuse
def layer(x, w):
    return gs.relu(x @ w + 1)


def compiled():
    return set(Path(os.environ["GEMMSMITH_CACHE_DIR"]).rglob("*"))


def test_a_plan_describes_what_then_runs():
    with gs.Handle() as handle:
        plan = layer.plan(X, W)
        assert handle.last_operation is None
        layer(X, W)
    assert str(handle.last_operation) == str(plan)
    for word in (
        "layer",
        "1 kernel",
        "60 x 50 x 40",
        "relu",
        "tile",
        "threads",
        "workspace",
        "lost",
    ):
        assert word in str(plan)


@pytest.mark.parametrize(("target", "mark"), [("avx2", "ymm"), ("avx512", "zmm"), ("neon", "fmla")])
def test_source_for_any_target(target, mark):
    plan = layer.plan(X, gs.pack(W), target=target)
    assert target in plan.name
    assert mark in plan.source("asm")


def test_llvm_source():
    assert "x float>" in layer.plan(X, W).source("llvm")


def test_unknown_targets_and_forms():
    with pytest.raises(ValueError, match="z80"):
        layer.plan(X, W, target="z80")
    with pytest.raises(ValueError, match="ptx"):
        layer.plan(X, W).source("ptx")


def test_new_sizes_and_numbers_compile_nothing():
    def function(x, w, scale, shift):
        return abs(abs(x @ w * scale) - shift) + x.shape[1]

    fused, before = gs.fuse(function), compiled()
    fused.plan(X, W, 2.0, 2.0)
    assert compiled() == before
    fused(X, W, 2.0, 2.0)
    after = compiled()
    assert after > before
    for m, k, n, scale, shift in [
        (61, 41, 53, 0.5, 3),
        (90, 30, 70, 1, 0),
        (75, 55, 64, 0.0, -1.0),
    ]:
        args = whole_numbers(m, k), whole_numbers(k, n), scale, shift
        assert_identical(gs.fuse(function)(*args), function(*args))
    assert compiled() == after


def test_no_temporary_is_as_large_as_the_result():
    fused = gs.fuse(lambda x, w, u, v: gs.gelu(x @ w + u[:, None] * v))
    x, v = np.ones((8000, 64), np.float32), np.ones(8000, np.float32)
    with gs.Handle(threads=2):
        assert fused.plan(x, x.T, v, v).workspace_bytes < 8000 * 8000 // 10
