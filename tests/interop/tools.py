"""Calls of every kind, and the tools that record or transform them. Eager is the oracle.

python -m tests.interop.tools [names of calls, of tools, or "cuda"]   # every pair of them
"""

import io
import sys
import traceback
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import gemmsmith as gs

ROWS = "rows"
"""The size that changes from call to call."""

_values = np.random.default_rng(0).standard_normal((32, 24)).astype("f4")
PACKED, HALF = gs.pack(_values), gs.pack(_values.astype("f2"))
INT8 = gs.quantize(_values, "int8", block=(None, 1))
INT4 = gs.pack(gs.quantize(_values, "uint4", block=(16, 1)))
NVFP4 = gs.quantize(_values, "nvfp4", block=(16, 1))
MXFP8 = gs.pack(gs.quantize(_values, "mxfp8", block=(32, 1)))
FILTER = gs.pack_filter(_values.reshape(-1)[:108].reshape(4, 3, 3, 3))


@gs.fuse
def layer(x, w, bias):
    return F.layer_norm(F.gelu(F.linear(x, w, bias)), bias.shape)


@gs.fuse
def in_numpy(x, w, *, scale):
    y = np.tanh(x @ w) * scale / x.shape[1] ** 0.5
    return y - y.max(1).values[:, None], y.argmax(1), np.square(y).mean()


@gs.fuse
def gated(x, w, act):
    a, b = (x.reshape(-1, 8) @ w).chunk(2, -1)
    return (act(a) * b).view(x.shape[0], -1)


@gs.fuse
def loss(h, e, labels):
    return -(h @ e.T).log_softmax(-1).gather(1, labels[:, None]).mean()


@gs.fuse
def experts(x, w, bias, ends):
    return gs.grouped_matmul(x, w, ends=ends) + gs.per_group(bias, ends)


@gs.fuse
def heads(x, w):
    return F.normalize(torch.einsum("thd,hdf->tf", F.rms_norm(x, (8,)), w))


@gs.fuse
def requantized(x, w):
    return gs.quantize(x, "int8", block=(1, None)) @ w


def _ends(x):
    return torch.arange(1, 4, device=x.device) * x.shape[0] // 3


def _labels(h):
    return torch.arange(h.shape[0], device=h.device) % 7


def _complex(x):
    return torch.complex(x, x.cos())


def _channels_last(x):
    return x.permute(0, 3, 1, 2)


CALLS = {
    "matmul": (gs.matmul, (ROWS, 8), (8, 6)),
    "batches": (gs.matmul, (ROWS, 1, 4, 8), (3, 8, 6)),
    "vector": (lambda x, v: gs.matmul(x, v, split_k=2), (ROWS, 8), (8,)),
    "gemm": (lambda a, b, c: gs.gemm(a, b.T, c, alpha=0.5, beta=2), (ROWS, 8), (6, 8), (6,)),
    "layer": (layer, (ROWS, 3, 8), (6, 8), (6,)),
    "numpy": (lambda x, w: in_numpy(x, w, scale=1.5), (ROWS, 9), (9, 6)),
    "gated": (lambda x, w: gated(x, w, F.silu), (ROWS, 2, 8), (8, 6)),
    "loss": (lambda h, e: loss(h, e, _labels(h)), (ROWS, 8), (7, 8)),
    "einsum": (heads, (ROWS, 3, 8), (3, 8, 6)),
    "activations": (lambda x: gs.leaky_relu(gs.gelu(x, "tanh"), 0.2), (ROWS, 8)),
    "reductions": (lambda x: (*gs.topk(x, 3), gs.logsumexp(x, 0)), (ROWS, 8)),
    "scans": (lambda x: gs.segment_sum(gs.cumsum(x, 0), 1, ends=[3, 8]), (ROWS, 8)),
    "conv": (lambda x, w: gs.conv(x, w, padding=1, stride=2), (ROWS, 3, 6, 6), (4, 3, 3, 3)),
    "conv_last": (lambda x: gs.conv(_channels_last(x), FILTER), (ROWS, 6, 6, 3)),
    "conv_grad": (lambda x, y: gs.conv_grad_weight(x, y, (4, 3, 2)), (ROWS, 3, 8), (ROWS, 4, 7)),
    "experts": (lambda x, w, b: experts(x, w, b, _ends(x)), (ROWS, 8), (3, 8, 6), (3, 6)),
    "lists": (lambda a, b: gs.grouped_matmul([a, b.T], [b, b]), (ROWS, 8), (8, 6)),
    "grouped": (lambda x, w, b: layer.grouped([x, -x], [w, w], [b, b]), (ROWS, 8), (6, 8), (6,)),
    "complex": (lambda a, b: gs.matmul(_complex(a).conj(), _complex(b)).abs(), (ROWS, 8), (8, 6)),
    "bfloat16": (lambda a, b: gs.matmul(a.bfloat16(), b.bfloat16()), (ROWS, 8), (8, 6)),
    "packed": (lambda x: (gs.matmul(x, PACKED), gs.matmul(x, HALF)), (ROWS, 32)),
    "quantized": (lambda x: [gs.matmul(x, w) for w in (INT8, INT4, NVFP4, MXFP8)], (ROWS, 32)),
    "requantized": (lambda x: requantized((x * 9).int().float(), INT8) + x[:, :24], (ROWS, 32)),
}


def arguments(shapes, rows, device, stack=()):
    generator = torch.Generator().manual_seed(rows)
    sized = [[rows if size is ROWS else size for size in shape] for shape in shapes]
    return [torch.randn(*stack, *shape, generator=generator).to(device) for shape in sized]


def total(results):
    return sum(x.float().sin().sum() for x in tree_leaves(results) if x.is_floating_point())


def with_gradients(function, args):
    args = [x.detach().requires_grad_() for x in args]
    results = function(*args)
    return tree_leaves(results), torch.autograd.grad(total(results), args)


def close(found, wanted, tolerance=1e-4):
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def agree(made, function, args):
    close(with_gradients(made, args), with_gradients(function, args))


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = lambda *args: function(*args)  # 2.11's Dynamo fails on a fused attribute

    def forward(self, *args):
        return self.function(*args)


def compiled(backend, *rows, **options):
    def check(function, shapes, device):
        torch.compiler.reset()
        whole = torch.compile(function, backend=backend, fullgraph=True, **options)
        with torch._dynamo.config.patch(recompile_limit=1):
            for count in rows:
                agree(whole, function, arguments(shapes, count, device))

    return check


def exported(rows, *, is_dynamic=False, strict=False, decompose=False):
    def check(function, shapes, device):
        size = torch.export.Dim("rows", min=2)
        axes = tuple({0: size} if shape[0] is ROWS else None for shape in shapes)
        example, options = arguments(shapes, 5, device), {"strict": strict}
        options["dynamic_shapes"] = (axes,) if is_dynamic else None
        program = torch.export.export(Model(function), tuple(example), **options)
        torch.export.save(program.run_decompositions() if decompose else program, f := io.BytesIO())
        args = [-x for x in arguments(shapes, rows, device)]
        agree(torch.export.load(f).module(), function, args)

    return check


def recorded(rows, **options):
    def check(function, shapes, device):
        graph = make_fx(Model(function).forward, **options)(*arguments(shapes, 5, device))
        agree(graph, function, [-x for x in arguments(shapes, rows, device)])

    return check


def jit_trace(function, shapes, device):
    args = arguments(shapes, 5, device)
    module = torch.jit.trace(Model(lambda *xs: tuple(tree_leaves(function(*xs)))), tuple(args))
    torch.jit.save(module, file := io.BytesIO())
    agree(torch.jit.load(io.BytesIO(file.getvalue())), function, [-x for x in args])


def _forms(results):
    return [(x.shape, x.dtype, x.stride()) for x in tree_leaves(results)]


def fake(function, shapes, device):
    args = arguments(shapes, 5, device)
    with FakeTensorMode() as mode:
        results, gradients = with_gradients(function, map(mode.from_tensor, args))
    assert _forms(results) == _forms(function(*args))
    assert [(x.shape, x.device) for x in gradients] == [(x.shape, x.device) for x in args]
    assert all(x.device == args[0].device for x in results)


def meta(function, shapes, device):
    results = function(*arguments(shapes, 5, "meta"))
    assert all(x.is_meta for x in tree_leaves(results))
    assert _forms(results) == _forms(function(*arguments(shapes, 5, device)))


def grad(function, shapes, device):
    args = arguments(shapes, 5, device)
    found = torch.func.grad(lambda xs: total(function(*xs)))(tuple(args))
    close(found, with_gradients(function, args)[1])


def vmap(*batched):
    def check(function, shapes, device):
        chosen = {i % len(shapes) for i in batched}
        axes = tuple(0 if i in chosen else None for i in range(len(shapes)))
        stacks = arguments(shapes, 5, device, stack=(3,))
        args = [x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]

        def both(*xs):
            gradients = torch.func.grad(lambda xs: total(function(*xs)))(xs)
            return tree_leaves((function(*xs), gradients))

        found = torch.vmap(both, axes)(*args)
        for i in range(3):
            entry = [x if axis is None else x[i] for x, axis in zip(args, axes, strict=True)]
            close([x[i] for x in found], tree_leaves(with_gradients(function, entry)))

    return check


def functionalize(function, shapes, device):
    args = arguments(shapes, 5, device)
    close(torch.func.functionalize(function)(*args), function(*args))


def subclass(function, shapes, device):
    args = arguments(shapes, 5, device)
    found = tree_leaves(function(*(TwoTensor(x, -x) for x in args)))
    close([x.a for x in found], tree_leaves(function(*args)))
    close([x.b for x in found], tree_leaves(function(*(-x for x in args))))


TOOLS = {
    "eager": compiled("eager", 5),
    "aot_eager": compiled("aot_eager", 5),
    "inductor": compiled("inductor", 5),
    "gemmsmith": compiled("gemmsmith", 5),
    "dynamic": compiled("aot_eager", 5, 11, 13, dynamic=True),
    "dynamic_inductor": compiled("inductor", 5, 11, dynamic=True),
    "dynamic_gemmsmith": compiled("gemmsmith", 5, 11, dynamic=True),
    "export": exported(5),
    "export_dynamic": exported(11, is_dynamic=True),
    "export_strict": exported(11, is_dynamic=True, strict=True, decompose=True),
    "make_fx": recorded(5),
    "pre_dispatch": recorded(5, pre_dispatch=True),
    "symbolic": recorded(11, tracing_mode="symbolic"),
    "jit": jit_trace,
    "fake": fake,
    "meta": meta,
    "grad": grad,
    "vmap_first": vmap(0),
    "vmap_last": vmap(-1),
    "vmap_all": vmap(0, 1, 2),
    "functionalize": functionalize,
    "subclass": subclass,
}


def check(call, tool, device="cpu"):
    function, *shapes = CALLS[call]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # `torch.jit`
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's export, of its own code
        TOOLS[tool](function, shapes, device)


def main(names):
    failures = 0
    for tool in [name for name in TOOLS if name in names] or TOOLS:
        for call in [name for name in CALLS if name in names] or CALLS:
            try:
                check(call, tool, "cuda" if "cuda" in names else "cpu")
            except Exception as error:
                failures += 1
                print(f"{tool} {call}: {type(error).__name__}: {error!s:.300}", flush=True)
                if "-v" in names:
                    traceback.print_exc()
    print(failures, "failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
