import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import unwritten
from tests.support import assert_identical, whole_numbers

A, B = whole_numbers(13, 9), whole_numbers(9, 19)


def test_last_operation_follows_every_call():
    with gs.Handle() as handle:
        assert handle.last_operation is None
        for _ in range(3):
            gs.matmul(A, B)
            assert "matmul" in handle.last_operation.name
            gs.gemm(A, B, out=unwritten(13, 19))
            assert "gemm" in handle.last_operation.name


def test_the_reference_provider():
    with gs.Handle(provider="reference") as handle:
        for _ in range(2):
            assert_identical(gs.matmul(A, B), A @ B)
        assert_identical(gs.gemm(A, gs.pack(B), 1, out=unwritten(13, 19)), A @ B + 1)
    assert "reference" in handle.last_operation.name


def test_handles_nest_and_unwind_on_errors():
    with gs.Handle() as outer:
        with pytest.raises(ValueError, match="inner sizes"), gs.Handle() as inner, outer:
            gs.matmul(A, A)
        gs.matmul(A, B)
    gs.gemm(A, B)
    assert inner.last_operation is None
    assert "matmul" in outer.last_operation.name


def test_a_handle_is_local_to_its_thread():
    with gs.Handle() as handle, ThreadPoolExecutor(1) as executor:
        assert_identical(executor.submit(gs.matmul, A, B).result(), A @ B)
    assert handle.last_operation is None


def test_too_little_workspace_writes_nothing():
    chain, x = gs.fuse(lambda x: x @ x @ x), whole_numbers(64, 64)
    out = unwritten(64, 64)
    with gs.Handle(workspace_limit=1000), pytest.raises(gs.WorkspaceError, match="1000") as caught:
        chain(x, out=out)
    assert isinstance(caught.value, MemoryError)
    assert np.isnan(out).all()


def test_a_plans_own_workspace_is_enough():
    chain, x = gs.fuse(lambda x: x @ x @ x), whole_numbers(64, 64)
    with gs.Handle(workspace_limit=chain.plan(x).workspace_bytes):
        assert_identical(chain(x), x @ x @ x)


def test_the_limit_holds_for_real_memory():
    a, b, out = whole_numbers(600, 600), whole_numbers(600, 600, seed=1), unwritten(600, 600)
    with gs.Handle(workspace_limit=100_000):
        gs.matmul(a, b, out=out)
    with gs.Handle(workspace_limit=100_000):
        tracemalloc.start()
        try:
            gs.matmul(a, b, out=out)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 110_000
    assert_identical(out, a @ b)


def test_the_copy_for_an_overlapping_out_counts_as_workspace():
    a = whole_numbers(600, 600)
    before = a.copy()
    with gs.Handle(workspace_limit=100_000), pytest.raises(gs.WorkspaceError):
        gs.matmul(a, a, out=a)
    assert_identical(a, before)
    with gs.Handle() as handle:
        gs.matmul(a, a, out=a)
    assert handle.last_operation.workspace_bytes >= a.nbytes


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("threads", 0, ValueError),
        ("threads", 1.5, TypeError),
        ("threads", True, TypeError),
        ("workspace_limit", -1, ValueError),
        ("workspace_limit", "1 MB", TypeError),
        ("provider", "blas", ValueError),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=name):
        gs.Handle(**{name: value})
