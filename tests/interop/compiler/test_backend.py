"""The back end for `torch.compile`, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gemmsmith as gs
from gemmsmith.graph.operations import OPERATIONS
from tests.interop.compiler.checks import compiled
from tests.interop.models import TOKENS, bert, small


def test_each_activation_module_joins_its_product(names):
    """Those of `torch.nn` whose names are in the table, with their gradients."""
    declared = {name.replace("_", ""): name for name, x in OPERATIONS.items() if not x.ufunc}
    modules = {declared[x.lower()]: getattr(nn, x)() for x in dir(nn) if x.lower() in declared}

    def model(x, w):
        return [module(x @ w) for module in modules.values()]

    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)
    with gs.Handle(provider="reference"):
        results = [each(x, w) for each in (model, compiled(model), gs.fuse(model))]
        found = [(y, torch.autograd.grad(sum(y).sum(), x)) for y in results]
    torch.testing.assert_close(found[1:], [found[0]] * 2)
    assert len(modules) >= 7
    assert sorted(names[: len(modules)]) == sorted(f"fused_mm_{name}" for name in modules)


def test_the_back_end_is_registered():
    model, x = small(), torch.randn(3, 64)
    with gs.Handle() as handle:
        torch.testing.assert_close(torch.compile(model, backend="gemmsmith")(x), model(x))
    assert handle.last_operation is not None


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.sweep(2)
def test_an_encoder(weights, names):
    model = gs.torch.optimize(bert(), weights) if weights else bert()
    with torch.no_grad():
        wanted = [model(TOKENS[:, :n]).last_hidden_state for n in (6, 4, 3)]
        fast = compiled(model)
        torch.testing.assert_close(
            [fast(TOKENS[:, :n]).last_hidden_state for n in (6, 4, 3)], wanted
        )
    linear = "fused_quantized_linear" if weights else "fused_addmm"
    for name in (f"{linear}_gelu", f"{linear}_add_native_layer_norm"):
        assert name in names[: len(names) // 2] and name in names[len(names) // 2 :]  # and symbolic


def test_an_optimised_model_sees_new_weights_and_has_gradients(names):
    model, x = gs.torch.optimize(small()), torch.randn(2, 3, 64, requires_grad=True)
    gs.torch.optimize(model[0], "int4")
    fast, inputs = compiled(model), (x, model[0].bias, model[2].weight)
    for _ in range(2):
        torch.testing.assert_close(
            *(torch.autograd.grad(f(x).square().sum(), inputs) for f in (fast, model))
        )
        model.load_state_dict(small().state_dict())
    assert "fused_quantized_linear_gelu" in names


def test_no_product_is_left_to_pytorch():
    def attention(x, w):
        heads = (x @ w).view(2, 5, 2, 4).transpose(1, 2)
        return ((heads @ heads.mT / 2).softmax(-1) @ heads).sum() + w[0] @ (w @ w[1])

    x, w = torch.randn(2, 5, 8), torch.randn(8, 8, requires_grad=True)
    fast = compiled(attention)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x, w), w) for f in (fast, attention)), rtol=1e-4, atol=1e-4
    )
    with torch.profiler.profile() as profile:
        fast(x, w).backward()
    run = {event.name.removeprefix("aten::") for event in profile.events()}
    assert "sum" in run and not run & {"mm", "bmm", "addmm", "mv", "dot", "_softmax"}


def test_a_residual_block_that_works_in_place_and_its_gradients(names):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.relu = (
                nn.Conv2d(4, 4, 3, padding=1),
                nn.BatchNorm2d(4),
                nn.ReLU(True),
            )

        def forward(self, x):
            y = self.norm(self.conv(x))
            y += x
            return self.relu(y).sort().values

    model, x = Block().eval(), torch.randn(2, 4, 5, 5)
    fast = compiled(model)
    torch.testing.assert_close(fast(x), model(x))
    assert names == ["fused_convolution_native_batch_norm_legit_no_training_add_relu"]
    gradients = (
        torch.autograd.grad(f(x).square().sum(), model.parameters()) for f in (fast, model)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_region_is_not_moved_past_a_change_to_its_input(names):
    def function(a, b):
        z = a @ b
        a.mul_(2)
        return (z + a).relu(), nn.functional.dropout(b @ b, 1.0)

    fast, a, b = compiled(function), torch.randn(4, 4), torch.randn(4, 4)
    torch.testing.assert_close(fast(a.clone(), b), function(a.clone(), b))
    assert sorted(names) == ["fused_mm", "fused_mm_add_relu"]


@pytest.mark.parametrize(
    "write",
    [
        nn.Mish(inplace=True),
        lambda y: F.threshold(y, 0.1, 7.0, True),
        lambda y: torch.ops.aten.mul_.Tensor(y[1:], 3),
        lambda y: torch._foreach_add_([y], 1),
        lambda y: F.batch_norm(y * 2, y[0], y[1].abs_(), training=True),
    ],
)
def test_a_product_reads_its_operand_before_any_kind_of_write(write):
    def function(x, w):
        y = x + 1
        z = y @ w
        write(y)
        return z + y

    x, w = torch.randn(4, 4), torch.randn(4, 4)
    torch.testing.assert_close(compiled(function)(x, w), function(x, w))


@torch.library.custom_op("namesakes::relu", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x - 5


namesake.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def matmul(a, b):
    return a * b


def test_a_region_takes_views_between_its_steps_to_a_late_input(names):
    def function(x, w):
        y = x @ w
        early = (y.sum(-1, True).expand(4, 4) / 2).unsqueeze(0) * y
        return early + x.cumsum(0)

    x, w = torch.randn(2, 4, 4)
    with gs.Handle(provider="reference"):
        torch.testing.assert_close(compiled(function)(x, w), function(x, w))
    assert names == ["fused_mm_sum_div_mul_add"]


def test_a_namesake_is_not_taken_for_pytorchs_function(names):
    def function(x):
        return torch.ops.namesakes.relu(x @ x), matmul(x, x).relu()

    x = torch.randn(4, 4)
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert names == ["fused_mm"]


def test_results_have_pytorchs_strides():
    def function(x, w, m):
        y = m.T + m @ m
        return y, y.T.view(-1) * 1, F.conv2d(x, w).relu(), F.conv2d(x[..., :3, :3], w)

    x = torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last)
    args = x, torch.randn(3, 4, 3, 3), torch.randn(4, 4)
    torch.testing.assert_close(compiled(function)(*args), function(*args), check_stride=True)


def test_what_it_cannot_fuse_is_left_to_pytorch(names):
    def function(x, small, elsewhere):
        picked = x[x[:, 0] > 0]
        images = F.conv_transpose1d(x[None], x[..., None])
        return picked @ x, small @ small, images, (elsewhere @ elsewhere).relu()

    args = torch.randn(4, 4), torch.full((2, 2), 100, dtype=torch.int8), torch.ones(2, 2).to("meta")
    torch.testing.assert_close(compiled(function)(*args), function(*args))
    assert not names


def test_autocast_is_obeyed():
    model, x = small(), torch.randn(3, 64)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(model)(x), model(x))


@pytest.mark.parametrize("order", [1, -1])
def test_a_write_reaches_an_argument_that_overlaps(order):
    def function(x, y):
        torch._foreach_mul_([x], 2)
        return y @ y

    fast, values = compiled(function), torch.randn(4, 2)
    for start in (None, 1)[::order]:
        results = []
        for f in (fast, function):
            x = values.clone()
            results.append(f(x[:2], x[2:].clone() if start is None else x[start : start + 2]))
        torch.testing.assert_close(*results)


def test_a_write_to_a_list_of_tensors_has_a_gradient():
    def function(x, w, bias):
        y = F.linear(x, w, bias)
        torch._foreach_mul_([y], -1)
        return y + 1

    x, w, bias = torch.randn(2, 3, 4), torch.randn(4, 4, requires_grad=True), torch.randn(4)
    results = (f(x, w, bias).sum() for f in (compiled(function), function))
    torch.testing.assert_close(*(torch.autograd.grad(y, w) for y in results))


def test_results_that_are_aliases_stay_so():
    def function(a):
        y = a @ a
        z = F.dropout(y.float(), training=False)
        z[0] = 7
        return y, z

    a = torch.randn(4, 4)
    torch.testing.assert_close(compiled(function)(a), function(a))


def test_one_result_has_a_gradient_with_respect_to_another(names):
    a = torch.randn(4, 4, requires_grad=True)
    y, z = compiled(lambda a: ((y := a @ a), y * 3))(a)
    assert torch.autograd.grad(z.sum(), y)[0].unique().tolist() == [3]
    assert names == ["fused_mm"]


def test_results_stay_linked_across_writes_and_contexts():
    def function(a):
        with torch.autocast("cpu", enabled=False):
            y = a @ a
            unrelated = y + 1
        y.mul_(2)
        with torch.no_grad():
            scale = y.abs().max()
        return y, y * y / scale + unrelated

    a = torch.randn(4, 4, requires_grad=True)
    results = [f(a) for f in (compiled(function), function)]
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (y, a)) for y, z in results))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_transforms(transform):
    x, w = torch.randn(3, 4), torch.randn(4, 4)
    function = transform(lambda x: (x @ w).tanh().sum())
    torch.testing.assert_close(compiled(function)(x), function(x))
    ours = transform(lambda x: gs.matmul(x, w).tanh().sum())
    torch.testing.assert_close(compiled(ours)(x), function(x))
