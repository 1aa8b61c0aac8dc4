"""Work on a product's left operand that shares its kernel, and products that share a sum."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.schedule.blocks import cases, check, in_heads, rotated_as_llama
from tests.support import assert_identical, normal, whole_numbers

BF16 = ml_dtypes.bfloat16


def rms_norm(x, gain):
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def layer_norm(x, gain):
    wide = x.astype(np.float32)
    scaled = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    return (scaled * gain + 1).astype(x.dtype)


PROLOGUES = {
    "RMSNorm": rms_norm,
    "LayerNorm": layer_norm,
    "scale": lambda x, gain: x * gain,
    "cast": lambda x, gain: x.astype(np.float16),
    "int8": lambda x, gain: gs.quantize(x, "int8", block=(1, None)),
    "int8 in blocks": lambda x, gain: gs.quantize(x, "int8", block=(1, 32)),
}


@cases([("RMSNorm", 13)], name=PROLOGUES, rows=[1, 13])
def test_a_few_rows_are_prepared_by_the_products_kernel(name, rows):
    dtype = BF16 if rows > 1 else np.float32
    x, gain, w = (normal(*shape, dtype=dtype) for shape in [(rows, 320), (320,), (320, 600)])
    prepare, w = PROLOGUES[name], gs.pack(gs.quantize(w, "int8", block=(None, 1)))
    fused = gs.fuse(lambda x, gain, w: prepare(x, gain) @ w)
    assert_identical(fused(x, gain, w), gs.matmul(gs.fuse(prepare)(x, gain), w))
    assert len(fused.plan(x, gain, w).launches) == 1


def test_a_result_may_overwrite_what_the_prologue_reads():
    x, w = whole_numbers(8, 512), whole_numbers(512, 512)
    fused, expected = gs.fuse(lambda x, w: 2 * x @ w), 2 * x @ w
    assert "prologue" in str(fused.plan(x, w))
    assert_identical(fused(x, w, out=x), expected)


def test_a_prologue_may_compute_indices():
    def function(x, w):
        return (2 * x) @ w + w[np.arange(8, like=x) * 5 // 2]

    x, w = whole_numbers(8, 512), whole_numbers(512, 512)
    fused = gs.fuse(function)
    assert str(fused.plan(x, w)).count("prologue") == 2
    assert_identical(fused(x, w), function(x, w))


@pytest.mark.parametrize(
    "function",
    [lambda x, w: (2 * x @ w, 2 * x @ w[:, 1:]), lambda x, w: 2 * np.tile(x, (20, 1)) @ w],
    ids=["two readers", "many rows"],
)
def test_other_operands_keep_their_kernel(function):
    assert "prologue" not in str(gs.fuse(function).plan(normal(8, 512), normal(512, 512)))


ADAPTED = {
    "plain": lambda x, w, a, b: x @ w + (x @ a) @ b,
    "bias": lambda x, w, a, b: gs.relu(x @ w + w[0] + x.dtype.type(1.5) * ((x @ a) @ b)),
    "reduced": lambda x, w, a, b: ((x @ a) @ b + x @ w).max(1),
    "reduced later": lambda x, w, a, b: abs((x @ a) @ b + x @ w).max(1),
    "rotated": lambda x, w, a, b: rotated_as_llama(
        in_heads(x @ w + (x @ a) @ b * 2, 64), x[:, None, :64], x[:, None, 1:65]
    ),
}


def adapter(rows, depth, dtype=np.float32):
    """Its first product is exact in any dtype."""
    x, w, b = (whole_numbers(*shape) for shape in [(rows, depth), (depth, 192), (8, 192)])
    return [array.astype(dtype) for array in (x, w, np.eye(depth, 8), b)]


@cases([("bias", 70, 2500)], name=ADAPTED, rows=[2, 70], depth=[100, 2500])
def test_an_adapter_shares_the_accumulator(name, rows, depth):
    plan = check(ADAPTED[name], adapter(rows, depth), kernels=1 + (rows > 2))
    assert "in one accumulator" in str(plan)


@pytest.mark.slow
def test_a_product_that_is_also_wanted_alone_keeps_its_own():
    plan = check(lambda x, w, a, b: (x @ w, x @ w + (x @ a) @ b), adapter(9, 20), kernels=2)
    assert "in one accumulator" not in str(plan)
