"""`einsum` and its kin, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.support import assert_identical, whole_numbers

SIZES = dict(zip("abcdeXY", [2, 3, 4, 5, 1, 0, 3], strict=True))


def random_case(seed):
    """With repeated letters, empty and broadcast axes, ellipses and implicit results."""
    rng = np.random.default_rng(seed)
    letters = rng.choice(list(SIZES), 5, replace=False)
    terms = ["".join(rng.choice(letters, rng.integers(4))) for _ in range(rng.integers(1, 5))]
    used = sorted({*"".join(terms)})
    output = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
    arrays, dots = [], "..." * (seed % 3 == 0)
    for number, term in enumerate(terms):
        own = {x: 1 if rng.random() < 0.1 else size for x, size in SIZES.items()}
        batch = [2, 1, 3][rng.integers(4) :] if dots else []
        arrays.append(whole_numbers(*batch, *map(own.get, term), seed=number, dtype="f8"))
    inputs = ",".join(dots + term for term in terms)
    return inputs if seed % 5 == 0 else f"{inputs}->{dots}{output}", arrays


def fused_einsum(equation, library=np):
    return gs.fuse(lambda *arrays: library.einsum(equation, *arrays))


def test_random_equations():
    for equation, arrays in map(random_case, range(600)):
        found, wanted = fused_einsum(equation).reference(*arrays), np.einsum(equation, *arrays)
        np.testing.assert_array_equal(found, wanted, equation, strict=True)


@pytest.mark.sweep(10)
@pytest.mark.parametrize("seed", range(1, 100))
def test_random_equations_on_kernels_with_their_gradients(seed):
    equation, arrays = random_case(seed)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    found, wanted = fused_einsum(equation, torch)(*tensors), torch.einsum(equation, *tensors)
    gradients = (torch.autograd.grad(x.square().sum(), tensors) for x in (found, wanted))
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", ["?", "i2", "u8", "f2", "c8"])
@pytest.mark.parametrize("equation", ["ij,jk", "ij,jk->i", "ii,ij->j", "ij,kl->ljik", "ij,ji->"])
def test_dtypes(equation, dtype):
    a, b = (abs(whole_numbers(3, 3, seed=seed)).astype(dtype) for seed in (0, 1))
    assert_identical(fused_einsum(equation).reference(a, b), np.einsum(equation, a, b))


@pytest.mark.parametrize(("equation", "depth"), [("ij,kj", 9), ("ij,kj", 1), ("ij,kj->i", 9)])
def test_sums_of_8_bit_products_do_not_wrap(equation, depth):
    x = np.full((4, depth), 100, np.int8)
    assert np.array_equal(fused_einsum(equation)(x, x), np.einsum(equation, x, x, dtype="i8"))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.einsum(a, [0, 1, ...], b, [1, 30, ...], [..., 30, 0]),
        lambda a, b: np.einsum(a, [27, 1, 2], b, [1, 3, 2]),
        lambda a, b: np.einsum(" ij k,jk l -> l i", a, b, optimize="greedy"),
        np.tensordot,
        lambda a, b: np.tensordot(a, b, ([2, 1], [-1, 0])),
        lambda a, b: np.tensordot(a[0], b, 0),
        np.inner,
        np.dot,
        np.outer,
        np.multiply.outer,
        lambda a, b: np.vdot(b * 1j + 1, b.T),
        lambda a, b: np.linalg.multi_dot([a[0], b[0], b[1], b[2, 0]]),
        lambda a, b: np.linalg.multi_dot([a[0, 0], b[0], b[1]]),
    ],
)
def test_other_spellings(function):
    a, b = whole_numbers(2, 3, 4), whole_numbers(3, 4, 4, seed=1)
    assert_identical(gs.fuse(lambda a, b: function(a, b)).reference(a, b), function(a, b))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,ij", "differ in the size of their axis i"),
        ("ii,ab", "differ in the size of their axis i"),
        ("ij", "for 1 operands, not 2"),
        ("ijk,jk", "do not match an array of 2 axes"),
        ("i1,jk", "must be letters"),
        ("ij,jk->ii", "repeats a letter"),
        ("ij,jk->z", "has one of its own"),
    ],
)
def test_a_bad_equation(equation, message):
    with pytest.raises(ValueError, match=message):
        fused_einsum(equation)(np.ones((2, 3)), np.ones((3, 4)))


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("btd,fd->btf", [(4, 64, 128), (256, 128)]),
        ("bhqd,bhkd->bhqk", [(2, 4, 64, 32), (2, 4, 80, 32)]),
        ("bqhd,bkhd->bhqk", [(2, 64, 4, 32), (2, 80, 4, 32)]),
        ("bhqk,bkhd->bqhd", [(2, 4, 64, 80), (2, 80, 4, 32)]),
        ("bthd,hdf->btf", [(2, 64, 4, 32), (4, 32, 96)]),
    ],
)
def test_a_layers_product_and_its_epilogue_are_one_kernel(equation, shapes, target):
    fused = gs.fuse(lambda a, b: gs.relu(np.einsum(equation, a, b)))
    plan = fused.plan(*(np.empty(shape, "f2") for shape in shapes), target=target)
    assert len(plan.launches) == 1 and not plan.workspace_bytes - plan.thread_bytes, plan


def test_a_weights_heads_are_the_columns_of_one_product():
    plan = fused_einsum("btd,dhk->bthk").plan(np.empty((2, 64, 96)), np.empty((96, 4, 32)))
    assert "1 kernel," in str(plan) and "product, 128 x 128 x 96" in str(plan), plan


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("equation", ["ij->ji", "ii->i"])
def test_a_write_to_a_view_never_goes_unseen(library, equation):
    def function(x):
        view = library.einsum(equation, z := x * 2)
        view += 1
        return z * 1

    with pytest.raises(gs.FusionError):
        gs.fuse(function)(library.ones((2, 2)))


def test_the_cheapest_order_is_taken():
    shapes = (4000, 8), (8, 4000), (4000, 3)
    plan = fused_einsum("ij,jk,kl->il").plan(*(np.empty(shape, "f4") for shape in shapes))
    assert plan.workspace_bytes - plan.thread_bytes < 4000


@pytest.mark.parametrize("equation", ["ij,jk", "ij,kl", "ij,ij->ij"])
def test_autocast_narrows_only_a_product(equation):
    x = torch.ones(3, 3)
    with torch.autocast("cpu"):
        assert fused_einsum(equation, torch)(x, x).dtype == torch.einsum(equation, x, x).dtype


def test_a_zero_vector_is_normalised_with_a_finite_gradient():
    x = torch.tensor([[0.0, 0], [3, 4]], requires_grad=True)
    found, wanted = (f(x).sum() for f in (gs.fuse(lambda x: F.normalize(x)), F.normalize))
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(wanted, x))
