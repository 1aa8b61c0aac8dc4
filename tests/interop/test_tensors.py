"""Tensors in and out, and PyTorch's functions inside `fuse`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.interop.torch.tensors import to_array
from tests import processes


def whole(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_tensors_give_tensors(dtype):
    a, b = whole(5, 7, dtype=dtype), whole(6, 7, dtype=dtype).T
    torch.testing.assert_close(gs.matmul(a, b), a @ b, rtol=0, atol=0)
    torch.testing.assert_close(gs.matmul(a, gs.pack(b)), a @ b, rtol=0, atol=0)
    assert to_array(b).ctypes.data == b.data_ptr()


def test_every_operation():
    a, b, ends = whole(6, 8), whole(8, 4), torch.tensor([2, 6])
    image, filter = whole(1, 2, 5, 5), whole(3, 2, 3, 3)
    pairs = [
        (gs.gemm(a, b, a[:, :4], alpha=torch.tensor(2.0), beta=3), 2 * a @ b + 3 * a[:, :4]),
        (gs.matmul(a.to(torch.float8_e4m3fn), b.to(torch.float8_e5m2)), a @ b),
        (gs.matmul(a, b, out_dtype=torch.float64), (a @ b).double()),
        (gs.matmul(a[0], a[0]), a[0] @ a[0]),
        (gs.grouped_matmul([a, a[:2]], [b, b])[1], a[:2] @ b),
        (gs.grouped_matmul(a, torch.stack([b, b]), ends=ends), a @ b),
        (gs.per_group(a[:2], ends), a[[0, 0, 1, 1, 1, 1]]),
        (gs.conv(image, gs.pack_filter(filter)), F.conv2d(image, filter)),
        (gs.cumsum(a, 1), a.cumsum(1)),
        (gs.segment_sum(a, 0, ends=ends)[1], a[2:].sum(0)),
        (gs.relu(a), a.relu()),
        (gs.topk(a, 2)[0], a.topk(2).values),
        (gs.matmul(a, gs.quantize(torch.eye(8), "int8", block=(None, 1))), a),
    ]
    for found, wanted in pairs:
        torch.testing.assert_close(found, wanted)


def test_lazy_views():
    z = torch.tensor([[2 + 1j, 3j]])
    assert gs.matmul(z, z.conj().T).tolist() == [[14]]
    assert gs.fuse(lambda x: x + 1)(z.conj().imag).tolist() == [[0, -2]]
    assert "1 kernel," in str(gs.fuse(lambda a, b: a @ b).plan(z, z.conj().T))


def test_out_bumps_the_version():
    x = torch.ones(2, 2, requires_grad=True)
    saved = torch.ones(2, 2)
    y = (x * saved).sum()
    assert gs.matmul(np.eye(2, dtype="f4"), np.eye(2, dtype="f4"), out=saved) is saved
    assert saved.tolist() == [[1, 0], [0, 1]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


FUNCTIONS = [
    lambda z, v: F.gelu(z + v, approximate="tanh") * torch.sigmoid(z) - F.silu(z).abs(),
    lambda z, v: torch.where(z > 0, z, 0.5 * v).clamp(-1, 2).masked_fill(z == 1, -9.0),
    lambda z, v: F.layer_norm(z, (4,), v, v).softmax(-1) + F.log_softmax(z, dim=0),
    lambda z, v: (z.sum(dim=1, keepdim=True), z.mean(0), z.var(1), z.amax((0, 1)), z.logsumexp(1)),
    lambda z, v: (*z.max(1), *z.min(dim=0), z.argmax(), z.topk(2).values, z.cumsum(1)),
    lambda z, v: (z.t().unsqueeze(0).permute(2, 0, 1).flatten(1), z.view(2, -1).transpose(0, 1)),
    lambda z, v: torch.mul(*z.chunk(2, dim=-1)).pow(2).add_(1).rsqrt() / z.size(1),
    lambda z, v: (z.half() * 2.5, z.bfloat16() + v.half(), z.int() / 2, z.long() * v, z > 0),
    lambda z, v: (z.to(torch.int8) + 1, z.int().exp(), z.half() * v.sum().double(), (z > 0).sum()),
    lambda z, v: (F.linear(z, z, v[0]), torch.addmm(v, z.T, z, alpha=2), 1 - z, 2 / (z + 0.5)),
    lambda z, v: (z.gather(1, z.argmin(1, keepdim=True)), v.expand(2, -1), F.leaky_relu(z, 0.1)),
    lambda z, v: (np.tanh(z), gs.relu(z).to(z.dtype), torch.outer(v, v)),
]


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_torch_functions_trace(function):
    a, b, v = whole(6, 8) / 2, whole(8, 4) / 2, whole(4)
    found = gs.fuse(lambda a, b, v: function(a @ b, v))(a, b, v)
    torch.testing.assert_close(found, function(a @ b, v))


def test_a_changed_number_and_a_nested_function():
    inner = gs.fuse(lambda z: z.relu() * scale)
    outer, a = gs.fuse(lambda a: inner(a @ a)), whole(3, 3)
    for scale in (2, 5):
        torch.testing.assert_close(outer(a), (a @ a).relu() * scale)


def test_odd_tensors():
    a = whole(3, 3)
    for odd in (a.to_sparse(), a.to("meta"), a.to(torch.float8_e4m3fnuz)):
        with pytest.raises(TypeError, match="supported"):
            gs.matmul(a, odd)


def test_importing_gemmsmith_imports_neither_library():
    processes.run("import sys, gemmsmith; assert not {'torch', 'dask'} & sys.modules.keys()")


def through_aliases(x):
    y = x @ x.mT
    torch.relu_(F.dropout(y.float(), training=False)).add_(1)
    return y[None].squeeze((0, 1))


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("function", [through_aliases, F.softmax, lambda x: F.log_softmax(x[0])])
def test_the_corners_of_pytorchs_functions(function):
    x = whole(2, 3, 4)
    torch.testing.assert_close(gs.fuse(function)(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.view(torch.int32),
        lambda y: y.t_(),
        lambda y: y.contiguous().add_(1) + y,
        lambda y: y.detach().add_(y),
    ],
)
def test_what_a_trace_cannot_follow_is_refused(function):
    with pytest.raises(gs.FusionError):
        gs.fuse(lambda x: function(x + 1))(whole(3, 3))
