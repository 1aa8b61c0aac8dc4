"""The gradients that the back end spells itself, and where its regions round."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import gemmsmith as gs
from gemmsmith.interop.torch.compiler import decompositions
from tests.interop.compiler.checks import compiled, outcome
from tests.support import slow

aten = torch.ops.aten


def rule_for(operator):
    return decompositions.amended(dict(select_decomp_table()))[operator]


@pytest.mark.parametrize("words", [7, 100])
@pytest.mark.parametrize("padding", [-1, 3])
@pytest.mark.parametrize("by_frequency", [False, True])
def test_an_embeddings_gradient(words, padding, by_frequency):
    tokens = torch.tensor([[3, 0, 5, 5], [words - 1, 5, 3, 0]], dtype=torch.int32)
    args = torch.randn(2, 4, 6), tokens, words, padding, by_frequency
    operator = aten.embedding_dense_backward.default
    torch.testing.assert_close(rule_for(operator)(*args), operator(*args))


def test_a_lone_tokens_gradient_is_traced_without_its_value():
    operator = aten.embedding_dense_backward.default
    rule, tensors = rule_for(operator), (torch.randn(6), torch.tensor(2))
    graph = make_fx(lambda *x: rule(*x, 100, -1, False), tracing_mode="fake")(*tensors)
    tensors[1].fill_(7)
    torch.testing.assert_close(graph(*tensors), operator(*tensors, 100, -1, False))
    assert all(node.target is not aten._local_scalar_dense.default for node in graph.graph.nodes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_silus_gradient(dtype):
    x = torch.tensor([-torch.inf, -200, -3, 0, 0.5, 90, torch.inf, torch.nan], dtype=dtype)
    gradient, operator = torch.randn_like(x), aten.silu_backward.default
    found = rule_for(operator)(gradient, x)
    torch.testing.assert_close(found, operator(gradient, x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, *slow(torch.bfloat16)])
def test_without_inductor_an_activations_gradient_joins_its_product(dtype, names):
    def function(x, w):
        for activation in (F.relu, F.silu, F.gelu, torch.tanh, torch.sigmoid):
            x = activation(x) @ w
        return F.gelu(x, approximate="tanh") @ w

    args = [(torch.randn(8, 8, dtype=dtype) / 2).requires_grad_() for _ in range(2)]
    with gs.Handle(provider="reference"):
        found = outcome(compiled(function), *args)
    error = 1e-5 if dtype == torch.float32 else 0.05
    torch.testing.assert_close(found, outcome(function, *args), atol=error, rtol=error)
    assert sum("_backward" in name for name in names) == 6


@pytest.mark.slow
def test_a_tied_embedding_with_inductor_at_any_length():
    def function(table, tokens):
        logits = F.linear(F.embedding(tokens, table, padding_idx=1).tanh(), table)
        return F.cross_entropy(logits, tokens.roll(1))

    fast = compiled(function, dynamic=True, options={"inductor": True})
    for length in (9, 300):
        args = torch.randn(100, 8, requires_grad=True), torch.randint(5, (length,))
        torch.testing.assert_close(outcome(fast, *args), outcome(function, *args))


@pytest.mark.parametrize(
    ("epilogue", "options", "wanted"),
    [
        (lambda z: z - 256, {}, 1),
        (lambda z: z == 256, {}, True),
        (lambda z: (z, z - 256), {}, 0),
        (lambda z: z - 256, {"emulate_precision_casts": True}, 0),
    ],
    ids=["unseen", "compared", "stored", "on request"],
)
def test_a_product_is_rounded_only_where_that_shows(epilogue, options, wanted, lowered):
    """257 is 256 in bfloat16."""
    x, w = torch.tensor([[256.0, 1]]).bfloat16(), torch.ones(2, 2).bfloat16()
    fast = compiled(lambda x, w: epilogue(x @ w), options={"inductor": True, **options})
    with gs.Handle(provider="reference"):
        assert outcome(fast, x, w)[-1].tolist() == [[wanted] * 2]
