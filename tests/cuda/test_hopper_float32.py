"""float32 as six products of bfloat16 pieces, which must pass for float32 arithmetic."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from tests.cuda.families import check
from tests.support import assert_identical, normal, slow
from tests.support import whole_numbers as whole

pytestmark = pytest.mark.usefixtures("hopper")


@pytest.mark.parametrize("orders", ["CF", "FC", *slow("CC", "FF")])
def test_it_is_as_accurate_as_float32(handle, force, uses, orders):
    force(Tiling(128, 64, 2, cluster=(2, 1)))
    a, b = (
        normal(*shape).copy(x) for shape, x in zip([(132, 100), (100, 88)], orders, strict=True)
    )
    found, wanted = gs.matmul(a, b), a.astype("f8") @ b
    uses("bf16")
    assert np.linalg.norm(found - wanted) < 1.5e-7 * np.linalg.norm(wanted)


@pytest.mark.parametrize("case", [("bf16x3", 3), *slow(("tf32x3", 6), ("bf16x9", 9))], ids=str)
def test_an_algorithm_chooses_the_products_of_pieces(handle, uses, case):
    (algorithm, products), a, b = case, normal(9, 64), normal(64, 128)
    a[8, 5] = np.inf
    found, wanted = gs.matmul(a, b, algorithm=algorithm), a.astype("f8") @ b
    uses("bf16")
    assert handle.last_operation.source("ptx").count("wgmma.mma_async") == 2 * products
    assert_identical(found[8], wanted[8].astype("f4"))
    error = np.linalg.norm(found[:8] - wanted[:8]) / np.linalg.norm(wanted[:8])
    assert 1e-6 < error < 1e-5 if products == 3 else error < 1.5e-7


@pytest.mark.parametrize("is_left", [True, False])
def test_the_identity_keeps_every_bit_of_any_magnitude(handle, uses, is_left):
    bits = np.random.default_rng(0).integers(0, 0x7F800000, (96, 96), np.uint32)
    bits[:8] >>= 9  # subnormals
    bits[8, :4] = 0x7F7FFFFF, 0x7F7F8000, 1, 0x00800000
    x, eye = bits.view("f4") * (1 - 2 * (whole(96, 96) > 0)).astype("f4"), np.eye(96, dtype="f4")
    assert_identical(gs.matmul(x, eye) if is_left else gs.matmul(eye, x), x)
    uses("bf16")


def test_infinities_and_nan_go_where_numpy_sends_them(handle, uses):
    a, b = abs(normal(8, 64)), normal(64, 128)
    a[0, 3], a[1, 40], a[2, 5] = np.inf, -np.inf, np.nan
    a[3, 7] = np.uint32(0x7F800001).view("f4")  # a NaN with nothing in its upper half
    b[3, 0], b[3, 1], b[3, 2], b[50, 3] = 0, 1, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        wanted = (a[:, :, None].astype("f8") * b).sum(1)
    np.testing.assert_allclose(gs.matmul(a, b), wanted, atol=1e-5)
    uses("bf16")


def test_products_near_the_ends_of_the_range(handle, uses):
    a, b = np.zeros((8, 64), "f4"), np.zeros((64, 128), "f4")
    a[range(4), range(4)] = 1.503e38, 1e-40, 1e-44, 3e38
    b[range(4), range(4)] = 2.2, 1.234e30, np.inf, 2
    with np.errstate(invalid="ignore", over="ignore"):
        wanted = (a[:, :, None] * b).sum(1)
    np.testing.assert_allclose(gs.matmul(a, b), wanted, rtol=2e-7)
    uses("bf16")


def test_a_nan_leaves_the_bits_of_other_rows_alone(handle):
    a, b = normal(8, 64), normal(64, 128)
    wanted = gs.matmul(a, b)[1:]
    a[0] = np.nan
    assert_identical(gs.matmul(a, b)[1:], wanted)


def test_complex_numbers(handle):
    a, b = whole(9, 64) + 1j * whole(9, 64, seed=1), whole(64, 128) - 1j * whole(64, 128, seed=2)
    check(np.matmul, a, b)
    assert "wgmma" in str(handle.last_operation)


def test_a_reduction_follows(handle, uses):
    check(lambda a, b: (a @ b).argmax(1), whole(20, 64), whole(128, 64).T)
    uses("bf16")


@pytest.mark.parametrize("groups", [(3,), *slow(())], ids=["rows", "depth"])
def test_ragged_groups(handle, uses, groups):
    a, b = whole(72, 72).T, whole(*groups, 72, 120)
    check(lambda a, b, ends: gs.grouped_matmul(a, b, ends=ends), a, b, np.array([5, 5, 72]))
    assert "wgmma" in str(handle.last_operation)
