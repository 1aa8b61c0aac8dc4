"""Convolutions whose patches TMA unfolds."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from tests.conv.oracles import channels_last
from tests.cuda.families import BF16, F16, check
from tests.support import slow
from tests.support import whole_numbers as whole

pytestmark = pytest.mark.usefixtures("hopper")


def image(*shape, dtype=F16, seed=0):
    return channels_last(whole(*shape, dtype=dtype, seed=seed))


@pytest.mark.parametrize(
    "case",
    [
        ((7, 6), (3, 2), {"padding": (1, 2), "stride": (2, 1)}),
        ((23,), (2,), {"padding": 1, "stride": 3, "dilation": 2}),
        *slow(
            ((3, 4, 5), (2, 1, 3), {"padding": (0, 1, 2), "stride": (1, 2, 1)}),
            ((5, 9), (2, 2), {"padding": "same", "dilation": (1, 3)}),
            ((1, 9), (1, 1), {"stride": 2}),
        ),
    ],
    ids=str,
)
def test_forward(handle, uses, case):
    sizes, taps, options = case
    x, w = image(3, 64, *sizes), image(24, 64, *taps, seed=1)
    check(lambda x, w: gs.relu(gs.conv(x, w, **options)), x, w)
    uses("k16")


@pytest.mark.parametrize("is_swapped", [False, True])
def test_blocks_of_a_cluster_share_the_patches(handle, force, uses, is_swapped):
    force(Tiling(64, 64, 1, cluster=(2, 1) if is_swapped else (1, 2)), is_swapped)
    check(gs.conv, image(2, 128, 7, 8, dtype=BF16), image(72, 128, 2, 1, dtype=BF16, seed=1))
    uses("k16")


@pytest.mark.parametrize("channels", [72, *slow(24, 27)])
@pytest.mark.parametrize(
    "kind", ["forward", "weight", *slow("input", "strided", "packed", "first")]
)
def test_channels_that_do_not_fill_their_last_line(handle, kind, channels):
    x, w = image(2, channels, 4, 5), image(channels, channels, 3, 2, seed=1)
    dy = image(2, channels, 4, 6, seed=2)
    function, *operands = {
        "forward": (lambda x, w: gs.relu(gs.conv(x, w, padding=1)), x, w),
        "weight": (lambda x, dy: gs.conv_grad_weight(x, dy, w.shape, padding=1), x, dy),
        "input": (lambda dy, w: gs.conv_grad_input(dy, w, x.shape, padding=1), dy, w),
        "strided": (lambda dy, w: gs.conv_grad_input(dy, w, (2, channels, 9, 12), stride=2), dy, w),
        "packed": (gs.conv, x, gs.pack_filter(w)),
        "first": (gs.conv, np.ascontiguousarray(x), np.ascontiguousarray(w)),
    }[kind]
    check(function, *operands)
    assert "wgmma" in str(handle.last_operation)


@pytest.mark.parametrize(
    "case",
    [
        (96, Tiling(128, 64, 2, cluster=(1, 2)), False),
        (16, Tiling(64, 16, 1), False),
        *slow((32, Tiling(128, 32, 2, is_pingpong=True), False), (96, Tiling(64, 96, 1), True)),
    ],
    ids=str,
)
def test_narrow_lines_multiply_no_padding(handle, force, uses, case):
    """K ends inside a stage, whose other lines must not repeat the first tap's infinity."""
    channels, *choice = case
    force(*choice)
    x, w = image(2, channels, 7, 8), abs(image(8, channels, 3, 1, seed=1)) + F16(1)
    x[0, 3, 0, 0] = np.inf
    check(gs.conv, x, channels_last(w))
    uses("k16")
    assert handle.last_operation.workspace_bytes == 0


@pytest.mark.parametrize("channels", [16, *slow(32, 64)])
@pytest.mark.parametrize("kind", ["forward", "weight", *slow("input", "first", "reversed", "max")])
def test_groups(handle, kind, channels):
    x, w = image(3, 2 * channels, 4, 5), image(48 + 16 * (kind == "input"), channels, 3, 2, seed=1)
    dy, how = image(3, len(w), 4, 6, seed=2), {"padding": 1, "groups": 2}
    x[1, -1, 2, 2] = dy[1, 0, 2, 2] = np.nan
    function, *operands = {
        "forward": (lambda x, w: gs.relu(gs.conv(x, w, **how)), x, w),
        "weight": (lambda x, dy: gs.conv_grad_weight(x, dy, w.shape, split_k=2, **how), x, dy),
        "input": (lambda dy, w: gs.conv_grad_input(dy, w, x.shape, **how), dy, w),
        "first": (lambda x, w: gs.conv(x, w, **how), np.ascontiguousarray(x), w),
        "reversed": (lambda x, w: gs.conv(x[::-1, :, ::-1], w, **how), x, w),
        "max": (lambda x, w: gs.conv(x, w, **how).max((2, 3)), x, w),
    }[kind]
    check(function, *operands)
    assert "wgmma" in str(handle.last_operation)


@pytest.mark.parametrize("kind", ["forward", *slow("weight", "input", "first", "groups")])
def test_float32(handle, kind):
    """40 channels are padded to 64, and an infinity is multiplied plainly."""
    x, w = image(2, 40, 3, 4, dtype="f4"), image(56, 40, 2, 2, dtype="f4", seed=1)
    dy, many = image(2, 56, 4, 5, dtype="f4", seed=2), image(2, 64, 3, 3, dtype="f4")
    x[1, 39, 0, 0] = np.inf
    function, *operands = {
        "forward": (lambda x, w: gs.relu(gs.conv(x, w, padding=1)), x, w),
        "weight": (lambda x, dy: gs.conv_grad_weight(x, dy, w.shape, padding=1), x, dy),
        "input": (lambda dy, w: gs.conv_grad_input(dy, w, x.shape, padding=1), dy, w),
        "first": (gs.conv, np.ascontiguousarray(x), np.ascontiguousarray(w)),
        "groups": (lambda x, w: gs.conv(x, w, groups=2), many, image(128, 32, 2, 2, dtype="f4")),
    }[kind]
    check(function, *operands)
    assert "wgmma" in str(handle.last_operation)


@pytest.mark.parametrize("stride", [1, 9], ids=["by TMA", "too far for TMA"])
def test_padded_channels_never_meet_the_next_pixel(handle, stride):
    x, w = image(1, 24, 3, 12), abs(image(8, 24, 2, 2)) + F16(1)
    x[0, 0, 1, 2] = np.inf
    check(lambda x, w: gs.conv(x, w, stride=stride), x, channels_last(w))
    assert ("wgmma" in str(handle.last_operation)) == (stride == 1)


def test_statistics_of_each_image(handle):
    check(lambda x, w: gs.conv(x, w, padding=1).max((2, 3)), image(2, 64, 5, 4), image(8, 64, 3, 1))
    assert "wgmma" in str(handle.last_operation)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:65],
        lambda x: x[:, :64, ::-1],
        lambda x: np.broadcast_to(x[:1, :64], (2, 64, 4, 5)),
    ],
    ids=["offset", "reversed", "broadcast"],
)
def test_an_image_that_tma_cannot_take_is_copied(handle, resident, view):
    x, w = view(image(2, 72, 4, 5)), image(8, 64, 2, 2, seed=1)
    found = np.asarray(gs.conv(resident(x), w))
    assert "wgmma" in str(handle.last_operation)
    with gs.Handle(provider="reference"):
        assert np.array_equal(found, gs.conv(x, w))


@pytest.mark.parametrize("stride", [1, *slow(2)])
def test_the_gradient_of_the_input(handle, stride):
    dy, w = image(2, 64, 5 // stride + stride - 1, 6 // stride), image(64, 16, 3, 3, seed=1)
    check(lambda dy, w: gs.conv_grad_input(dy, w, (2, 16, 5, 6), padding=1, stride=stride), dy, w)
    assert "wgmma" in str(handle.last_operation)


@pytest.mark.parametrize("split_k", [None, 2])
def test_the_gradient_of_the_weight(handle, uses, split_k):
    def gradient(x, dy):
        return gs.conv_grad_weight(x, dy, (24, 64, 2, 3), padding=1, stride=(1, 2), split_k=split_k)

    check(gradient, image(3, 64, 7, 11), image(3, 24, 8, 6, seed=1))
    assert "wgmma" in str(handle.last_operation)


def test_an_infinity_stays_in_its_own_patches(handle, uses):
    x, w = image(2, 64, 4, 4), abs(image(8, 64, 3, 3)) + F16(1)
    x[1, 5, 0, 0] = np.inf
    check(lambda x, w: gs.conv(x, w, padding=1), x, channels_last(w))
    uses("k16")


@pytest.mark.parametrize("kind", ["forward", *slow("input", "weight", "packed", "strided")])
def test_channels_first_are_copied_to_channels_last(handle, kind):
    x, w, dy = (
        whole(*shape, dtype=F16) for shape in [(2, 64, 4, 6), (64, 64, 3, 3), (2, 64, 4, 6)]
    )
    function, *operands = {
        "forward": (lambda x, w, b: gs.relu(gs.conv(x, w, padding=1) + b), x, w, x[0, :, :1, :1]),
        "input": (lambda dy, w: gs.conv_grad_input(dy, w, x.shape, padding=1), dy, w),
        "weight": (lambda x, dy: gs.conv_grad_weight(x, dy, w.shape, padding=1), x, dy),
        "packed": (lambda x, w: gs.conv(x + x, w).max((2, 3)), x, gs.pack_filter(w)),
        "strided": (lambda dy, w: gs.conv_grad_input(dy, w, (2, 64, 9, 13), stride=2), dy, w),
    }[kind]
    check(function, *operands)
    assert "wgmma" in str(handle.last_operation)
