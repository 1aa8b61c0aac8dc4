"""Launching through the driver, which here is a fake one."""

import gc
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from cuda.bindings.driver import CUresult, CUstream

import gemmsmith as gs
from gemmsmith.cuda.runtime import bindings, driver
from gemmsmith.operands.gpu import dlpack
from gemmsmith.operands.gpu.arrays import DeviceArray
from tests.cuda.families import FAMILIES, check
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
    assert ".target sm_120" in fake.launched[-1][0]
    assert not fake.contexts


def test_sizes_that_take_turns_with_one_kernel_keep_their_own_parameters(fake):
    fused, b = gs.fuse(lambda a, b: a @ b), whole_numbers(64, 64, dtype=np.float16)
    for seed, rows in enumerate((72, 80) * 6):
        a = whole_numbers(rows, 64, dtype=np.float16, seed=seed)
        assert_identical(np.asarray(fused(fake.array(a, 2), fake.array(b, 2))), a @ b)
    assert len({ptx for ptx, _ in fake.launched[-2:]}) == 1
    assert len({start for _, _, start, _ in fake.called("cuLaunchKernelEx")[-2:]}) == 2


def test_a_counter_on_the_host_is_written_by_a_call_on_a_device(fake):
    @gs.fuse
    def step(a, state):
        state.count += 2
        return a * state.count

    state, a = SimpleNamespace(count=np.ones((), np.float16)), fake.array(A)
    assert_identical(np.asarray([step(a, state), step(a, state)]), np.stack([3 * A, 5 * A]))
    assert type(state.count) is np.ndarray and state.count == 5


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
    assert fake.launched[-1][1] == result.__cuda_array_interface__["stream"] == 77
    ((event, recorded),), (waited,) = fake.called("cuEventRecord"), fake.called("cuStreamWaitEvent")
    assert (recorded, waited) == (55, [77, event, 0])


def test_a_handle_and_its_results_keep_its_stream_alive(fake):
    class Stream:
        cuda_stream = 77

    handle, a = gs.Handle(stream=(stream := Stream())), fake.array(B)
    alive = weakref.ref(stream)
    del stream
    with handle:
        result = gs.relu(a)
    del handle
    gc.collect()
    assert alive()
    del result
    gc.collect()
    assert fake.called("cuMemFreeAsync")[-1][1] == 77


def test_tensor_maps_follow_the_addresses(fake):
    operands = [whole_numbers(64, 64, dtype=np.float16, seed=seed) for seed in range(3)]
    arrays = [fake.array(x, 2) for x in operands]
    for i, j in ((0, 1), (0, 1), (0, 2), (1, 0)):
        assert_identical(np.asarray(gs.matmul(arrays[i], arrays[j])), operands[i] @ operands[j])
        encoded = len(fake.called("cuTensorMapEncodeTiled"))
    assert "wgmma" in fake.launched[-1][0]
    assert encoded <= 5
    assert not fake.contexts


def test_a_cluster_is_launched_as_one(fake):
    function, *arrays = FAMILIES["whole rows"]
    with gs.Handle(device="cuda:2"):
        check(function, *arrays)
    assert len(fake.launched) == 1
    assert fake.called("cuLaunchKernelEx")[0][0].attrs[0].value.clusterDim.x > 1


def test_dlpack_carries_bfloat16(fake):
    narrow = ByDLPack(gs.fuse(lambda x: x.astype(ml_dtypes.bfloat16))(fake.array(B)))
    with gs.Handle(stream=9):
        result = gs.matmul(narrow, narrow)
    assert narrow.streams == [1, 1]
    assert fake.called("cuStreamWaitEvent")[-1][0] == 9
    assert_identical(np.asarray(result), (B @ B).astype(ml_dtypes.bfloat16))
    del narrow, result
    gc.collect()
    assert len(fake.called("cuMemFreeAsync")) == len(fake.called("cuMemAllocAsync"))


@pytest.mark.parametrize("version", [None, (1, 0)])
@pytest.mark.parametrize(
    "name", ["bool", "int8", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"]
)
def test_capsules_are_as_pytorchs(name, version):
    tensor = torch.zeros(3, 4, dtype=getattr(torch, name)).T[1:]
    read = dlpack.read(tensor.__dlpack__(max_version=version))
    assert (read.address, read.shape, read.dtype.name) == (tensor.data_ptr(), (3, 3), name)
    array = DeviceArray(None, *read[:4], 0, tensor)
    back = torch.from_dlpack(dlpack.export(array.shadow, read.dtype, (1, 0), version, False))
    assert (back.data_ptr(), back.stride(), back.dtype) == (read.address, (1, 4), tensor.dtype)


def test_dlpack_honours_copy_and_device(fake):
    result = gs.relu(fake.array(A))
    assert_identical(np.from_dlpack(result, device="cpu"), np.maximum(A, 0))
    assert dlpack.read(result.__dlpack__(copy=False)).address == result.address
    assert dlpack.read(result.__dlpack__(copy=True)).address != result.address
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError, match="cannot go to"):
            result.__dlpack__(**options)


def test_dropping_a_capsule_keeps_a_pending_exception(fake):
    with pytest.raises(ZeroDivisionError):
        print(gs.relu(fake.array(A)).__dlpack__(), 1 / 0)
    gc.collect()
    assert len(fake.called("cuMemFreeAsync")) == len(fake.called("cuMemAllocAsync"))


def test_an_array_that_dlpack_calls_read_only_is_not_written(fake):
    frozen = replace(gs.relu(fake.array(A)), is_writable=False)
    methods = {name: getattr(frozen, name) for name in ("__dlpack__", "__dlpack_device__")}
    with pytest.raises(ValueError, match="read-only"):
        gs.matmul(fake.array(A), fake.array(B), out=type("Other", (), methods)())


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


def test_a_call_neither_copies_nor_waits(fake):
    x, w, ends = fake.array(A), fake.array(np.stack([B, 2 * B])), fake.array([5, 20])
    experts = gs.fuse(lambda x, w, e: gs.per_group(w[:, 0], e) * gs.grouped_matmul(x, w, ends=e))
    for _ in range(2):
        fake.calls.clear()
        experts(x, w, ends), gs.segment_sum(x, 0, ends=ends), gs.gemm(x, w, x, alpha=2.5, beta=3)
        result = gs.grouped_matmul(x, w, ends=[8, 20])
    assert not [name for name, *_ in fake.calls if "Memcpy" in name or "Synchronize" in name]
    assert len(fake.called("cuLaunchKernel")) == 1  # to write the host's ends, but not alpha
    assert_identical(np.asarray(result), np.concatenate([A[:8] @ B, 2 * A[8:] @ B]))


@pytest.mark.parametrize("ends", [[-9, 4], [15, 3], [2**40, 2**62], [4, -(2**63)], [3, 11]])
def test_no_ends_on_the_device_lead_a_kernel_out_of_its_arrays(fake, ends):
    x, w, unchecked = fake.array(A), fake.array(np.stack([B, B])), fake.array(ends)
    rows = np.asarray(gs.grouped_matmul(x, w, ends=unchecked))
    assert ((rows == A @ B).all(1) | (rows == 0).all(1)).all()
    by_depth = gs.grouped_matmul(fake.array(A.T), x, ends=unchecked)
    sums = [gs.cumsum(x, 0, ends=unchecked, reverse=flag) for flag in (False, True)]
    assert np.isfinite(by_depth).all()
    assert [x.shape for x in (*sums, gs.segment_sum(x, 0, ends=unchecked))] == [A.shape] * 2 + [
        (2, 24)
    ]


def test_rows_past_the_last_end_on_the_device_are_zeros(fake):
    result = gs.grouped_matmul(
        fake.array(A), fake.array(np.stack([B, B])), ends=fake.array([3, 11])
    )
    assert_identical(np.asarray(result), np.concatenate([A[:11] @ B, 0 * abs(A[11:])]))


def test_ends_that_set_a_shape_are_read(fake):
    values = fake.array(np.array([1, 2], np.float32))
    for ends, wanted in (([1, 3], [1, 2, 2]), ([1, 2], [1, 2])):
        assert np.asarray(gs.per_group(values, fake.array(ends))).tolist() == wanted


def test_only_our_own_operands_and_numbers_join_from_the_host(fake):
    a = fake.array(A)
    for call in (lambda: gs.matmul(a, B), lambda: gs.matmul(a, fake.array(B), out=A.copy())):
        with pytest.raises(ValueError, match=r"not cpu and cuda:0: .*of shape \(2., 24\)"):
            call()
    assert_identical(np.asarray(gs.gemm(a, gs.pack(B), alpha=np.float16(2))), 2 * A @ B)
    with gs.Handle(device="cuda"):
        assert_identical(np.asarray(gs.matmul(a, B)), A @ B)


def test_a_large_upload_is_captured_by_value(fake):
    packed = gs.pack(weights := whole_numbers(24, 400, dtype=np.float16))
    fake.capturing.add(5)
    with gs.Handle(stream=5):
        result = gs.matmul(fake.array(A), packed)
    assert not fake.called("cuMemcpyHtoDAsync")
    assert_identical(np.asarray(result), A @ weights)


def test_a_list_is_one_launch(fake):
    a, b = [fake.array(A[:rows]) for rows in (3, 20, 7)], [fake.array(B)] * 3
    gs.grouped_matmul(a, b)
    fake.launched.clear()
    assert_identical(np.asarray(gs.grouped_matmul(a, b)[2]), A[:7] @ B)
    assert len(fake.launched) == 1


@pytest.mark.parametrize("family", ["int8", "tf32", "float64", "convolution", "scan of float16"])
def test_a_family_checks_itself_once(fake, family):
    function, *arrays = FAMILIES[family]
    counts = []
    with gs.Handle(device="cuda") as handle:
        for _ in range(2):
            fake.calls.clear()
            gs.fuse(function)(*arrays)
            counts.append(len(fake.called("cuLaunchKernelEx")))
    assert counts[0] > counts[1] == len(handle.last_operation.launches)


def test_a_family_that_fails_its_check_writes_nothing(fake):
    fake.tamper = lambda ptx: ptx.replace("f32.f16.f16.f32", "f32.bf16.bf16.f32")
    out = fake.array(A)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"mma.* gives wrong results on cuda:0"):
            gs.matmul(fake.array(A), fake.array(B), out=out)
    assert_identical(out.get(), A)


def test_one_kernel_takes_several_sizes_of_shared_memory(fake):
    keys = np.arange(40)[::-1]
    with gs.Handle(device="cuda:2"):
        for dtype in (np.uint8, np.uint16):
            order = gs.fuse(lambda x: np.argsort(x, kind="stable"))(keys.astype(dtype))
            assert_identical(order, keys)


def test_mistakes(fake):
    a = fake.array(A)
    with pytest.raises(ValueError, match="one device, not cuda:0 and cuda:1"):
        gs.matmul(a, fake.array(B, 1))
    with gs.Handle(device="cpu"), pytest.raises(ValueError, match="one device, not cpu and cuda:0"):
        gs.matmul(a, B)
    with pytest.raises(ValueError, match="no device cuda:3"):
        gs.Handle(device="cuda:3")
    with pytest.raises(ValueError, match="one device, not cuda:0 and cuda:1"):
        gs.matmul(a, gs.pack(fake.array(B, 1)))
    a.__cuda_array_interface__["data"] = (a.__cuda_array_interface__["data"][0], True)
    with pytest.raises(ValueError, match="read-only"):
        gs.matmul(fake.array(A), fake.array(B), out=a)
    fake.failures["cuMemAllocAsync"] = CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(MemoryError, match="cuMemAllocAsync failed with CUDA_ERROR_OUT_OF_MEMORY"):
        gs.matmul(a, fake.array(B))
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
    monkeypatch.setattr(bindings, "driver", bindings.driver.__wrapped__)
    driver.gpu.cache_clear()
    with pytest.raises(RuntimeError, match=advice):
        gs.Handle(device="cuda")
