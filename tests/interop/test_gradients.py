"""Gradients, against finite differences."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import gemmsmith as gs
from gemmsmith.graph.operations import UFUNCS, activations

ENDS = torch.tensor([2, 2, 5])


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in shapes]


CASES = {
    "matmul": (gs.matmul, (3, 4), (4, 2)),
    "batches": (gs.matmul, (2, 1, 3, 4), (3, 4, 2)),
    "one b": (gs.matmul, (2, 3, 4), (4, 2)),
    "vectors": (gs.matmul, (4,), (4,)),
    "one tensor twice": (lambda a: gs.matmul(a, a.T), (3, 4)),
    "gemm": (lambda a, b, c, s: gs.gemm(a, b, c, alpha=s, beta=2), (3, 4), (4, 2), (2,), ()),
    "lists": (lambda a, b: tuple(gs.grouped_matmul([a, b], [b, a])), (3, 4), (4, 3)),
    "ragged M": (lambda a, b: gs.grouped_matmul(a, b, ends=ENDS), (5, 3), (3, 3, 2)),
    "ragged N": (lambda a, b: gs.grouped_matmul(a, b, ends=ENDS), (3, 2, 3), (3, 5)),
    "ragged K": (lambda a, b: gs.grouped_matmul(a, b, ends=ENDS), (2, 5), (5, 3)),
    "per_group": (lambda v: gs.per_group(v, ENDS), (3, 2)),
    "conv": (lambda x, w: gs.conv(x, w, stride=2, padding=1, groups=2), (2, 4, 5), (2, 2, 3)),
    "cumsum": (lambda x: gs.cumsum(x, 0, ends=ENDS, exclusive=True), (5, 2)),
    "segment_sum": (lambda x: gs.segment_sum(x, segment_size=3), (5, 2)),
    "layer": (gs.fuse(lambda x, w, b: F.gelu(x @ w + b) * x[:, :1]), (3, 4), (4, 2), (2,)),
    "slices": (gs.fuse(lambda x: x[::-2, 1:3].reshape(-1) * x[0, 0]), (5, 4)),
    "reductions": (
        gs.fuse(
            lambda x: (x.amax(1), x.prod(0), x.var(), gs.logsumexp(x), x.topk(2)[0], x.min(0)[0])
        ),
        (3, 4),
    ),
    "cross entropy": (
        lambda x, w: gs.fuse(lambda x, w, i: (x @ w).log_softmax(1).gather(1, i).mean())(
            x, w, ENDS[:, None]
        ),
        *[(3, 4), (4, 6)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_gradcheck(case):
    function, *shapes = CASES[case]
    assert gradcheck(function, leaves(*shapes), fast_mode=True)


def test_every_derivative_on_kernels():
    def everything(x, y):
        x, y, z = np.abs(x) / 9 + 0.1, np.abs(y) + 0.6, x
        ufuncs = [ufunc for ufunc, operation in UFUNCS.items() if operation.derivatives]
        total = sum(
            f(x + (f is np.arccosh), y) if f.nin == 2 else f(x + (f is np.arccosh)) for f in ufuncs
        )
        total += sum(getattr(gs, name)(z) for name in activations.__all__)
        return total + gs.gelu(z, "tanh")

    assert gradcheck(gs.fuse(everything), leaves((5,), (5,)))


def test_complex_values():
    function = gs.fuse(lambda a, b: ((z := a @ b).exp() / a[:, :1].conj(), z.abs() + z.imag))
    assert gradcheck(lambda a, b: function(a, b.mH), leaves((2, 3), (2, 3), dtype=torch.complex128))


@pytest.mark.parametrize("case", ["matmul", "conv"])
def test_second_derivatives(case):
    function, *shapes = CASES[case]
    assert gradgradcheck(function, leaves(*shapes), fast_mode=True)


@pytest.mark.parametrize(
    ("shape", "axis", "picks", "dtype"),
    [
        ((3, 50), 1, 50, torch.float32),
        ((7, 2, 5), 0, 90, torch.complex64),
        ((1, 40), 1, 20_000, torch.float32),  # threads share the row
        ((2, 300_000), 1, 300_000, torch.float32),  # comparing every pair would take minutes
    ],
)
def test_the_gradient_of_many_indices_is_scattered(shape, axis, picks, dtype):
    (x,), generator = leaves(shape, dtype=dtype), torch.Generator().manual_seed(0)
    taken = (*shape[:axis], picks, *shape[axis + 1 :])
    indices = torch.randint(shape[axis], taken, generator=generator)
    g = torch.randint(-3, 4, taken, generator=generator).to(dtype)
    with gs.Handle() as handle:
        y = gs.fuse(lambda x, indices: x.gather(axis, indices))(x, indices)
        found = torch.autograd.grad(y, x, g)
    assert "scatter along rows" in str(handle.last_operation)
    torch.testing.assert_close(found, torch.autograd.grad(x.gather(axis, indices), x, g))


@pytest.mark.parametrize("provider", ["native", "reference"])
def test_second_derivatives_through_a_scatter(provider):
    def function(x):
        return x.topk(40)[0] ** 2

    def second(f):
        (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return first, torch.autograd.grad((first * x).sum(), x)

    (x,) = leaves((2, 60))
    with gs.Handle(provider=provider):
        torch.testing.assert_close(second(gs.fuse(function)), second(function))


def test_the_gradient_of_a_sparse_slice_takes_two_kernels():
    (x,) = leaves((9000,))
    with gs.Handle() as handle:
        y = gs.fuse(lambda x: x[8000::-3000])(x)
        (found,) = torch.autograd.grad(y.sum(), x)
    assert "2 kernels" in str(handle.last_operation)
    assert found.nonzero()[:, 0].tolist() == [2000, 5000, 8000]


EMPTY = {
    "conv": (lambda x, w, b: F.conv2d(x, w, b, stride=2).relu(), (0, 3, 8, 8), (2, 3, 3, 3), (2,)),
    "two convs": (lambda x, w: F.conv1d(F.conv1d(x, w), w), (0, 2, 9), (2, 2, 3)),
    "batch": (lambda x, w: x @ w, (2, 0, 3), (3, 4)),
    "no columns": (lambda x, w: x @ w, (2, 5, 3), (3, 0)),
    "sum": (lambda x, w: (x @ w).sum(0) + (x @ w).prod(), (0, 3), (3, 4)),
    "scan": (lambda x, w: (x @ w).cumsum(1), (0, 3), (3, 4)),
    "top none": (lambda x: x.topk(0)[0], (2, 3)),
    "gather": (lambda x: x.gather(1, x[:, :0].long()), (2, 3)),
}


@pytest.mark.parametrize("case", EMPTY)
def test_empty_work_gives_gradients_of_zero(case):
    function, *shapes = EMPTY[case]
    inputs = leaves(*shapes)
    found = torch.autograd.grad(gs.fuse(function)(*inputs).sum(), inputs)
    torch.testing.assert_close(found, tuple(map(torch.zeros_like, inputs)))


def test_the_backward_products_are_ours():
    x, w = leaves((8, 16), (16, 4), dtype=torch.bfloat16)
    with gs.Handle() as handle:
        found = torch.autograd.grad(gs.matmul(x, w).sum(), (x, w))
    assert handle.last_operation.name.startswith("backward on ")
    torch.testing.assert_close(found, torch.autograd.grad((x @ w).sum(), (x, w)))


def test_the_backward_pass_sees_the_numbers_that_the_forward_pass_saw():
    (x,), scale = leaves((3,)), 2.0
    y = gs.fuse(lambda x: x * scale)(x)
    scale = 5.0
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2, 2]


def test_a_gradient_is_never_dropped_silently():
    (x,) = leaves((4, 4), dtype=torch.float32)
    with pytest.raises(RuntimeError, match="`out=` cannot record"):
        gs.matmul(x, x, out=torch.empty(4, 4))
    with pytest.raises(TypeError, match="would be lost"):
        gs.pack(x)
    with pytest.raises(gs.FusionError, match="quantising has no gradient"):
        gs.fuse(lambda x: gs.quantize(x, "int8", block=(1, 2)) @ x)(x).sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        gs.matmul(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), x.detach())


def frozen_scale(x):
    with torch.no_grad():
        scale, itself = (x @ x.T).abs().amax(1, keepdim=True), x.float()
    return itself * x / scale


def test_what_is_detached_has_no_gradient_at_all():
    x, frozen = leaves((3, 3), (3, 3))
    y, z = gs.fuse(lambda x, v: (x @ torch.detach(v), x.detach() * 2))(x, frozen)
    y.sum().backward()
    assert (x.grad is None, frozen.grad is None, z.requires_grad) == (False, True, False)


@pytest.mark.parametrize(
    "function",
    [
        frozen_scale,
        lambda x: x + (x.round() * 3 - x).detach() * x.detach().T[0, 0],
        lambda x: F.relu6(x) + F.hardtanh(x),
        lambda x: x.std(1) + x.var(False),
    ],
)
def test_gradients_that_stop_as_pytorchs_do(function):
    x, fused = torch.tensor([[0.0, 6, 1, -1], [2, 2, 2, 2]], requires_grad=True), gs.fuse(function)
    with torch.no_grad():
        torch.testing.assert_close(fused(x), function(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (fused, function)))
