"""The gradients of scans with other operators, and their place in PyTorch's tools."""

import math

import pytest
import torch

import gemmsmith as gs
from tests.support import slow

ENDS = [2, 2, 5]


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x, generator=generator).double().requires_grad_() for x in shapes]


def linear(**options):
    return lambda a, b, h: gs.linear_scan(a, b, 0, initial=h, **options)


CASES = {
    "cumprod": (lambda x: gs.cumprod(x, 0, ends=ENDS), (5, 2)),
    "cummax": (lambda x: gs.cummax(x, 0, segment_size=3, reverse=True), (5, 2)),
    "cummin": (gs.cummin, (3, 2)),
    "logcumsumexp": (lambda x: gs.logcumsumexp(x, 0, ends=ENDS, reverse=True), (5, 2)),
    "linear": (linear(), (5, 1), (5, 2), (2,)),
    "linear, in segments": (linear(segment_size=3, reverse=True), (), (5, 2), ()),
    "linear, each segment from its own": (linear(ends=ENDS), (5, 2), (5, 2), (3, 2)),
    "linear, one step": (linear(), (1, 2), (1, 2), (2,)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("provider", ["reference", *slow("native")])
def test_first_and_second_derivatives(name, provider):
    function, *shapes = CASES[name]
    with gs.Handle(provider=provider):
        assert torch.autograd.gradcheck(function, leaves(*shapes), fast_mode=True)
        assert torch.autograd.gradgradcheck(function, leaves(*shapes), fast_mode=True)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: x.cumprod(0), [2, 0, 3, 0, 5]),
        (lambda x: torch.cummax(x, 0).values, [1, 3, 3, 2, math.nan, 5]),
        (lambda x: x.cummin(-1)[0], [4, 4, 5, -math.inf, -math.inf]),
        (lambda x: x.logcumsumexp(0), [-300, 1, -math.inf, 400, 399]),
    ],
)
@pytest.mark.parametrize("provider", ["reference", *slow("native")])
def test_zeros_ties_and_extremes_have_pytorchs_gradients(function, values, provider):
    x, weights = torch.tensor(values).double().requires_grad_(), leaves(len(values))[0].detach()
    with gs.Handle(provider=provider):
        found, wanted = (
            torch.autograd.grad(f(x), x, weights) for f in (gs.fuse(function), function)
        )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("provider", ["reference", *slow("native")])
def test_an_infinite_gradient_reaches_only_the_extreme_that_was_taken(provider):
    def function(x):
        return torch.cummax(x, 0).values

    inf, x = math.inf, torch.tensor([0.0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0], requires_grad=True)
    weights = torch.tensor([1, 2, inf, -inf, 3, inf, -inf, 4, math.nan, 5, 6])
    with gs.Handle(provider=provider):
        found, wanted = (
            torch.autograd.grad(f(x), x, weights) for f in (gs.fuse(function), function)
        )
    torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.slow
def test_a_recurrence_is_compiled_and_mapped():
    def function(a, b, h):
        return gs.linear_scan(a.sigmoid(), b, initial=h, ends=ENDS) + gs.cummax(b, -1)

    given = leaves((3, 2, 5), (3, 2, 5), (3, 2))
    wanted = function(*given)
    for tool in (
        torch.vmap(function),
        torch.compile(function, backend="aot_eager", fullgraph=True),
    ):
        found = tool(*given)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), given, retain_graph=True) for y in (found, wanted))
        )
