"""Columns of a product that meet in its epilogue, on the CPU."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.schedule.blocks import (
    blocks,
    cases,
    check,
    in_heads,
    operands,
    rotated_as_llama,
    scaled_by_head,
)
from tests.support import slow, whole_numbers

NAMES = list(blocks(64))


@cases(
    [("gate", (64, 13)), ("pairs", (40, 7))],
    name=NAMES,
    size=[(64, 13), (16, 1), (40, 7), (128, 200)],
)
def test_each_block_is_one_kernel(name, size):
    width, tokens = size
    has_heads = name != "three results" or width % 16 == 0
    check(blocks(width)[name], operands(width, tokens), kernels=1 if has_heads else 3)


def as_int8(w, block):
    scales = 2.0 ** whole_numbers(w.shape[0] // block[0], w.shape[1] // block[1])
    return gs.Quantized(w.astype(np.int8), scales, format="int8", block=block)


WEIGHTS = {
    "packed": gs.pack,
    "int8": lambda w: as_int8(w, (64, 1)),
    "blocks": lambda w: as_int8(w, (32, 16)),
    "packed int4": lambda w: gs.pack(gs.quantize(np.sign(w) * 7, "int4", block=(32, 1))),
}


@cases(
    [("packed int4", "gate", 64), ("packed", "qkv", 40)],
    kind=WEIGHTS,
    name=["gate", "qkv"],
    width=[64, 40],
)
def test_weights_are_read_as_they_are(kind, name, width):
    x, w, *tables = operands(width, 5, depth=64)
    w = WEIGHTS[kind](w)
    values = gs.matmul(np.eye(64, dtype="f4"), w)
    plan = check(blocks(width)[name], [x, w, *tables], plain=[x, values, *tables])
    assert "unpack" not in str(plan)


def rotated(x, w, cos, sin):
    return rotated_as_llama(in_heads(x @ w, 32), cos, sin)


def with_adapter(x, w, cos, sin):
    return rotated_as_llama(in_heads(x @ w + (x @ w[:, :4]) @ w[:4], 32), cos, sin)


def with_scores(x, w, cos, sin):
    q, k, v = blocks(32)["qkv"](x, w, cos, sin)
    return q @ k.swapaxes(-1, -2), v


def with_saved_product(x, w, cos, sin):
    return blocks(32)["gate"](x, w, cos, sin), x @ w


def heads_that_meet(x, w, cos, sin):
    heads = in_heads(x @ w, 32)
    return (heads[:, :, :3] * heads[:, :, 3:]).sum(-1)


def whole_row_first(x, w, cos, sin):
    y = x @ w
    return rotated_as_llama(in_heads(y - y.max(-1, keepdims=True), 32), cos, sin)


def after_split_k(x, w, cos, sin):
    heads = scaled_by_head(in_heads(gs.matmul(x, w, split_k=2), 32), cos[0, 0])
    return rotated_as_llama(heads, cos, sin)


OTHERS = {
    "norm after split K": (2, after_split_k),
    "rows reshaped": (1, lambda x, w, c, s: rotated(x.reshape(-1, 24), w, c[0], s[0])),
    "no product": (1, lambda x, w, c, s: rotated_as_llama(in_heads(w[:9], 32), c, s)),
    "joined products": (1, lambda x, w, c, s: gs.relu(np.stack([x @ w, x @ w[::-1]], 1) + 1)),
    "split K": (2, lambda x, w, c, s: np.multiply(*np.split(gs.matmul(x, w, split_k=2), 2, -1))),
    "overlapping columns": (2, lambda x, w, c, s: (x @ w)[..., 1:] - (x @ w)[..., :-1]),
    "adapter": (2, with_adapter),
    "scores": (2, with_scores),
    "saved product": (1, with_saved_product),
    "heads that meet": (2, heads_that_meet),
    "whole row first": (2, whole_row_first),
}


@cases([("no product",), ("norm after split K",)], name=OTHERS)
def test_what_may_come_before_and_after(name):
    kernels, function = OTHERS[name]
    check(function, operands(32, 9), kernels)


@pytest.mark.slow
def test_experts_with_a_merged_gate():
    x, w, bias = whole_numbers(9, 8), whole_numbers(3, 8, 40), whole_numbers(3, 40)
    ends = np.array([2, 2, 9])

    def layer(x, w, bias, ends):
        y = gs.grouped_matmul(x, w, ends=ends) + gs.per_group(bias, ends)
        return np.multiply(*np.split(y, 2, -1))

    fused = gs.fuse(layer)
    np.testing.assert_array_equal(fused(x, w, bias, ends), fused.reference(x, w, bias, ends))
    assert len(fused.plan(x, w, bias, ends).launches) == 1


@pytest.mark.slow
def test_a_packed_rows_bits_do_not_depend_on_the_others():
    x, w, cos, sin = (np.sin(x + 0.3) for x in operands(64, 300, batch=1, depth=200))
    fused, w = gs.fuse(blocks(64)["norm and rotation"]), gs.pack(w)
    np.testing.assert_array_equal(
        fused(x, w, cos, sin)[:, :1], fused(x[:, :1], w, cos[:1], sin[:1])
    )


@pytest.mark.parametrize("pairs", slow(False, True))
def test_attention_inputs_and_their_gradients_in_pytorch(pairs):
    torch = pytest.importorskip("torch")

    def inputs(x, w, gain, cos, sin):
        q, k, v = (y.unflatten(-1, (-1, 32)) for y in (x @ w.T).split([64, 32, 32], -1))
        q, k = (torch.nn.functional.rms_norm(y, (32,), gain).transpose(1, 2) for y in (q, k))

        def turned(y):
            if pairs:
                return torch.stack((-y[..., 1::2], y[..., ::2]), -1).flatten(-2)
            return torch.cat((-y[..., 16:], y[..., :16]), -1)

        return q * cos + turned(q) * sin, k * cos + turned(k) * sin, v.transpose(1, 2)

    torch.manual_seed(0)
    arrays = [torch.randn(x) for x in [(2, 5, 8), (128, 8), (32,), (5, 32), (5, 32)]]
    fused = gs.fuse(inputs)
    assert len(fused.plan(*arrays).launches) == 1
    trained = [x.requires_grad_() for x in arrays[:3]]
    actual, expected = (f(*arrays) for f in (fused, inputs))
    seeds = [torch.randn(x.shape) for x in expected]
    gradients = (torch.autograd.grad(x, trained, seeds) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_gradients_of_a_merged_gate():
    torch = pytest.importorskip("torch")

    def layer(x, w):
        gate, up = (x @ w.T).chunk(2, -1)
        return gate.relu() * up

    arrays = [torch.from_numpy(whole_numbers(*x)).requires_grad_() for x in [(5, 8), (32, 8)]]
    actual, expected = (
        torch.autograd.grad(f(*arrays).sum(), arrays) for f in (gs.fuse(layer), layer)
    )
    torch.testing.assert_close(actual, expected)
