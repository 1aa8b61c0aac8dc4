"""The simulator on PTX that nvcc made from CuTe, so that it cannot just share our own mistakes.

It is slow, so only `make cute` runs it.
"""

import subprocess
from importlib.metadata import files
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from gemmsmith.cuda.launches import Launch
from gemmsmith.cuda.simulator import Simulator
from gemmsmith.cuda.targets import TARGETS
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu.arrays import OURS
from tests.support import assert_identical, whole_numbers

CASES = {
    "float16": ("f2", "half_t", "SM80_16x8x16_F32F16F16F32_TN"),
    "float16, B transposed": ("f2", "half_t", "SM80_16x8x16_F32F16F16F32_TN"),
    "bfloat16": (ml_dtypes.bfloat16, "bfloat16_t", "SM80_16x8x16_F32BF16BF16F32_TN"),
    "tf32": ("f4", "tfloat32_t", "SM80_16x8x8_F32TF32TF32F32_TN"),
    "int8": ("i1", "int8_t", "SM80_16x8x32_S32S8S8S32_TN"),
    "float8": (ml_dtypes.float8_e4m3fn, "float_e4m3_t", "SM89_16x8x32_F32E4M3E4M3F32_TN"),
}


def located(package, ending):
    return next(path.locate() for path in files(package) if str(path).endswith(ending))


@pytest.mark.parametrize("case", CASES)
def test_a_product_by_cute(case, tmp_path):
    (dtype, element, atom), is_transposed = CASES[case], "transposed" in case
    result = np.dtype(np.int32 if case == "int8" else np.float32)
    macros = {
        "INPUT": element,
        "OUTPUT": "int" if case == "int8" else "float",
        "ATOM": atom,
        "B_ORDER": "LayoutLeft" if is_transposed else "LayoutRight",
        "B_LOAD": "SM75_U16x8_LDSM_T" if is_transposed else "SM75_U32x4_LDSM_N",
    }
    headers = located("nvidia-cutlass", "include/cute/tensor.hpp").parents[1]
    command = [
        *(located("nvidia-cuda-nvcc", "bin/nvcc"), "--ptx", "-std=c++17", "-arch=sm_89"),
        *("--expt-relaxed-constexpr", f"-I{headers}", "-o", tmp_path / "product.ptx"),
        *(f"-D{name}={value}" for name, value in macros.items()),
        Path(__file__).with_name("product.cu"),
    ]
    subprocess.run(command, check=True)
    ptx = (tmp_path / "product.ptx").read_text()
    assert all(name in ptx for name in ("cp.async", "ldmatrix", "mma.sync"))

    simulator = Simulator(TARGETS["sm_89"])
    a, b = (whole_numbers(32, 64, dtype=dtype, seed=seed) for seed in range(2))
    stored = a, b.T.copy() if is_transposed else b, np.full((32, 32), 99, result)
    arrays = [OURS.like(simulator, Layout(0, x.dtype, x.shape, x.strides), 0) for x in stored]
    for array, values in zip(arrays, stored, strict=True):
        array.upload(values)
    simulator.run(ptx, Launch(1, 128), [array.address for array in arrays])
    assert_identical(np.asarray(arrays[2]), a.astype(result) @ b.astype(result).T)
