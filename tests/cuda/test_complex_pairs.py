"""complex64 as real products of pairs, and reductions beside promoted sums."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.descriptions import PRINTER
from tests.cuda.families import E4M3, check
from tests.cuda.test_assembly import assert_assembles
from tests.schedule.blocks import cases
from tests.support import assert_identical, slow, whole_numbers


def complexes(*shape, order="C", seed=0):
    return whole_numbers(*shape, 2, seed=seed).view(np.complex64)[..., 0].copy(order)


@cases([("CC", "b"), ("CF", "")], orders=["CF", "CC", "FF", "FC"], conjugated=["", "a", "b", "ab"])
@pytest.mark.sweep(2)
def test_operands_are_read_in_place(hopper, force, uses, orders, conjugated):
    force(Tiling(64, 96, 1))

    def product(a, b):
        return (a.conj() if "a" in conjugated else a) @ (b.conj() if "b" in conjugated else b)

    check(product, complexes(12, 46, order=orders[0]), complexes(46, 180, order=orders[1], seed=1))
    uses("bf16")


def rank_infinities_and_nan(axis, orders="CF"):
    a, b = complexes(6, 32, order=orders[0]), complexes(32, 256, order=orders[1], seed=1)
    a[1, 3], a[2, 5], a[3, 0], b[7, 9] = (
        np.inf,
        np.nan,
        complex(np.inf, np.inf),
        complex(0, -np.inf),
    )

    def function(a, b):
        z = a.conj() @ b
        return z, gs.topk(z.imag, 4, axis)[1]

    fused, textbook = gs.fuse(function), np.einsum("ik,kj", a.conj(), b)
    for z, indices in fused(a, b), fused.reference(a, b):
        assert_identical(z.view(np.float32), textbook.copy("C").view(np.float32))
        assert_identical(indices, gs.topk(textbook.imag, 4, axis)[1])


def test_the_reference_keeps_infinities_as_the_cpu_does():
    rank_infinities_and_nan(axis=1)


@pytest.mark.parametrize("axis", slow(0, 1))
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_a_gpu_keeps_them_too(hopper, axis, orders):
    rank_infinities_and_nan(axis, orders)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: gs.matmul(a, b, split_k=2),
        lambda a, b: (a[:, :33] @ b[:33]).real,
        lambda a, b: (a @ b).real.argmax(0),
        lambda a, b: gs.grouped_matmul(a, b.T.reshape(2, 256, 64).mT, ends=np.array([4, 12])),
    ],
    ids=["split", "odd", "down the columns", "ragged"],
)
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_other_forms(hopper, function, orders):
    check(function, complexes(12, 64, order=orders[0]), complexes(64, 512, order=orders[1], seed=1))


@pytest.mark.slow
def test_views_that_tma_cannot_take(hopper, resident):
    a, b = complexes(13, 80, order="F")[:, ::2], complexes(40, 258, seed=1)[::-1, 1:]
    shifted = np.empty(2 * b.size + 1, np.float32)[1:].view(np.complex64).reshape(b.shape)
    shifted[...] = b
    for right in map(resident, (b, shifted)):
        assert_identical(np.asarray(gs.matmul(resident(a), right)), a @ b)


@pytest.mark.parametrize("orders", ["CF", "CC", "FC"])
def test_a_large_product_takes_no_workspace(orders):
    a, b = (np.empty((2048, 2048), np.complex64, order) for order in orders)
    assert gs.fuse(lambda a, b: a @ b).plan(a, b, target="sm_90").workspace_bytes == 0


def in_blocks(m, k, block, seed):
    scales = 2.0 ** (whole_numbers(-(-m // block[0]), k // block[1], seed=seed) % 2)
    codes = whole_numbers(m, k, dtype=E4M3, seed=seed)
    return gs.Quantized(codes, scales, format="float8_e4m3fn", block=block)


def promoted(kind, m, n, k):
    """A product, and its operands."""
    if kind == "complex":
        return lambda a, b: (a @ b).real * (a @ b).imag, complexes(m, k), complexes(n, k, seed=1).T
    if kind == "gated":
        a, b = whole_numbers(m, k), whole_numbers(2 * n, k).T
        return lambda a, b: np.maximum(*np.split(a @ b, 2, 1)), a, b
    block = {"blocks": (128, 128), "groups": (1, 128)}[kind]
    return np.matmul, in_blocks(m, k, (1, 128), 0), in_blocks(n, k, block, 1).T


REDUCTIONS = {
    "argmax": lambda z: z.argmax(1),
    "top 3": lambda z: gs.topk(z, 3)[1],
    "columns": lambda z: z.max(0),
    "whole rows": lambda z: z - z.max(1, keepdims=True),
}
KINDS = ["complex", "gated", "blocks", "groups"]


@cases([("blocks", "argmax")], kind=KINDS, name=REDUCTIONS)
def test_a_promoted_product_is_reduced_in_registers(handle, hopper, kind, name):
    product, *arrays = promoted(kind, 9, 136, 256 if kind in ("blocks", "groups") else 64)
    check(lambda a, b: REDUCTIONS[name](product(a, b)), *arrays)
    assert handle.last_operation.launches[0].kernel.config.problem.reduces


@cases([], kind=KINDS, name=REDUCTIONS)
def test_a_large_one_does_not_spill(kind, name, tmp_path):
    product, *arrays = promoted(kind, 4096, 512 if name == "whole rows" else 8192, 256)
    plan = gs.fuse(lambda a, b: REDUCTIONS[name](product(a, b))).plan(*arrays, target="sm_90")
    assert plan.workspace_bytes < 16 << 20
    assert_assembles(PRINTER.source(plan.launches[0], "ptx"), "sm_90", tmp_path)
