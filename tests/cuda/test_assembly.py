"""NVIDIA's assembler takes every family of kernels for every target, and spills nothing."""

import re
import subprocess
from functools import cache
from importlib.metadata import files

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen import kernels, writer
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.cuda.plan import costs
from gemmsmith.cuda.plan.hopper import Choice, Planner
from gemmsmith.cuda.targets import TARGETS
from tests.cuda.families import BF16, FAMILIES
from tests.cuda.test_reductions import LARGE, large_plan
from tests.support import slow


@cache
def ptxas():
    return next(path.locate() for path in files("nvidia-cuda-nvcc") if path.name == "ptxas")


def assert_assembles(ptx, target, folder):
    """`target` is a name, or an architecture."""
    (source := folder / "kernel.ptx").write_text(ptx)
    name = (TARGETS[target].architecture if target in TARGETS else target).machine.cpu
    command = [ptxas(), "--verbose", "--gpu-name", name, source, "--output-file", folder / "cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", done.stderr)) == {"0"}, done.stderr
    assert not re.search(r"C75\d\d", done.stderr), done.stderr  # serialised wgmma, and the like


def planned(family, target):
    function, *arrays = FAMILIES[family]
    return gs.fuse(function).plan(*arrays, target=target)


def normalised(x, w, bias, residual):
    z = x @ w.T + bias + residual
    z = z - z.mean(1, keepdims=True)
    return z / np.sqrt((z * z).mean(1, keepdims=True) + 1e-5) * bias


@pytest.mark.parametrize("target", ["sm_80", "sm_90", *slow("sm_89", "sm_100", "sm_120")])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep(3)
def test_every_family(family, target, tmp_path):
    for kernel in planned(family, target).launches:
        assert_assembles(PRINTER.source(kernel, "ptx"), target, tmp_path)


@pytest.mark.parametrize("tiling", costs.MENU, ids=lambda x: f"{x.rows}x{x.columns} {x.schedule}")
@pytest.mark.sweep(3)
def test_every_tiling_with_a_heavy_epilogue(tiling, monkeypatch, tmp_path):
    choice = Choice(tiling._replace(cluster=(2, 1)), is_transposed=False)
    monkeypatch.setattr(Planner, "ranked", lambda _: [(1.0, choice)])
    fused = gs.fuse(lambda x, w, bias, residual: gs.gelu(x @ w.T + bias, "tanh") + residual)
    arrays = (np.empty(x, BF16) for x in [(512, 256), (768, 256), 768, (512, 768)])
    (kernel,) = fused.plan(*arrays, target="sm_90").launches
    assert_assembles(PRINTER.source(kernel, "ptx"), "sm_90", tmp_path)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, u, v: gs.silu(x @ u.T) * (x @ v.T), [(8192, 2048)] * 3),
        (normalised, [(32768, 768), (768, 768), 768, (32768, 768)]),
        (lambda x, w: x @ w.T, [(8192, 768), (50257, 768)]),
        (lambda x, w: (x @ w.T).max(1), [(8192, 768), (4096, 768)]),
        (lambda x, w: (z := x @ w.T, gs.gelu(z), z.astype("f4").sum(0)), [(8192, 4096)] * 2),
    ],
    ids=["gated pair", "whole rows", "odd width", "row maxima", "three results"],
)
def test_the_tiling_chosen_for_a_large_problem(function, shapes, tmp_path):
    plan = gs.fuse(function).plan(*(np.empty(x, BF16) for x in shapes), target="sm_90")
    for kernel in plan.launches:
        assert_assembles(PRINTER.source(kernel, "ptx"), "sm_90", tmp_path)


@pytest.mark.parametrize("target", ["sm_90", *slow("sm_80", "sm_120")])
@pytest.mark.parametrize("name", [*list(LARGE)[:1], *slow(*list(LARGE)[1:])])
def test_large_reductions(name, target, tmp_path):
    for kernel in large_plan(name, target).launches:
        assert_assembles(PRINTER.source(kernel, "ptx"), target, tmp_path)


def test_a_list_on_hopper(monkeypatch, tmp_path):
    monkeypatch.setattr(Planner, "plan", lambda planner, _: planner.for_list())
    fused = gs.fuse(lambda x, w, bias, residual: gs.gelu(x @ w.T + bias, "tanh") + residual)
    arrays = (np.empty(x, BF16) for x in [(512, 256), (768, 256), 768, (512, 768)])
    ((kernel, buffers),) = fused.plan(*arrays, target="sm_90").launches
    template, _ = kernels.lift(kernel.config, len(kernel.maps), len(buffers), is_listed=True)
    assert_assembles(kernels.ptx(template), "sm_90", tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_for_a_list_and_the_writer(target, tmp_path):
    ((kernel, buffers),) = planned("float32", target).launches
    template, _ = kernels.lift(kernel.config, 0, len(buffers), is_listed=True)
    assert_assembles(kernels.ptx(template), target, tmp_path)
    assert_assembles(writer.ptx(TARGETS[target].architecture), target, tmp_path)


@pytest.mark.parametrize(
    ("family", "target", "instruction"),
    [
        ("float16", "sm_80", "m16n8k16.row.col.f32.f16.f16.f32"),
        ("bfloat16", "sm_89", "m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("bfloat16", "sm_90", "k16.f32.bf16.bf16"),
        ("int8", "sm_100", "m16n8k32.row.col.s32.s8.u8.s32"),
        ("float8", "sm_89", "m16n8k32.row.col.f32.e4m3.e5m2.f32"),
        ("float8", "sm_80", "m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("tf32", "sm_120", "m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("scan of float16", "sm_80", "m16n8k16.row.col.f32.f16.f16.f32"),
        ("epilogue", "sm_80", "ldmatrix.sync.aligned.m8n8.x4.trans"),
        ("convolution", "sm_80", "cp.async.cg"),
    ],
)
def test_the_instructions(family, target, instruction):
    assert instruction in planned(family, target).source("ptx")


def test_float32_stays_float32():
    assert "mma" not in planned("float32", "sm_90").source("ptx")


def test_aligned_pairs_are_stored_as_vectors(resident):
    a, out = np.ones((64, 64), np.float16), np.ones((64, 66), np.float32)
    multiply = gs.fuse(lambda a: (a @ a).astype(np.float32))
    stores = r"st\.global\.(v2|b64)"
    assert re.search(
        stores, multiply.plan(resident(a), target="sm_90", out=resident(out[:, :64])).source("ptx")
    )
    assert not re.search(
        stores, multiply.plan(resident(a), target="sm_90", out=resident(out[:, 1:65])).source("ptx")
    )


@pytest.mark.parametrize(
    "case",
    [
        ("float8_e4m3fn", 128, 4096),
        ("float32", None, 4096),
        *slow(("uint4", 128, 32), ("int4", 32, 1), ("int8", 64, 32), ("mxfp4", 32, 32)),
        *slow(("nvfp4", 16, 16), ("int4", 128, 512)),
    ],
    ids=str,
)
def test_large_products_that_promote(case, tmp_path):
    format, block, rows = case
    dtype = BF16 if block else np.float32
    x, w = np.zeros((rows, 1024), dtype), np.zeros((28672, 1024), dtype).T
    if format.startswith("float8"):
        x, w = (
            gs.quantize(x, format, block=(1, block)),
            gs.quantize(w, format, block=(block, block)),
        )
    elif block:
        w = gs.quantize(w, format, block=(block, 1))
    plan = gs.fuse(lambda x, w: gs.matmul(x, w, out_dtype=dtype)).plan(x, w, target="sm_90")
    sources = (PRINTER.source(kernel, "ptx") for kernel in plan.launches)
    (ptx,) = (source for source in sources if "wgmma" in source)
    assert_assembles(ptx, "sm_90", tmp_path)
