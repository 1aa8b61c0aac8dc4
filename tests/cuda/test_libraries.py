"""CuPy's and JAX's arrays on a GPU, and ours as other libraries see them."""

import gc
import os
import weakref

import numpy as np
import pytest
import torch

import gemmsmith as gs
from tests.conv.oracles import channels_last
from tests.support import assert_identical, whole_numbers

pytestmark = pytest.mark.gpu

A = whole_numbers(136, 136, dtype=np.float16)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax.numpy")


def delay(stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(200_000_000)


def test_cupy_gets_its_own_arrays_from_its_own_pool(cupy):
    a, pool = cupy.asarray(A), cupy.get_default_memory_pool()
    before = pool.used_bytes()
    result = gs.matmul(a, a.T)
    assert type(result) is cupy.ndarray
    assert pool.used_bytes() - before >= result.nbytes
    assert_identical(result.get(), A @ A.T)


def test_work_follows_cupys_current_stream(cupy):
    a = cupy.asarray(A)
    gs.matmul(a * 2, a)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        delay(side)
        result = gs.matmul(a * 2, a)
        assert cupy.cuda.Stream.null.done
        assert_identical(result.get(), 2 * A @ A)


def test_a_handle_keeps_cupys_stream(cupy):
    a, side = cupy.asarray(A), cupy.cuda.Stream(non_blocking=True)
    handle, alive = gs.Handle(stream=side), weakref.ref(side)
    del side
    gc.collect()
    with handle:
        result = gs.matmul(a, a)
    assert_identical(result.get(stream=alive()), A @ A)


def test_two_libraries_wait_for_each_other(cupy):
    tensor, a = torch.from_numpy(A).cuda(), cupy.asarray(A)
    gs.matmul(tensor, a * 2)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        delay(side)
        tripled = a * 3
        result = gs.matmul(tensor, tripled)
    assert_identical(result.cpu().numpy(), 3 * A @ A)


def test_jax_gets_its_own_arrays(jnp):
    a = jnp.asarray(A, jnp.bfloat16)
    result = a
    for _ in range(3):
        result = gs.matmul(result * 1, jnp.eye(136, dtype=jnp.bfloat16)[::-1])
    assert type(result) is type(a)
    assert result.devices() == a.devices()
    assert_identical(np.asarray(result), np.asarray(a)[:, ::-1])
    x, w = channels_last(whole_numbers(1, 4, 5, 5)), whole_numbers(3, 4, 2, 2)
    assert_identical(np.asarray(gs.conv(jnp.asarray(x), jnp.asarray(w))), gs.conv(x, w))


def test_a_jax_array_cannot_be_written(jnp):
    a = jnp.asarray(A)
    with pytest.raises(ValueError, match="read-only"):
        gs.matmul(a, a, out=jnp.zeros_like(a))


def test_our_array_goes_to_pytorch_with_or_without_a_copy():
    class Unknown:
        __cuda_array_interface__ = (tensor := torch.from_numpy(A).cuda()).__cuda_array_interface__

    ours = gs.matmul(Unknown(), Unknown())
    shared, copied = torch.from_dlpack(ours), torch.from_dlpack(ours.__dlpack__(copy=True))
    assert shared.data_ptr() == ours.address != copied.data_ptr()
    assert_identical(copied.cpu().numpy(), A @ A)
