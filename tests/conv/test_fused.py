"""Convolutions inside fused functions."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.conv.oracles import LAYOUTS, by_pytorch
from tests.support import assert_identical, whole_numbers

pytestmark = [
    pytest.mark.parametrize("layout", ["first", "last"]),
    pytest.mark.parametrize("groups", [1, 2, 34]),
]


def operands(layout, groups):
    x, w = LAYOUTS[layout](whole_numbers(3, 34, 9, 11)), whole_numbers(34, 34 // groups, 3, 3)
    options = {"padding": 1, "groups": groups}
    return x, gs.pack_filter(w, groups=groups), options, by_pytorch(x, w, **options).astype("f4")


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda z, x, c: gs.relu(z * c[:, None, None] + c.reshape(1, -1, 1, 1) + x),
        lambda z, x, c: (z.transpose(0, 2, 3, 1) + c).astype(np.float16),
        lambda z, x, c: z * x[:, :, :1, :1],
        lambda z, x, c: (z + 1).sum((2, 3)),
    ],
)
@pytest.mark.sweep(2)
def test_the_epilogue_shares_the_kernel(layout, groups, epilogue):
    (x, w, options, z), c = operands(layout, groups), whole_numbers(34)
    fused = gs.fuse(lambda x, w, c: epilogue(gs.conv(x, w, **options), x, c))
    assert_identical(fused(x, w, c), epilogue(z, x, c))
    first, *others = str(fused.plan(x, w, c)).split("\nkernel ")[1:]
    assert "convolution" in first
    assert all("x 99" not in other and "297 x" not in other for other in others)


def test_sums_for_batch_norm(layout, groups):
    def statistics(z):
        return z, z.sum((0, 2, 3)), (z * z).sum((0, 2, 3))

    x, w, options, z = operands(layout, groups)
    fused = gs.fuse(lambda x, w: statistics(gs.conv(x, w, **options)))
    for found, wanted in zip(fused(x, w), statistics(z), strict=True):
        assert_identical(found, wanted)
    assert str(fused.plan(x, w)).count("convolution") == 1


def test_work_that_takes_further_kernels(layout, groups):
    def block(x, w):
        inner = gs.relu(gs.conv(x * 2, w, **options)) % 4
        z = gs.conv(inner, w, **options) + x[..., :1]
        dx = gs.conv_grad_input(inner[..., ::2, ::2], w, x.shape, stride=2, **options)
        return z[..., 1:-1] - z.max(1, keepdims=True)[..., 2:], dx + 1

    x, w, options, _ = operands(layout, groups)
    fused = gs.fuse(block)
    for found, wanted in zip(fused(x, w), fused.reference(x, w), strict=True):
        assert_identical(found, wanted)


def test_a_scalar_loss(layout, groups):
    x, w, options, z = operands(layout, groups)
    fused = gs.fuse(lambda x, w: ((y := gs.conv(x, w, **options)).sum(), y.argmax()))
    assert fused(x, w) == (z.sum(), z.argmax())
