"""Results on the simulator, and on a GPU where there is one, against the reference."""

from contextlib import suppress

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.targets import TARGETS
from gemmsmith.graph.operations import OPERATIONS
from tests.conv.oracles import Geometry
from tests.cuda.families import BF16, E4M3, F16, FAMILIES, HALF_PRODUCTS, check
from tests.graph.checks import applied
from tests.support import assert_identical, normal, slow, whole_numbers

LACKING = ("sin", "cos", "tan", "fmod", "remainder", "floor_divide")
GELU_ERROR = {np.float32: 1e-6, np.float64: 1e-15}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(handle, family):
    check(*FAMILIES[family])


@pytest.mark.parametrize("family", [*HALF_PRODUCTS, "float8", "scan of float16"])
def test_the_families_that_differ_on_ampere(handle, ampere, family):
    check(*FAMILIES[family])
    assert handle.last_operation.name.endswith("sm_80")


@pytest.mark.parametrize("handle", ["cuda-sim"], indirect=True)
@pytest.mark.parametrize("family", ["float8", "epilogue", "scan of float16"])
def test_the_code_of_a_later_target(handle, retarget, family):
    retarget(TARGETS["sm_120"])
    check(*FAMILIES[family])
    assert handle.last_operation.name.endswith("sm_120")


@pytest.mark.parametrize("handle", ["cuda-sim"], indirect=True)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("size", [56, 136])
def test_the_float16_main_loop_has_no_bank_conflicts(handle, ampere, orders, size):
    a, b = (whole_numbers(size, size, dtype=F16, seed=i).copy(x) for i, x in enumerate(orders))
    assert_identical(gs.matmul(a, b), a @ b)
    assert "simulated, with 0 bank conflicts" in str(handle.last_operation)
    assert str(handle.last_operation).count("asynchronous, cyclic, 16 bytes") == 2


@pytest.mark.parametrize(
    ("start", "load"),
    [
        (8, "asynchronous, cyclic, 16"),
        (4, "asynchronous, cyclic, 8"),
        (2, "asynchronous, cyclic, 4"),
        (1, "plain"),
    ],
)
def test_loads_follow_the_real_alignment(handle, ampere, resident, start, load):
    a, b = whole_numbers(17, 64, dtype=F16)[:, start : start + 35], whole_numbers(35, 9, dtype=F16)
    assert_identical(np.asarray(gs.matmul(resident(a), b)), a @ b)
    assert f"loads A  {load}" in str(handle.last_operation)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 65, 33), (65, 1, 3), (3, 2, 0), (0, 3, 3)])
@pytest.mark.parametrize("dtype", [F16, np.int8])
def test_edges(handle, shape, dtype):
    m, n, k = shape
    check(
        lambda a, b: a @ b + 1, whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    )


def test_strides_and_out(handle):
    a, b = whole_numbers(20, 30)[::-1, ::2], gs.pack(whole_numbers(15, 15))
    wanted, whole = a @ b.unpack(), np.full((20, 30), np.nan, np.float32)
    gs.matmul(a, b, out=whole[:, ::-2])
    assert_identical(whole[:, ::-2], wanted)
    assert np.isnan(whole[:, ::2]).all()
    assert_identical(gs.matmul(a, b, out=a), wanted)


def test_nan_stays_in_its_row(handle):
    a, b = whole_numbers(5, 40, dtype=BF16)[:, :37], whole_numbers(37, 8, dtype=BF16)
    a.base[:, 37:], a[2, 36] = np.nan, np.nan
    assert np.isnan(gs.matmul(a, b).astype("f4")).all(axis=1).tolist() == [0, 0, 1, 0, 0]


def test_quantised_operands(handle):
    codes = whole_numbers(41, 7, dtype=np.int8)
    weights = gs.Quantized(codes, [[1.0] * 7, [0.5] * 7], format="int4", block=(32, 1))
    check(np.matmul, whole_numbers(3, 41), weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations(handle, dtype):
    def activations(x):
        return gs.gelu(x), gs.silu(x), np.tanh(x), np.log(abs(x)), np.sqrt(x * x + 1) / x

    x = normal(9, 11, dtype=dtype)
    for found, wanted in zip(
        gs.fuse(activations)(x), gs.fuse(activations).reference(x), strict=True
    ):
        np.testing.assert_allclose(
            found, wanted, rtol=8 * np.finfo(dtype).eps, atol=GELU_ERROR[dtype]
        )


def test_tf32_trades_accuracy_by_name(handle):
    a, b = normal(16, 64), normal(64, 8)
    exact = a.astype(np.float64) @ b
    plain, x3, x1 = (
        abs(gs.matmul(a, b, algorithm=x) - exact).max() for x in (None, "tf32x3", "tf32")
    )
    assert max(plain, x3) < 5e-5 < 1e-3 < x1 < 3e-2


def test_a_list_with_its_own_scales(handle):
    shapes = [(70, 24, 16), (3, 8, 48), (20, 72, 32)]
    a, b = ([whole_numbers(*shape[i : i + 2], dtype=F16) for shape in shapes] for i in (0, 1))
    found = gs.fuse(lambda a, b, scale: (a @ b) * scale).grouped(a, b, [2.0, 3.0, -1.0])
    for result, x, y, scale in zip(found, a, b, [2, 3, -1], strict=True):
        assert_identical(result, (x @ y) * scale)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_convolution_and_its_gradients(handle, layout):
    Geometry((2, 4, 6, 5), (6, 2, 3, 2), {"padding": 1, "stride": (1, 2), "groups": 2}).check(
        layout, F16
    )
    Geometry((1, 3, 9), (3, 1, 3), {"groups": 3, "dilation": 2}).check(layout)


@pytest.mark.parametrize("dtype", ["f4", "f2", "i4", *slow("f8", "i1", "u2", "i8", "?")])
@pytest.mark.sweep(3)
def test_every_element_wise_operation_agrees_with_the_cpu(handle, dtype):
    x, y = ((10 * normal(3, 6, seed=seed)).astype(np.int8).astype(dtype) for seed in range(2))
    if x.dtype.kind == "f":
        x, y[0] = x / 7, [np.nan, np.inf, -np.inf, 0, -0.0, 1e-7]

    places = {}

    def everything(x, y):
        results = [x.astype(other) for other in ("i1", "i8", "f8", BF16, E4M3, "?")]
        for operation in OPERATIONS.values():
            with suppress(TypeError):  # NumPy has no loop for this dtype, or it cannot be fused
                result = applied(operation, y, x)
                if operation.name not in LACKING or result.dtype.kind != "f":
                    results.append(result)
                    places[operation.name] = len(results) - 1
        return results

    fused = gs.fuse(everything)
    with gs.Handle():
        wanted = fused(x, y)
    assert len(wanted) > 50
    for place, (found, other) in enumerate(zip(fused(x, y), wanted, strict=True)):
        assert found.dtype == other.dtype
        atol = GELU_ERROR[np.float32] * (place == places["gelu_tanh"])  # the CPU's bound
        np.testing.assert_allclose(found.astype("f8"), other.astype("f8"), 1e-6, atol)
