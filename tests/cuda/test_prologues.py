"""Norms before products of few rows, and products that share an accumulator, on a GPU."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.descriptions import PRINTER
from tests.cuda.families import BF16
from tests.cuda.test_assembly import assert_assembles
from tests.schedule.blocks import cases, check
from tests.schedule.test_prologues import ADAPTED, adapter, layer_norm, rms_norm
from tests.support import assert_identical, normal, slow, whole_numbers


@pytest.mark.parametrize("rows", [3, *slow(100)])
def test_a_product_starts_beside_its_norm(handle, hopper, rows):
    x, gain, w = (normal(*shape, dtype=BF16) for shape in [(rows, 192), (192,), (200, 192)])
    expected = gs.matmul(gs.fuse(rms_norm)(x, gain), w.T)
    assert_identical(gs.fuse(lambda x, gain, w: rms_norm(x, gain) @ w.T)(x, gain, w), expected)
    norm, product = (launch.kernel.config for launch in handle.last_operation.launches)
    assert norm.starts_next and product.prefetches_weights


@cases([(2050, "f4")], columns=[2050, 4200, 8192], dtype=["f4", "f8"])
def test_a_long_row_is_held_by_a_whole_block(handle, columns, dtype):
    def function(x):
        shifted = x - x.max(1, keepdims=True)
        return shifted + shifted.sum(1, keepdims=True), x.argmin(1)

    x = whole_numbers(2, columns, dtype=dtype)
    x[0, -1], x[1, 700], x[1, 1900] = 9, -9, -9
    check(function, [x])


@cases([], norm=[rms_norm, layer_norm], depth=[4096, 8192, 16384])
def test_a_norm_of_long_rows_is_one_kernel_that_does_not_spill(norm, depth, tmp_path):
    arrays = (np.empty(x, BF16) for x in [(16, depth), depth, (6144, depth)])
    plan = gs.fuse(lambda x, gain, w: norm(x, gain) @ w.T).plan(*arrays, target="sm_90")
    assert plan.launches[1].kernel.config.prefetches_weights
    for kernel in plan.launches:
        assert_assembles(PRINTER.source(kernel, "ptx"), "sm_90", tmp_path)


@cases([("bias",), ("reduced later",)], name=ADAPTED)
def test_an_adapter_shares_the_accumulator(hopper, name):
    assert "in one accumulator" in str(check(ADAPTED[name], adapter(70, 136, BF16), kernels=2))


@pytest.mark.slow
def test_an_adapter_under_ping_pong(hopper, force):
    force(Tiling(128, 128, 2, is_pingpong=True))
    check(ADAPTED["bias"], adapter(300, 136, BF16), kernels=2)


@pytest.mark.slow
def test_a_large_adapter_has_the_tiles_of_a_plain_product(tmp_path):
    arrays = (np.empty(x, BF16) for x in [(8192, 4096), (4096, 4096), (4096, 16), (16, 4096)])
    kernel = gs.fuse(ADAPTED["plain"]).plan(*arrays, target="sm_90").launches[-1]
    assert kernel.kernel.config.tiling.columns >= 192
    assert_assembles(PRINTER.source(kernel, "ptx"), "sm_90", tmp_path)
