"""PyTorch's compilers, recorders and transforms give what eager gives, or refuse."""

import gc
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import gemmsmith as gs
import gemmsmith.torch
from tests import processes
from tests.interop import tools
from tests.interop.tools import close

FUSED = torch.ops.gemmsmith.fused.default
SCALE = 2.0
X, W = tools.arguments([(5, 8), (8, 6)], 5, "cpu")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def whole(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    ("tool", "calls"),
    {
        "eager": "packed",
        "aot_eager": "gemm grouped",
        "inductor": "conv_last",
        "gemmsmith": "matmul",
        "dynamic": "numpy",
        "export_dynamic": "layer loss scans",
        "export_strict": "packed",
        "make_fx": "lists complex requantized",
        "pre_dispatch": "matmul",
        "symbolic": "gemm",
        "jit": "gemm packed",
        "fake": "conv_last",
        "meta": "layer experts",
        "grad": "layer quantized",
        "vmap_first": "gated loss conv complex",
        "vmap_last": "experts",
        "functionalize": "matmul",
        "subclass": "layer",
    }.items(),
)
def test_a_tool_agrees_with_eager(tool, calls):
    """Compiling kernels takes most of the time, so only the compilers get them here."""
    with gs.Handle(provider="native" if tool in ("inductor", "gemmsmith", "fake") else "reference"):
        for call in calls.split():
            tools.check(call, tool)


class Seen(TorchDispatchMode):
    def __init__(self):
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(str(operator))
        return operator(*args, **kwargs or {})


def test_a_mode_sees_one_operator_for_each_pass_even_when_warm():
    x = X.clone().requires_grad_()
    wanted, _ = gs.matmul(X, W), gs.matmul(X, W)
    with Seen() as seen:
        found = gs.matmul(X, W)
        torch.autograd.grad(gs.matmul(x, W), x, wanted)
    assert [name for name in seen.operators if "detach" not in name] == [str(FUSED)] * 3
    close(found, wanted)


def test_a_mode_that_only_looks_on_refuses_nothing():
    with Seen():
        gs.matmul(X, gs.pack(W), out=(out := np.empty((5, 6), "f4")))
    close(torch.from_numpy(out), X @ W)


def test_an_optimised_models_weights_are_operands():
    model = gs.torch.optimize(torch.nn.Sequential(torch.nn.Linear(8, 6, False)), weights="int8")
    for weight in (model[0].weight, model.state_dict()["0.weight"]):
        close(gs.matmul(weight, X.T), model(X).T)
        close(gs.matmul(X[:, :6], gs.pack(weight)), X[:, :6] @ weight)


def test_a_plain_call_does_not_go_through_the_dispatcher():
    def count(x):
        with torch.profiler.profile() as profile, torch.device("cpu"):
            gs.matmul(x, W), gs.matmul(x, W)
        return [event.name for event in profile.events()].count("gemmsmith::fused")

    assert count(X) == count(torch.nn.Parameter(X)) == 0
    assert count(X.as_subclass(Tagged)) >= 2


def test_vmap_makes_one_call():
    graph = make_fx(lambda x, w: torch.vmap(gs.matmul, (0, None))(x, w))(X, W).graph
    assert len(graph.find_nodes(op="call_function", target=FUSED)) == 1
    assert torch.vmap(gs.matmul, (0, None))(X[:0], W).shape == (0, 6)


def test_gradients_of_gradients():
    def function(x):
        return torch.tanh(x @ W).square().sum()

    fused = gs.fuse(lambda x, w: torch.tanh(x @ w).square().sum())

    def twice(f):
        return torch.func.jacrev(torch.func.jacrev(f))(X[0])

    close(twice(lambda x: fused(x, W)), twice(function))


def test_the_backward_pass_of_an_eager_call_is_transformed_too():
    y, seeds = gs.matmul(x := X.clone().requires_grad_(), W), torch.randn(3, 5, 6)
    found = torch.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True)[0])(seeds)
    close(found, seeds @ W.T)
    with pytest.raises(RuntimeError, match="Batching rule not implemented for gemmsmith::fused"):
        torch.autograd.grad(y, x, seeds, is_grads_batched=True)


def test_forward_mode_is_refused_and_never_zero():
    for function in (gs.matmul, make_fx(lambda x, w: gs.matmul(x, w))(X, W)):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (X, W), (X, W))


def test_the_operator_passes_pytorchs_own_checks():
    graph = make_fx(lambda x, w: gs.matmul(x, w))(X, W).graph
    (node,) = graph.find_nodes(op="call_function", target=FUSED)
    torch.library.opcheck(node.target, (node.args[0], [X.clone().requires_grad_(), W], []))


class Tagged(torch.Tensor):
    pass


def test_a_subclass_keeps_its_class_and_is_known_by_it():
    fused = gs.fuse(lambda x, w: x @ w * (2 if isinstance(x, Tagged) else 1))
    found = fused(X.as_subclass(Tagged), W)
    assert type(found) is Tagged
    close(found.as_subclass(torch.Tensor), 2 * X @ W)


def test_a_compiled_call_knows_a_parameter():
    fused = gs.fuse(lambda x, w: x @ w * (2 if isinstance(w, torch.nn.Parameter) else 1))
    close(whole(fused)(X, torch.nn.Parameter(W)), 2 * X @ W)
    close(whole(fused)(X, W), X @ W)


def test_the_public_operations_compile_on_their_own():
    close(whole(gs.matmul)(X, W), X @ W)
    close(whole(gs.relu)(X), X.relu())


class Weights(NamedTuple):
    w: torch.Tensor
    scale: float


def test_arguments_of_every_form_compile():
    rows = slice(1, 3)
    close(whole(gs.fuse(lambda x, rows: x[rows]))(X, rows), X[rows])
    fused = gs.fuse(lambda x, p, more: (x @ p.w * p.scale + more["b"][0]).astype(more["dtype"]))

    def function(x, w):
        return fused(x, Weights(w, 3.0), {"b": [1], "dtype": np.float64})

    close(whole(function)(X, W), (3 * X @ W + 1).double())


def test_out_is_written():
    def function(x, w, out):
        return gs.matmul(x, w, out=out) + 1

    for tool in (whole(function), make_fx(function)(X, W, torch.empty(5, 6, dtype=torch.float64))):
        out = torch.zeros(5, 6, dtype=torch.float64)
        close((tool(-X, W, out), out), (1 - (X @ W).double(), -(X @ W).double()))


def test_autocast_is_obeyed_in_a_graph():
    fused = gs.fuse(lambda x, w: F.relu(x @ w))
    compiled = whole(fused)
    for is_on in (False, True, False):
        with torch.autocast("cpu", enabled=is_on):
            close(compiled(X, W), fused(X, W), 0)


@gs.fuse
def scaled(x, w):
    return x @ w * SCALE


def test_a_changed_global_compiles_again(monkeypatch):
    """Inductor has caches, which the same graph from Dynamo must not hit."""
    counter = CompileCounterWithBackend("inductor")
    compiled = whole(lambda x, w: scaled(x, w), counter)
    for scale, frames in ((SCALE, 1), (SCALE, 1), (3.0, 2)):
        monkeypatch.setitem(globals(), "SCALE", scale)
        close(compiled(X, W), X @ W * scale)
        assert counter.frame_count == frames


def test_closures_of_one_function_are_told_apart():
    fused = gs.fuse(lambda x, w, act: act(x @ w))
    compiled = whole(lambda act: fused(X, W, act))
    for scale in (2, 3):
        close(compiled((lambda s: lambda y: y * s)(scale)), X @ W * scale)


class Settings:
    def __init__(self):
        self.scale = 1.0


@pytest.mark.parametrize("place", ["global", "cell", "item", "attribute", "vars"])
def test_an_assignment_inside_the_graph_is_seen(place, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    cell, items, owner = 1.0, {"scale": 1.0}, Settings()
    fused = gs.fuse(lambda x, w: x @ w * (SCALE * cell * items["scale"] * owner.scale))

    def function(x, w):
        global SCALE
        nonlocal cell
        if place == "global":
            SCALE = 5.0
        elif place == "cell":
            cell = 5.0
        elif place == "item":
            items["scale"] = 5.0
        elif place == "attribute":
            owner.scale = 5.0
        else:
            owner.__dict__["scale"] = 5.0
        return fused(x, w)

    close(whole(fused)(X, W), X @ W)
    close(torch.compile(function, backend="aot_eager")(X, W), X @ W * 5)


def test_state_with_no_guard_breaks_the_graph():
    scales = np.ones(2)
    fused = gs.fuse(lambda x, w: np.tanh(x @ w) * float(scales.sum()))
    with pytest.raises(Unsupported, match="may read state"):
        whole(lambda x, w: fused(x, w))(X, W)
    compiled = torch.compile(lambda x, w: fused(x + 1, w) + 1, backend="aot_eager")
    for scales[0] in (2.0, 3.0):
        close(compiled(X, W), torch.tanh((X + 1) @ W) * scales.sum() + 1)


def test_what_cannot_be_in_a_graph_runs_eagerly():
    packed, array = gs.pack(W), W.numpy()
    quantizing = gs.fuse(lambda x: gs.quantize(x, "int8", block=(None, 1)))

    def function(x, w):
        made = gs.pack(w * 2), gs.quantize(w, "int8", block=(None, 1)), quantizing(w), array
        results = [gs.matmul(x, operand) for operand in made]
        with gs.Handle(provider="reference") as handle:
            results.append(gs.fuse(lambda x, w: x @ w)(x, w))
        results.append(gs.per_group(x, (w[0, :5] > 0).cumsum(0)))
        results.append(x + float(gs.matmul(array.T, array).sum()))
        return results, x @ packed, "reference" in str(handle.last_operation)

    compiled = torch.compile(function, backend="aot_eager")
    for w in (W, -W):
        close(compiled(X, w), function(X, w))


def test_a_compiled_call_raises_the_eager_error():
    with pytest.raises(ValueError, match="inner sizes 8 and 5"):
        torch.compile(lambda x: gs.matmul(x, x), backend="aot_eager")(X)


def test_a_compiled_weight_is_neither_copied_nor_kept():
    values = np.ones((8, 6), np.int8)
    weight = gs.Quantized(values, np.ones((1, 6), "f4"), format="int8", block=(None, 1))
    compiled = whole(lambda x, weight: gs.matmul(x, weight))
    for values[:] in (1, 2):
        close(compiled(X, weight), X @ torch.from_numpy(values).float())
    close(compiled(X, gs.pack(W)), X @ W)
    alive = weakref.ref(weight)
    del weight
    torch.compiler.reset()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: gs.matmul(x, gs.pack(w)),
        lambda x, w: gs.matmul(x, gs.quantize(w, "int8", block=(None, 1))),
        lambda x, w: gs.matmul(gs.Planar(x, x), w),
        lambda x, w: gs.fuse(lambda x: gs.quantize(x, "int8", block=(None, 1)))(x),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_tensors_values_are_never_frozen_into_a_graph(function):
    for tool in (
        make_fx(function),
        torch.vmap(lambda x, w: function(x, w), chunk_size=1),
        lambda *args: torch.jit.trace(function, args),
        lambda *args: function(*(x.to("meta") for x in args)),
    ):
        with pytest.raises(NotImplementedError, match="must have real values"):
            tool(X[None], W[None])


def test_a_recorded_graph_refuses_other_operands():
    graph = make_fx(lambda x, w: gs.matmul(x, w))(X, W)
    for x in (X[:3], X.double()):
        with pytest.raises(ValueError, match=r"recorded for a float32 tensor of shape \(5, 8\)"):
            graph(x, W)
    with pytest.raises(TypeError, match="make_fx"):
        torch.fx.symbolic_trace(lambda x: gs.matmul(x, x))
    with FakeTensorMode(), pytest.raises(ValueError, match="one device, not cpu and cuda:0"):
        gs.matmul(torch.ones(5, 8), torch.ones(8, 6, device="cuda:0"))


def test_recorded_ends_are_checked_at_each_call():
    def function(x, ends):
        return gs.per_group(x, ends)

    graph = make_fx(function)(X[:2], torch.tensor([1, 3]))
    close(graph(X[:2], torch.tensor([2, 3])), X[[0, 0, 1]])
    with pytest.raises(ValueError, match="must end at 3"):
        graph(X[:2], torch.tensor([2, 4]))
    with FakeTensorMode(), pytest.raises(NotImplementedError, match="values of `ends`"):
        function(torch.ones(2, 8), torch.ones(2, dtype=torch.int64))


def test_an_exported_program_runs_in_another_process_on_another_machine(tmp_path):
    weights = tools.INT8, tools.INT4
    model = torch.nn.Linear(32, 24)
    model.forward = lambda x: sum(
        (gs.matmul(x, weight) for weight in weights), gs.matmul(x, model.weight.T)
    )
    sizes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(model, (torch.ones(4, 32),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x := torch.randn(7, 32), model(x).detach()), tmp_path / "wanted.pt")
    processes.run(
        f"""
        import torch, gemmsmith.torch
        x, wanted = torch.load({str(tmp_path / "wanted.pt")!r})
        model = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        torch.testing.assert_close(model(x), wanted, atol=1e-4, rtol=1e-4)
        """,
        GEMMSMITH_ISA="portable",
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda x: gs.matmul(x, x),
        lambda x: gs.matmul(x.requires_grad_(), x).sum().backward() or x.requires_grad_(False),
        lambda x: gs.matmul(torch.ones_like(x), torch.ones_like(x), out=x),
        lambda x: gs.grouped_matmul([x], [x]),
        lambda x: gs.pack(x),
        lambda x: gs.quantize(x, "int8", block=(None, 1)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_operand_stays_resizable(read, dtype):
    read(x := torch.ones(2, 2, dtype=dtype))
    assert x.resize_(64, 64).shape == (64, 64)


def test_a_result_is_resizable():
    fused = gs.fuse(lambda x, w: x @ w)
    for x in (X, X, X.clone().requires_grad_()):
        for y in (fused(x, W), fused(x, w=W)):
            assert y.detach().untyped_storage().resizable()


def test_memory_that_an_operand_keeps_cannot_move():
    plane, codes = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.int8)
    gs.Planar(plane, plane), gs.Quantized(codes, torch.ones(2), format="int8", block=(None, 1))
    for x in (plane, codes):
        with pytest.raises(RuntimeError, match="not resizable"):
            x.resize_(64, 64)


def test_a_tensor_whose_storage_was_freed_is_refused():
    gs.matmul(x := X.clone(), W)
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory"):
        gs.matmul(x, W)
