"""A traced function sees PyTorch's tensors, modules and modes as the undecorated one would."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs
from gemmsmith.interop.torch import autocast
from tests.interop import samples

X = torch.tensor([[-1.0, 2.0], [3.0, -4.0]])
REFUSED_AT_FIRST = ("batch_norm", "__getitem__", "tensor_split")
"""Their first samples are of training, of indexing by a list, and of splitting by a tensor."""


def assert_same(fused, *args):
    for _ in range(2):  # the second takes any shortcut
        torch.testing.assert_close(fused(*args), fused.__wrapped__(*args))


def test_a_submodules_attributes_and_mode():
    class Doubling(nn.Module):
        def forward(self, x):
            return x * (1 + self.training)

    model = nn.Sequential(nn.LeakyReLU(0.5), Doubling())
    fused = gs.fuse(lambda x: model(x @ x))
    for model[0].negative_slope, is_training in [(0.5, True), (0.25, True), (0.25, False)]:
        model.train(is_training)
        assert_same(fused, X)


def test_the_default_dtype():
    fused = gs.fuse(lambda x: x / 3)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert_same(fused, X.int())
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_gradient_mode():
    fused = gs.fuse(
        lambda x: x * (1 + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled())
    )
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(fused, X)


def test_a_trace_without_gradients_does_not_serve_a_call_with_them():
    fused, x = gs.fuse(lambda x: x * x.detach()), X.clone().requires_grad_()
    with torch.no_grad():
        fused(x)
    torch.testing.assert_close(torch.autograd.grad(fused(x).sum(), x)[0], X)


def test_a_pure_function_is_traced_once(traces):
    fused = gs.fuse(lambda x, dtype: F.relu(F.linear(x, x)).to(dtype) + torch.tanh(x))
    for _ in range(3):
        fused(X.clone().requires_grad_(), torch.float64).sum().backward()
    assert len(traces) == 2  # one for each pass


def kinds(*values):
    classes = torch.Tensor, nn.Parameter, gs.Packed, da.Array
    return [(torch.is_tensor(x), *(isinstance(x, kind) for kind in classes)) for x in values]


@pytest.mark.parametrize("given", [(X, nn.Parameter(X)), (da.ones((2, 2)), np.ones((2, 2)))])
def test_a_traced_value_passes_for_the_real_one(given):
    seen = []
    gs.fuse(lambda x, w: seen.append(kinds(x, w, x @ w, x.sum())) or x @ w)(*given)
    assert seen == [kinds(*given, given[0] @ given[1], given[0].sum())]


def test_one_layout_of_several_kinds():
    fused = gs.fuse(lambda x, w: x * (isinstance(w, nn.Parameter) + 2 * isinstance(w, np.ndarray)))
    with torch.no_grad():
        for w in (X, nn.Parameter(X), X.numpy()):
            assert_same(fused, X, w)


def test_what_reaches_pytorchs_own_kernels_is_refused():
    def function(x):
        with torch._C.DisableTorchFunction():
            return torch.relu(x)

    with pytest.raises(gs.FusionError, match="relu"):
        gs.fuse(function)(X)


def test_autocast_comes_and_goes():
    fused = gs.fuse(lambda x, w: F.relu(F.linear(x, w / 3)))
    for is_enabled, dtype in [(True, torch.bfloat16), (False, None), (True, torch.float16)]:
        with torch.autocast("cpu", dtype, is_enabled):
            assert_same(fused, X, X)
            assert_same(fused, X.double(), X.double())


def test_autocast_inside_a_function_with_its_gradients():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ x
            with torch.autocast("cpu", enabled=False):
                return y, x @ x

    x = X.clone().requires_grad_()
    found, wanted = gs.fuse(function)(x), function(x)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(sum(y).sum(), x) for y in (found, wanted)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_function_gives_the_dtypes_of_autocast(device, dtype, monkeypatch, request):
    """Fake tensors show what it does on a GPU."""
    monkeypatch.setattr(autocast, "device_of_call", lambda: device)
    known = [op for op in samples.OPERATORS if op.name.split(".")[-1] not in REFUSED_AT_FIRST]
    cases = [(op, *samples.samples(op, dtype, False)[0]) for op in known if dtype in op.dtypes]
    request.addfinalizer(partial(torch.set_autocast_enabled, device, False))
    request.addfinalizer(
        partial(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
    )
    torch.set_autocast_dtype(device, torch.bfloat16)
    torch.set_autocast_enabled(device, True)

    def fake(x):
        return torch.empty(x.shape, dtype=x.dtype, device=device)

    for op, args, kwargs in cases:
        function = samples.spellings(op)["function"]
        found = samples.traced(function, args, kwargs, kernels=False)
        with FakeTensorMode():
            args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
            wanted = function(*args, **kwargs)
        assert [x.dtype for x in tree_leaves(found)] == [x.dtype for x in tree_leaves(wanted)], (
            op.name
        )


def test_a_numpy_operand_may_change_before_the_backward_pass():
    x, scale, w = (
        X.clone().requires_grad_(),
        np.array(2, np.float32),
        np.ones((2, 9000), np.float32),
    )
    y = gs.fuse(lambda x, scale, w: x @ w * scale)(x, scale, w)
    scale[...], w[...] = 100, 0
    assert (torch.autograd.grad(y.sum(), x)[0] == 18000).all()


def test_the_tensor_class_may_be_tested_for_but_not_called(traces):
    testing = gs.fuse(lambda x: x * isinstance(x, torch.Tensor))
    for _ in range(2):
        assert_same(testing, nn.Parameter(X, requires_grad=False))
    assert len(traces) == 1
    drawing = gs.fuse(lambda x: x * torch.Tensor(1).uniform_().item())
    assert not torch.equal(drawing(X), drawing(X))
