"""The simulator on PTX that nvcc made from CuTe, so that it cannot just share our own mistakes.

It is slow, so only `make cute` runs it.
"""

import re
import subprocess
from importlib.metadata import files
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

from gemmsmith.cuda.launches import Launch, TensorMap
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


def compiled(source, architecture, folder, *options):
    headers = located("nvidia-cutlass", "include/cute/tensor.hpp").parents[1], Path(__file__).parent
    command = [
        *(located("nvidia-cuda-nvcc", "bin/nvcc"), "--ptx", "-std=c++17", f"-arch={architecture}"),
        *("--expt-relaxed-constexpr", "-DNDEBUG", *(f"-I{x}" for x in headers), *options),
        *("-o", folder / "product.ptx", source),
    ]
    subprocess.run(command, check=True)
    return (folder / "product.ptx").read_text()


def resident(simulator, values):
    array = OURS.like(simulator, Layout(0, values.dtype, values.shape, values.strides), 0)
    array.upload(values)
    return array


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
    options = (f"-D{name}={value}" for name, value in macros.items())
    ptx = compiled(Path(__file__).with_name("product.cu"), "sm_89", tmp_path, *options)
    assert all(name in ptx for name in ("cp.async", "ldmatrix", "mma.sync"))

    simulator = Simulator(TARGETS["sm_89"])
    a, b = (whole_numbers(32, 64, dtype=dtype, seed=seed) for seed in range(2))
    stored = a, b.T.copy() if is_transposed else b, np.full((32, 32), 99, result)
    arrays = [resident(simulator, x) for x in stored]
    simulator.run(ptx, Launch(1, 128), [array.address for array in arrays])
    assert_identical(np.asarray(arrays[2]), a.astype(result) @ b.astype(result).T)


TYPES = {
    "half_t": np.float16,
    "bfloat16_t": ml_dtypes.bfloat16,
    "tfloat32_t": np.float32,
    "int8_t": np.int8,
    "uint8_t": np.uint8,
    "float_e4m3_t": ml_dtypes.float8_e4m3fn,
    "float_e5m2_t": ml_dtypes.float8_e5m2,
    "float_e2m1_t": ml_dtypes.float4_e2m1fn,
    "float_ue4m3_t": ml_dtypes.float8_e4m3fn,
    "float_ue8m0_t": ml_dtypes.float8_e8m0fnu,
}
HALF, BFLOAT, TF32, INT8, UINT8, E4M3, E5M2, E2M1, UE4M3, UE8M0 = TYPES


class Product(NamedTuple):
    """In CuTe's words. `a` and `b` are each a type and a layout of shared memory."""

    atom: str
    shape: tuple[int, int, int]
    a: tuple[str, str]
    b: tuple[str, str]
    load: str = "32dp32b32x"
    scale: Any = None
    block: int = 0
    sign: int = 1
    by_tma: bool = False

    @property
    def is_pair(self):
        return "2x1SM" in self.atom

    def source(self, name):
        (m, n, k), (a, b), atom = self.shape, (self.a[0], self.b[0]), f"SM100_MMA_{self.atom}_SS"
        rest = [f"{layout.partition('_')[0]}_MAJOR" for _, layout in (self.a, self.b)]
        rest += ["ScaleIn::Neg"] * (self.sign < 0)
        if self.atom.startswith("F8"):
            atom, arguments = "Float8", [atom, a, b, m, n, *rest]
        else:
            types = [a, b, "int" if "S8" in atom else "float", *[self.scale] * bool(self.block)]
            arguments = [*types, m, n, *[self.block] * ("MXF4" in atom), *rest]
        layouts = ", ".join(f"Layout_{layout}_Atom<{type}>" for type, layout in (self.a, self.b))
        return f"""extern "C" __global__ void {name}(
            void* a, void* b, uint8_t* a_scales, uint8_t* b_scales, void* c
        ) {{
            multiply_tile<{atom}<{", ".join(map(str, arguments))}>, {layouts},
                SM100_TMEM_LOAD_{self.load}, {k}, {self.block}, {self.by_tma:d}
            >(a, b, a_scales, b_scales, c);
        }}
        """


PRODUCTS = {
    "float16": Product("F16BF16", (128, 64, 128), (HALF, "K_SW128"), (HALF, "K_SW64")),
    "float16_of_64_rows": Product(
        "F16BF16", (64, 24, 32), (HALF, "K_SW32"), (HALF, "K_INTER"), "16dp256b1x"
    ),
    "float16_transposed": Product(
        "F16BF16", (128, 64, 32), (HALF, "MN_SW128"), (HALF, "MN_SW64"), "16dp256b4x"
    ),
    "bfloat16_transposed": Product(
        "F16BF16", (128, 32, 32), (BFLOAT, "MN_SW32"), (BFLOAT, "MN_INTER"), "16dp128b4x"
    ),
    "bfloat16_pair": Product(
        "F16BF16_2x1SM", (256, 128, 64), (BFLOAT, "K_SW128"), (BFLOAT, "MN_SW128"), "16dp256b8x"
    ),
    "float16_pair_of_128_rows": Product(
        "F16BF16_2x1SM", (128, 64, 32), (HALF, "MN_SW64"), (HALF, "K_SW64")
    ),
    "float16_pairs_by_tma": Product(
        "F16BF16_2x1SM", (256, 32, 64), (HALF, "K_SW128"), (HALF, "K_SW128"), by_tma=True
    ),
    "tf32": Product("TF32", (128, 64, 32), (TF32, "K_SW128"), (TF32, "MN_SW128_32B"), "16dp64b8x"),
    "tf32_pair": Product(
        "TF32_2x1SM", (256, 32, 16), (TF32, "MN_SW128_32B"), (TF32, "K_SW64"), "16dp32b8x"
    ),
    "float8": Product("F8F6F4", (128, 32, 128), (E4M3, "K_SW128"), (E5M2, "MN_SW32"), sign=-1),
    "float8_pair": Product("F8F6F4_2x1SM", (256, 32, 64), (E5M2, "MN_SW128"), (E4M3, "K_SW64")),
    "int8": Product("S8", (128, 32, 64), (INT8, "MN_SW64"), (INT8, "K_SW32")),
    "uint8_pair": Product("S8_2x1SM", (256, 64, 128), (UINT8, "K_SW128"), (UINT8, "MN_SW32")),
    **{
        f"{name}{'_pair' * pair}": Product(
            atom + "_2x1SM" * pair,
            (128 << pair, 128 << pair, depth),
            (element, "K_SW128"),
            (element, "K_SW128"),
            scale=scale,
            block=block,
        )
        for name, atom, depth, element, scale, block in [
            ("mxfp8", "MXF8F6F4", 128, E4M3, UE8M0, 32),
            ("mxfp4", "MXF4", 256, E2M1, UE8M0, 32),
            ("nvfp4", "MXF4", 256, E2M1, UE4M3, 16),
        ]
        for pair in (0, 1)
    },
}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """One run of nvcc makes them all, as most of its time goes on the headers."""
    source = tmp_path_factory.mktemp("cute") / "products.cu"
    entries = (product.source(f"of_{name}") for name, product in PRODUCTS.items())
    source.write_text('#include "product_sm100.cu"\n' + "".join(entries))
    header, *bodies = compiled(source, "sm_100a", source.parent).split(".visible")
    return {re.search(r"\.entry of_(\w+)", body)[1]: header + body for body in bodies}


def factor(product, side):
    """The bytes of A or B, those of its scales, and the values that they stand for."""
    type, lines, depth = (product.a, product.b)[side][0], product.shape[side], product.shape[2]
    random = np.random.default_rng(side)
    spread = 60 if "int8" in type else 1
    codes = (whole_numbers(lines, depth, seed=side) * spread).astype(int).astype(TYPES[type])
    values, stored = codes.astype(np.float64), codes.view(np.uint8)
    if type == E2M1:
        stored = stored[:, ::2] | stored[:, 1::2] << 4
    choices = [0.5, 1, 2, 4] if product.scale == UE8M0 else [0.5, 1, 1.5, 3]
    scales = random.choice(choices, (lines, depth // (product.block or depth)))
    if product.block:
        values *= scales.repeat(product.block, axis=1)
    return stored, scales.astype(TYPES[product.scale or UE4M3]).view(np.uint8), values


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_in_tensor_memory_by_cute(name, kernels):
    product, simulator = PRODUCTS[name], Simulator(TARGETS["sm_100"])
    assert f"tcgen05.mma.cta_group::{1 + product.is_pair}" in kernels[name]
    (a, a_scales, left), (b, b_scales, right) = factor(product, 0), factor(product, 1)
    expected = (product.sign * left @ right.T).astype("i4" if "S8" in product.atom else "f4")
    stored = a, b, a_scales, b_scales, np.full_like(expected, 99)
    arrays = [resident(simulator, x) for x in stored]
    parameters = [array.address for array in arrays]
    blocks = (1 + product.is_pair) * (1 + product.by_tma)
    if product.by_tma:
        for side, lines in enumerate(product.shape[:2]):
            map = TensorMap(side, 0, (64, lines, 1), (128, 128 * lines), (64, lines // 2))
            parameters[side] = simulator.encoder([map])(parameters)
    simulator.run(kernels[name], Launch(blocks, 128, 72 * 1024, blocks), parameters)
    assert_identical(np.asarray(arrays[-1]), expected)
