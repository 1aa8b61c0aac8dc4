"""Launching through the driver, which here is a fake one."""

import gc
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from cuda.bindings.driver import CUresult, CUstream

import gemmsmith as gs
from gemmsmith.cuda import dlpack, driver
from tests.cuda.families import FAMILIES
from tests.support import assert_identical, whole_numbers

A, B = whole_numbers(20, 24, dtype=np.float16), whole_numbers(24, 24, dtype=np.float16)


class ByDLPack:
    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream)


def test_arrays_stay_on_their_device(fake):
    result = gs.matmul(fake.array(A, 1), fake.array(B, 1))
    assert result.__dlpack_device__() == (2, 1)
    assert result.__cuda_array_interface__["shape"] == (20, 24)
    assert_identical(np.asarray(gs.relu(result)), np.maximum(A @ B, 0))
    assert ".target sm_120" in fake.called("cuLaunchKernel")[-1][0][1]
    assert not fake.contexts


def test_numpy_arrays_go_there_and_back(fake):
    with gs.Handle(device="cuda:0") as handle:
        assert_identical(gs.matmul(A, B), A @ B)
    assert handle.last_operation.name == "matmul on sm_80"
    gc.collect()
    assert len(fake.called("cuMemFreeAsync")) == len(fake.called("cuMemAllocAsync"))


@pytest.mark.parametrize(
    "stream",
    [
        77,
        CUstream(77),
        SimpleNamespace(cuda_stream=77),
        SimpleNamespace(__cuda_stream__=lambda: (0, 77)),
    ],
)
def test_work_goes_to_the_handles_stream_after_the_producers(fake, stream):
    a, b = fake.array(A, stream=55), fake.array(B, stream=77)
    with gs.Handle(stream=stream):
        result = gs.matmul(a, b)
    assert fake.called("cuLaunchKernel")[-1][8] == result.__cuda_array_interface__["stream"] == 77
    ((event, recorded),), (waited,) = fake.called("cuEventRecord"), fake.called("cuStreamWaitEvent")
    assert (recorded, waited) == (55, [77, event, 0])


def test_dlpack_carries_bfloat16(fake):
    narrow = ByDLPack(gs.fuse(lambda x: x.astype(ml_dtypes.bfloat16))(fake.array(B)))
    with gs.Handle(stream=9):
        result = gs.matmul(narrow, narrow)
    assert narrow.streams == [9, 9]
    assert_identical(np.asarray(result), (B @ B).astype(ml_dtypes.bfloat16))
    gc.collect()
    assert not dlpack._exported


@pytest.mark.parametrize(
    "name", ["bool", "int8", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_capsules_are_as_pytorchs(name):
    tensor = torch.zeros(3, 4, dtype=getattr(torch, name)).T[1:]
    read = dlpack.read(tensor.__dlpack__())
    assert (read.address, read.shape, read.dtype.name) == (tensor.data_ptr(), (3, 3), name)
    back = torch.from_dlpack(dlpack.export(read, (1, 0), tensor))
    assert (back.data_ptr(), back.stride(), back.dtype) == (read.address, (1, 4), tensor.dtype)
    del back
    assert not dlpack._exported


def test_alpha_and_beta_from_the_host_or_the_device(fake):
    a, b, c = fake.array(A), fake.array(B), fake.array(A)
    two, zero = (fake.array(np.float32(x)) for x in (2, 0))
    assert_identical(np.asarray(gs.gemm(a, b, c, alpha=two, beta=3)), 2 * (A @ B) + 3 * A)
    assert_identical(
        np.asarray(gs.gemm(a, b, fake.array(A * np.nan), alpha=-1, beta=zero)), -(A @ B)
    )


def test_out_may_be_an_operand(fake):
    a, b, c = fake.array(A), fake.array(B), fake.array(A)
    assert gs.gemm(a, b, c, out=c) is c
    assert not fake.called("cuMemcpyDtoDAsync")
    gs.matmul(a, b, out=a)
    assert_identical(a.get(), A @ B)
    assert_identical(c.get(), A @ B + A)


def test_ends_on_the_device_are_checked(fake):
    x = fake.array(np.ones(6, np.float32))
    assert np.asarray(gs.segment_sum(x, ends=fake.array([2, 6]))).tolist() == [2, 4]
    with pytest.raises(ValueError, match=r"ends\[1\] is 7"):
        gs.segment_sum(x, ends=fake.array([2, 7]))


def test_a_list_is_one_launch(fake):
    a, b = [fake.array(A[:rows]) for rows in (3, 20, 7)], [fake.array(B)] * 3
    gs.grouped_matmul(a, b)
    fake.calls.clear()
    assert_identical(np.asarray(gs.grouped_matmul(a, b)[2]), A[:7] @ B)
    assert len(fake.called("cuLaunchKernel")) == 1


@pytest.mark.parametrize("family", ["int8", "tf32", "float64", "convolution", "scan of float16"])
def test_a_family_checks_itself_once(fake, family):
    function, *arrays = FAMILIES[family]
    counts = []
    with gs.Handle(device="cuda") as handle:
        for _ in range(2):
            fake.calls.clear()
            gs.fuse(function)(*arrays)
            counts.append(len(fake.called("cuLaunchKernel")))
    assert counts[0] > counts[1] == len(handle.last_operation.kernels)


def test_a_family_that_fails_its_check_writes_nothing(fake):
    fake.tamper = lambda ptx: ptx.replace("f32.f16.f16.f32", "f32.bf16.bf16.f32")
    out = fake.array(A)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"mma.* gives wrong results on cuda:0"):
            gs.matmul(fake.array(A), fake.array(B), out=out)
    assert_identical(out.get(), A)


def test_mistakes(fake):
    a = fake.array(A)
    with pytest.raises(ValueError, match="one device, not cuda:0 and cuda:1"):
        gs.matmul(a, fake.array(B, 1))
    with gs.Handle(device="cpu"), pytest.raises(ValueError, match="one device, not cpu and cuda:0"):
        gs.matmul(a, B)
    with pytest.raises(ValueError, match="no device cuda:2"):
        gs.Handle(device="cuda:2")
    with pytest.raises(TypeError, match="is on a GPU"):
        gs.pack(a)
    a.__cuda_array_interface__["data"] = (a.__cuda_array_interface__["data"][0], True)
    with pytest.raises(ValueError, match="read-only"):
        gs.matmul(A, B, out=a)
    fake.failures["cuMemAllocAsync"] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(MemoryError, match="cuMemAllocAsync failed with CUDA_ERROR_OUT_OF_MEMORY"):
        gs.matmul(a, B)
    assert not fake.contexts


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        (None, "pip install cuda-bindings"),
        (SimpleNamespace(cuInit=lambda flags: (CUresult.CUDA_ERROR_NO_DEVICE,)), "display driver"),
    ],
)
def test_without_a_driver_the_error_says_what_to_install(monkeypatch, module, advice):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", module)
    monkeypatch.setattr(driver, "bindings", driver.bindings.__wrapped__)
    driver.gpu.cache_clear()
    with pytest.raises(RuntimeError, match=advice):
        gs.Handle(device="cuda")
