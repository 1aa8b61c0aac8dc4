"""`conv` and its gradients against PyTorch."""

import pickle
import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.conv.oracles import LAYOUTS, Geometry, by_pytorch, channels_last
from tests.support import assert_identical, normal, slow, whole_numbers

each_layout = pytest.mark.parametrize("layout", ["first", "last"])
COMMON = Geometry((2, 20, 13, 18), (35, 20, 3, 3), {"padding": 1})
DEPTHWISE = Geometry((2, 37, 13, 21), (37, 1, 3, 3), {"padding": 1, "groups": 37})


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.sweep(3)
def test_random_geometries(seed):
    Geometry.random(seed).check(["first", "last", "first", "last", "strided"][seed % 5])


@pytest.mark.parametrize("seed", range(100, 112))
def test_the_reference_provider(seed):
    with gs.Handle(provider="reference"):
        Geometry.random(seed).check("first")


@pytest.mark.parametrize(
    ("layout", "image", "filter", "options"),
    [
        ("first", (1, 2, 200, 140), (3, 2, 3, 3), {"stride": 64, "padding": 1}),
        ("last", (1, 2, 9, 9), (3, 2, 2, 2), {"stride": 1000, "dilation": 5}),
        ("first", (1, 2, 1), (3, 2, 1), {"stride": 4, "padding": 2}),
        ("last", (2, 3, 70, 75), (2, 3, 32, 32), {"stride": 32}),
        ("first", (2, 4, 900), (6, 2, 300), {"stride": 128, "padding": 150, "groups": 2}),
        ("first", (1, 2, 40, 31), (2, 1, 9, 8), {"stride": (7, 11), "padding": 2, "groups": 2}),
    ],
)
def test_a_large_stride_takes_few_kernels(layout, image, filter, options):
    x, w = np.zeros(image, np.float32), whole_numbers(*filter)
    dy = LAYOUTS[layout](whole_numbers(*by_pytorch(x, w, **options).shape))
    gradient = gs.fuse(partial(gs.conv_grad_input, input_shape=image, **options))
    assert str(gradient.plan(dy, w)).count("\nkernel ") <= 1 + 2 * 9  # zeros, and two for a tap
    found = gradient(dy, w, out=np.full(image, np.nan, np.float32))
    assert_identical(found, by_pytorch(x, w, dy, **options)[1].astype(np.float32))


@each_layout
@pytest.mark.parametrize("dtype", ["f8", "f2", ml_dtypes.bfloat16, "i1", "u1"])
@pytest.mark.sweep(2)
def test_dtypes(layout, dtype):
    COMMON.check(layout, dtype, gradients=np.dtype(dtype).itemsize > 1)
    DEPTHWISE.check(layout, dtype, gradients=False)


@each_layout
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 4), (8, 9), (16, 16)])
def test_thin_groups(layout, inputs, outputs):
    options = {"padding": 1, "groups": 3}
    Geometry((2, 3 * inputs, 9, 11), (3 * outputs, inputs, 3, 3), options).check(layout)


DIRECT = [
    ("last", (2, 64, 9, 15), (64, 32, 3, 3), {"stride": 2, "padding": 1, "groups": 2}),
    *slow(
        ("last", (2, 38, 9, 15), (38, 2, 3, 5), {"stride": 2, "padding": 2, "groups": 19}),
        ("last", (1, 20, 10, 32), (20, 1, 1, 4), {"stride": 2, "dilation": 2, "groups": 20}),
        ("last", (1, 20, 8, 21), (20, 1, 2, 1), {"stride": 2, "padding": (3, 1), "groups": 20}),
        ("last", (1, 96, 40), (96, 16, 9), {"dilation": 2, "padding": 3, "groups": 6}),
        ("last", (1, 40, 5, 6, 7), (40, 8, 2, 3, 1), {"stride": (1, 2, 3), "groups": 5}),
        ("last", (2, 128, 9, 12), (128, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 128}),
        ("last", (2, 32, 12, 13), (32, 1, 7, 7), {"padding": 3, "groups": 32}),
        ("strided", (2, 24, 9, 11), (24, 4, 3, 3), {"padding": 1, "groups": 6}),
        ("first", (2, 5, 30, 37), (5, 1, 5, 3), {"stride": 2, "padding": 2, "groups": 5}),
        ("first", (1, 2, 90, 70), (4, 1, 3, 9), {"dilation": 2, "padding": 1, "groups": 2}),
        ("first", (1, 6, 3, 15, 5), (6, 1, 2, 7, 3), {"padding": 1, "groups": 6}),
    ),
]


@pytest.mark.parametrize("case", DIRECT, ids=str)
def test_the_direct_kernels(case):
    layout, *geometry = case
    Geometry(*geometry).check(layout)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_nan_beside_a_patch_stays_out_of_it(dilation):
    """Patches are copied in whole vectors, which take in their neighbours."""
    x, w = whole_numbers(1, 3, 12, 12), whole_numbers(20, 3, 3, 3, seed=1)
    x[0, :, 5, 7] = np.nan
    options = {"dilation": dilation, "padding": 1}
    reached = by_pytorch(np.isnan(x), np.ones_like(w), **options) > 0
    expected = np.where(reached, np.nan, by_pytorch(np.nan_to_num(x), w, **options))
    assert_identical(gs.conv(channels_last(x), w, **options), expected.astype(np.float32))


@each_layout
def test_int8_does_not_saturate(layout):
    x, w = np.full((1, 64, 9, 9), 250, np.uint8), np.full((70, 64, 3, 3), -128, np.int8)
    found = gs.conv(LAYOUTS[layout](x), w, padding=1)
    assert_identical(found, by_pytorch(x, w, padding=1).astype(np.int32))


@each_layout
def test_deep_patches_and_many_pixels(layout):
    Geometry((3, 300, 30, 30), (70, 300, 3, 3), {"padding": 1}).check(layout)
    Geometry((2, 300, 40, 40), (300, 1, 3, 3), {"groups": 300}).check(layout, gradients=False)


@pytest.mark.parametrize(
    "case",
    [
        ((2, 144, 7, 9), (80, 144, 3, 5), {"padding": 2, "stride": (1, 2)}, "f4"),
        *slow(
            ((1, 96, 50), (6, 48, 7), {"padding": 9, "dilation": 3, "groups": 2}, "f4"),
            ((3, 32, 4, 5, 3), (32, 32, 2, 3, 2), {"padding": 1}, "f8"),
            ((1, 64, 9, 9), (70, 64, 3, 3), {"padding": 1}, ml_dtypes.bfloat16),
            ((1, 64, 9, 9), (70, 64, 3, 3), {"padding": 1}, "u1"),
        ),
    ],
    ids=str,
)
def test_patches_that_are_read_in_place(case):
    *geometry, dtype = case
    Geometry(*geometry).check("last", dtype, gradients=dtype == "f8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "filter", "options"),
    [
        ((2, 150, 9, 11), (20, 150, 3, 3), {"padding": 1}),
        ((2, 6, 150), (40, 3, 8), {"padding": 20, "dilation": 3, "groups": 2}),
        ((1, 5, 4, 7, 3), (20, 5, 2, 3, 5), {"padding": (2, 2, 4), "dilation": 2}),
    ],
)
def test_rows_of_the_output_as_long_as_the_images(image, filter, options):
    """A vector of pixels is then one load, though it spans several rows."""
    Geometry(image, filter, options).check("first", gradients=False)


def test_the_slices_of_a_weight_gradient_are_added_in_one_piece():
    x = channels_last(np.zeros((8, 16, 28, 28), np.float32))
    gradient = gs.fuse(lambda x: gs.conv_grad_weight(x, x, (16, 16, 3, 3), padding=1))
    assert str(gradient.plan(x)).count("split-K slices") == 1


def test_a_weight_gradient_that_copies_its_images():
    Geometry((2, 20, 40, 43), (7, 20, 3, 2), {"padding": 1}).check("first")


@each_layout
@pytest.mark.parametrize("groups", [1, 2])
def test_pointwise(layout, groups):
    Geometry((3, 24, 5, 6), (18, 24 // groups, 1, 1), {"groups": groups}).check(layout)


@each_layout
def test_edges(layout):
    for channels in range(1, 34):
        x, w = np.ones((1, channels, 3, 3), np.float32), np.ones((1, channels, 3, 3), np.float32)
        found = gs.conv(LAYOUTS[layout](x), w, padding=1)
        assert (
            found[0, 0].tolist()
            == (channels * np.array([[4, 6, 4], [6, 9, 6], [4, 6, 4]])).tolist()
        )


@each_layout
@pytest.mark.parametrize("geometry", [COMMON, DEPTHWISE])
def test_nan_reaches_only_the_windows_that_hold_it(layout, geometry):
    x, w = whole_numbers(*geometry.image), abs(whole_numbers(*geometry.filter)) + 1
    x[0, 0, 5, 0], x[1, -1, -1, -1] = np.nan, np.inf
    found = gs.conv(LAYOUTS[layout](x), w, **geometry.options)
    assert_identical(found, by_pytorch(x, w, **geometry.options).astype(np.float32))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding(padding):
    Geometry((2, 3, 9, 10), (5, 3, 2, 4), {"padding": padding, "dilation": (1, 2)}).check("last")


def test_one_image_without_a_batch():
    x, w = whole_numbers(3, 9, 10), whole_numbers(5, 3, 3, 3)
    dy = gs.conv(x, w)
    y, dx, dw = (z.astype(np.float32) for z in by_pytorch(x, w, dy))
    assert_identical(dy, y)
    assert_identical(gs.conv_grad_input(dy, w, x.shape), dx)
    assert_identical(gs.conv_grad_weight(x, dy, w.shape), dw)


def test_empty_arrays():
    w = np.ones((4, 3, 2))
    assert gs.conv(np.ones((0, 3, 5)), w).shape == (0, 4, 4)
    assert_identical(gs.conv(np.ones((2, 0, 5)), np.ones((4, 0, 2))), np.zeros((2, 4, 4)))
    assert_identical(gs.conv_grad_weight(np.ones((0, 3, 5)), np.ones((0, 4, 4)), w.shape), 0 * w)


def test_complex_values_and_algorithms():
    x, w = whole_numbers(2, 3, 9), whole_numbers(5, 3, 3)
    y = by_pytorch(x, w).astype(np.float32)
    assert_identical(
        gs.conv(x * np.complex64(1j), w * np.complex64(1 + 1j)), y * np.complex64(-1 + 1j)
    )
    assert_identical(gs.conv(channels_last(x), gs.pack_filter(w), algorithm="bf16x3"), y)
    assert_identical(gs.conv(x, w, split_k=2), y)


@pytest.mark.parametrize("geometry", [COMMON, DEPTHWISE])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_result_keeps_the_layout(geometry, stride):
    options = {**geometry.options, "stride": stride}
    x, w = whole_numbers(*geometry.image), whole_numbers(*geometry.filter)
    for layout, axis in ((np.asarray, 1), (channels_last, -1)):
        y = gs.conv(layout(x), w, **options)
        for found in (y, gs.conv_grad_input(y, w, x.shape, **options)):
            assert np.moveaxis(found, 1, axis).flags.c_contiguous


@each_layout
def test_any_out(layout):
    x, w = LAYOUTS[layout](whole_numbers(2, 6, 8, 9)), whole_numbers(6, 6, 3, 3)
    wanted = by_pytorch(x, w, padding=1).astype(np.float32)
    for make in LAYOUTS.values():
        assert_identical(gs.conv(x, w, padding=1, out=make(np.full_like(wanted, np.nan))), wanted)
    assert_identical(gs.conv(x, w, padding=1, out=x), wanted)


@each_layout
@pytest.mark.parametrize(
    "geometry", [COMMON, DEPTHWISE, Geometry((1, 6, 30), (8, 3, 4), {"groups": 2})]
)
def test_a_packed_filter(layout, geometry):
    pack = partial(gs.pack_filter, groups=geometry.options.get("groups", 1))
    geometry.check(layout, gradients=False, prepare=lambda w: pickle.loads(pickle.dumps(pack(w))))
    geometry.check(layout, gradients=False, prepare=gs.pack)
    geometry.check(layout, gradients=False, prepare=gs.pack_filter)


def test_a_packed_filter_is_a_snapshot_that_stands_for_the_original():
    w = whole_numbers(8, 3, 3, 3)
    packed, before = gs.pack_filter(w), w.copy()
    w[...] = 0
    assert_identical(packed.unpack(), before)
    assert_identical(gs.fuse(lambda w: w * 2)(packed), before * 2)
    assert packed.__getstate__().keys() == {"version", "values", "groups"}
    plan = gs.fuse(gs.conv).plan(channels_last(whole_numbers(1, 3, 40, 40)), packed)
    assert "1 kernel," in str(plan)
    assert "packs    A\n" in str(plan)


@each_layout
@pytest.mark.parametrize("channels", [(1, 1), (2, 4)])
def test_a_large_filter_needs_no_unfolded_image(layout, channels):
    x = LAYOUTS[layout](np.ones((1, channels[0], 1024, 1024), np.float32))
    w, out = np.ones((*channels[::-1], 31, 31), np.float32), None
    out = gs.conv(x, w)
    with gs.Handle():
        tracemalloc.start()
        gs.conv(x, w, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 16 << 20
    assert (out == channels[0] * 31 * 31).all()


@each_layout
def test_the_weight_gradient_is_split_and_keeps_its_bits(layout):
    x, dy = (LAYOUTS[layout](normal(8, 16, 32, 32, seed=seed)) for seed in range(2))
    results = []
    for threads in (1, 3):
        with gs.Handle(threads=threads) as handle:
            results.append(gs.conv_grad_weight(x, dy, (16, 16, 3, 3), padding=1))
    assert "split-K slices" in str(handle.last_operation)
    assert_identical(*results)


@pytest.mark.parametrize(
    ("filter", "options", "error", "message"),
    [
        ((4, 5, 3, 3), {}, ValueError, "has 6 channels, .* takes 5"),
        ((4, 6, 3, 3), {"groups": 2}, ValueError, "in 2 groups takes 12"),
        ((4, 2, 3, 3), {"groups": 3}, ValueError, "4 outputs cannot be cut into 3 groups"),
        ((4, 6, 3, 12), {"padding": 1}, ValueError, r"spans \(3, 12\), .* \(10, 11\)"),
        ((4, 6, 3, 3), {"dilation": 4}, ValueError, r"spans \(9, 9\), .* \(8, 9\)"),
        ((4, 6, 3, 3), {"padding": (0, -1)}, ValueError, "padding is -1"),
        ((4, 6, 3, 3), {"stride": 0}, ValueError, "stride is 0"),
        ((4, 6, 3, 3), {"stride": (1, 1, 1)}, ValueError, "has 2 spatial axes"),
        ((4, 6, 3, 3), {"stride": 1.5}, TypeError, "stride must be an integer"),
        ((4, 6, 3, 3), {"stride": 2, "padding": "same"}, ValueError, "needs a stride of 1"),
        ((4, 6, 3, 3), {"padding": "full"}, ValueError, "padding is 'full'"),
        ((4, 6, 3), {}, ValueError, "needs an input with 3 axes"),
        ((4, 6), {}, ValueError, r"not \(4, 6\)"),
        ((4, 6, 3, 3), {"strides": 1}, TypeError, "unexpected keyword argument 'strides'"),
    ],
)
def test_bad_input(filter, options, error, message):
    with pytest.raises(error, match=message):
        gs.conv(np.ones((2, 6, 8, 9)), np.ones(filter), **options)


def test_a_gradient_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"`dy` has shape \(2, 4, 7\), .* \(2, 4, 6\)"):
        gs.conv_grad_input(np.ones((2, 4, 7)), np.ones((4, 3, 3)), (2, 3, 8))


@each_layout
def test_a_patch_embedding_needs_no_kernel_for_each_phase(layout):
    Geometry((2, 3, 32, 48), (8, 3, 16, 16), {"stride": 16}).check(layout)
    gradient = gs.fuse(lambda dy, w: gs.conv_grad_input(dy, w, (2, 3, 32, 48), stride=16))
    assert str(gradient.plan(np.ones((2, 8, 2, 3)), np.ones((8, 3, 16, 16)))).count("\nkernel") <= 3
