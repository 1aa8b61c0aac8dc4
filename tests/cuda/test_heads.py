"""Columns of a product that meet in its epilogue, on a GPU."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.descriptions import PRINTER
from tests.cuda.families import BF16
from tests.cuda.test_assembly import assert_assembles
from tests.cuda.test_blackwell import blackwell  # noqa: F401
from tests.schedule.blocks import blocks, cases, check, operands
from tests.support import slow


@cases(
    [("pairs", 64), ("norm and rotation", 64), ("halves", 128)], name=blocks(64), width=[64, 128]
)
@pytest.mark.sweep(3)
def test_each_block_is_one_kernel(hopper, name, width):
    assert "wgmma" in str(check(blocks(width)[name], operands(width, 19, BF16)))


@pytest.mark.parametrize(
    "tiling",
    [Tiling(128, 128, 2, is_pingpong=True), *slow(Tiling(128, 128, 2, cluster=(1, 2)))],
    ids=lambda x: x.schedule,
)
def test_a_block_takes_tiles_of_several_sections(hopper, force, tiling):
    force(tiling)
    check(blocks(128)["qkv"], operands(128, 70, BF16, batch=1))


@pytest.mark.parametrize("tiling", [Tiling(128, 256, 2), Tiling(128, 128, 2, is_pingpong=True)])
def test_heads_share_one_reading_of_their_tables(hopper, force, tiling):
    force(tiling)
    (kernel,) = check(blocks(64)["llama"], operands(64, 70, BF16, batch=1)).launches
    assert PRINTER.source(kernel, "ptx").count("ldmatrix") == 2 * 4 * tiling.slabs


@pytest.mark.slow
def test_a_tile_that_ends_beyond_the_last_head(hopper, force):
    force(Tiling(128, 256, 2))
    check(blocks(64)["norm and rotation"], operands(64, 130, BF16))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qkv", "pairs"])
def test_float32(hopper, name):
    assert "wgmma" in str(check(blocks(64)[name], operands(64, 19, depth=32)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gate", "llama", "pairs"])
def test_without_wgmma_the_heads_are_a_batch(ampere, name):
    check(blocks(32)[name], operands(32, 19, BF16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "block"), [(None, None), ("int8", (None, 1)), ("int4", (32, 1))]
)
def test_a_merged_gate_from_a_laid_out_weight(device, hopper, format, block):
    x, w, *tables = operands(64, 3, BF16, depth=128)
    if format:
        w = np.sign(w) * BF16(7 if format == "int4" else 127)
        w[::32] = w.max()
    laid_out = gs.pack(w) if format is None else gs.quantize(w, format, block=block)
    check(blocks(64)["gate"], [x, laid_out.to(device.name), *tables], plain=[x, w, *tables])


@cases(
    [("halves", 128)], name=["halves", "llama", "gptj", "norm and rotation", "qkv"], width=[64, 128]
)
def test_large_layers_need_no_workspace_and_do_not_spill(name, width, tmp_path):
    width = 128 if name == "qkv" else width  # one key of 64 would be a kernel of its own
    x, w, table = (np.empty(x, BF16) for x in [(4, 2048, 2048), (768, 2048), (2048, 1, width)])
    plan = gs.fuse(blocks(width)[name]).plan(x, w.T, table, table, target="sm_90")
    (kernel,) = plan.launches
    assert "workspace 0 bytes" in str(plan) and "TMA" in kernel.kernel.config.sections[0].accesses
    assert_assembles(PRINTER.source(kernel, "ptx"), "sm_90", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qkv", "pairs", "norm and rotation"])
def test_with_tcgen05(blackwell, name):  # noqa: F811
    class Weight:
        __array_ufunc__ = None

        def __init__(self, w):
            self.w = w

        def __rmatmul__(self, x):
            return gs.matmul(x, self.w, algorithm="tcgen05") if x.dtype == BF16 else x @ self.w

    function = blocks(64)[name]
    check(lambda x, w, *tables: function(x, Weight(w), *tables), operands(64, 19, BF16))


@pytest.mark.gpu
def test_tables_are_read_before_their_subtiles_are_refilled():
    """That race needs a whole GPU that is busy with `wgmma`."""
    from benchmarks.gpu.blocks import rope, with_tables

    arrays = with_tables(8192, 4096, 2048, 1)
    fused, wanted = gs.fuse(rope), rope(*(x.float() for x in arrays))
    assert all((fused(*arrays) - wanted).abs().max() <= 0.1 for _ in range(10))
