"""`quantize`, against each format's definition in plain NumPy."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.kernel.formats import SCHEMES
from tests.narrow.arrays import (
    BF16,
    CODES,
    E2M1,
    E4M3,
    E5M2,
    along_rows,
    down_columns,
    each_format,
    rounded_to,
    spread,
    values_of,
)
from tests.support import assert_identical, normal, whole_numbers


@pytest.mark.parametrize(
    ("format", "dtype", "largest", "method", "length"),
    [
        ("int8", np.int8, 127, "symmetric", None),
        ("uint8", np.uint8, 255, "zero point", None),
        ("int4", np.int8, 7, "symmetric", None),
        ("uint4", np.uint8, 15, "zero point", None),
        ("float8_e4m3fn", E4M3, 448, "symmetric", None),
        ("float8_e5m2", E5M2, 57344, "symmetric", None),
        ("mxfp8", E4M3, 448, "power of two", 32),
        ("mxfp4", E2M1, 6, "power of two", 32),
        ("nvfp4", E2M1, 6, "two levels", 16),
    ],
)
def test_the_documented_formats_are_declared_as_defined(format, dtype, largest, method, length):
    """The other tests take these facts from the declarations."""
    _, element, scaling = SCHEMES[format]
    assert (CODES[format][0], element.largest, *scaling[:2]) == (dtype, largest, method, length)


def by_blocks(ufunc, x, block):
    for axis, size in zip((-2, -1), block, strict=True):
        x = ufunc.reduceat(x, range(0, x.shape[axis], size or x.shape[axis]), axis)
    return x


def check(q, x, format, block):
    _, element, (method, *_) = SCHEMES[format]
    largest = np.float32(element.largest)
    peaks, zeros, overall = by_blocks(np.maximum, abs(x), block), None, np.float32(1)
    scales = peaks / largest
    if method == "zero point":
        low = np.minimum(by_blocks(np.minimum, x, block), 0)
        scales = (np.maximum(by_blocks(np.maximum, x, block), 0) - low) / largest
        zeros = np.rint(-low / scales)
    elif method == "power of two":
        scales = np.exp2(np.floor(np.log2(peaks)) - np.floor(np.log2(largest)))
    elif method == "two levels":
        overall = scales.max() / 448
        scales = (scales / overall).astype(E4M3).astype(np.float32)
    values = x / spread(scales * overall, x.shape, block)
    values = np.rint(values) if element.whole else values
    values = values if zeros is None else values + spread(zeros, x.shape, block)

    assert (type(q), q.format, q.block, q.shape) == (gs.Quantized, format, block, x.shape)
    assert_identical(q.scales.astype(np.float32), scales)
    values = values.clip(-largest if zeros is None else 0, largest)
    assert_identical(q.values, rounded_to(element, values))
    assert q.global_scale == overall
    assert q.zero_points is None if zeros is None else np.array_equal(q.zero_points, zeros)


@each_format
@pytest.mark.parametrize("way", [along_rows, down_columns])
def test_each_format(format, way):
    x = normal(2, 67, 131)
    q = gs.quantize(x, format, block=way(format))
    check(q, x, format, way(format))
    np.testing.assert_allclose(q.dequantize(), values_of(q), rtol=3e-7)


@pytest.mark.parametrize(
    "block", [(1, None), (None, 1), (None, None), (128, 128), (3, 5), (1, 300), (1, 1), (None, 7)]
)
@pytest.mark.parametrize("format", ["uint4", "float8_e4m3fn"])
def test_any_block(format, block):
    x = normal(259, 701)
    check(gs.quantize(x, format, block=block), x, format, block)


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (3, 1), (1, 70), (2, 300_001)])
def test_thin_and_long_arrays(shape):
    x = normal(*shape)
    check(gs.quantize(x, "int4", block=(1, 48)), x, "int4", (1, 48))


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda x: x[::-1, ::2],
        lambda x: x.astype(BF16),
        lambda x: x.astype(float),
    ],
)
def test_any_layout_and_float_type(change):
    x = change(normal(67, 131))
    check(gs.quantize(x, "int4", block=(32, 1)), x.astype(np.float32), "int4", (32, 1))


@each_format
def test_blocks_of_zeros_and_of_special_values(format):
    x = normal(5, 64)
    x[0], x[1, 3], x[2, 63], x[3] = 0, np.nan, -np.inf, 1e-45
    block = along_rows(format)
    values = gs.quantize(x, format, block=block).dequantize()
    assert not values[0].any()
    assert abs(values[3]).max() < 1e-40
    spoilt = spread(by_blocks(np.logical_or, ~np.isfinite(x), block), x.shape, block)
    assert_identical(np.isnan(values), spoilt)


@each_format
def test_the_largest_floats(format):
    x = np.array([[3e38, -3e38, 1e38]], np.float32)
    values = gs.quantize(x, format, block=along_rows(format)).dequantize(np.float64)
    np.testing.assert_allclose(values, x, rtol=0.25)


def test_fp8_is_scaled_and_saturates():
    x = np.array([[600, -600, 511]], np.float32)
    assert gs.quantize(x, "float8_e4m3fn", block=(1, None)).dequantize()[0, 0] == pytest.approx(600)
    assert gs.quantize(x[:, 2:], "mxfp8", block=(1, 32)).dequantize() == 448


@each_format
@pytest.mark.parametrize("shape", [(0, 40), (40, 0)])
def test_an_empty_array(format, shape):
    q = gs.quantize(np.zeros(shape), format, block=along_rows(format))
    assert q.dequantize().shape == q.values.shape == shape


@each_format
@pytest.mark.sweep(2)
def test_a_block_scaled_output(format):
    @gs.fuse
    def layer(x, w, bias):
        z = gs.relu(x @ w) + bias
        return {"q": gs.quantize(z, format, block=along_rows(format))}["q"], z.sum(axis=1)

    x, w, bias = whole_numbers(29, 40), whole_numbers(40, 101), whole_numbers(101) + 0.5
    for q, sums in (layer(x, w, bias), layer.reference(x, w, bias)):
        check(q, np.maximum(x @ w, 0) + bias, format, along_rows(format))
        assert_identical(sums, (np.maximum(x @ w, 0) + bias).sum(axis=1))
    needs_global_scale = SCHEMES[format].scaling.method == "two levels"
    assert needs_global_scale or "1 kernel," in str(layer.plan(x, w, bias))


@pytest.mark.parametrize("block", [(16, 1), (8, 32), (None, None)])
def test_an_output_in_blocks_of_several_rows(block):
    x, w = whole_numbers(29, 40), whole_numbers(40, 101)
    check(gs.fuse(lambda x, w: gs.quantize(x @ w, "int4", block=block))(x, w), x @ w, "int4", block)


@each_format
def test_activations_quantised_on_the_way_in(format):
    x, w = normal(3, 100), gs.pack(gs.quantize(normal(100, 37), "int4", block=(32, 1)))
    layer = gs.fuse(lambda x, w: gs.quantize(x, format, block=along_rows(format)) @ w)
    expected = values_of(gs.quantize(x, format, block=along_rows(format))) @ values_of(w)
    np.testing.assert_allclose(layer(x, w), expected, atol=2e-5)


@each_format
def test_its_parts_inside_fuse(format):
    def parts(x):
        q = gs.quantize(x.T, format, block=down_columns(format)).T
        return q.values.astype("f4"), q.scales.astype("f4"), q.dequantize("f2"), q + x

    x = normal(9, 70)
    for result, expected in zip(gs.fuse(parts)(x), parts(x), strict=True):
        assert_identical(result, expected)


@pytest.mark.parametrize(
    ("x", "format", "block", "error", "words"),
    [
        (np.ones((2, 2)), "int3", (1, 2), ValueError, "'int3'.*nvfp4"),
        (np.ones((2, 2)), np.int8, (1, 2), TypeError, "format must be a name"),
        (np.ones((2, 2)), "int8", 32, TypeError, "pair"),
        (np.ones((2, 2)), "int8", (1, 0), ValueError, "at least 1"),
        (np.ones((2, 2)), "int8", (1, 2.0), TypeError, "integer"),
        (np.ones((2, 2)), "mxfp4", (1, 16), ValueError, r"\(1, 32\) or \(32, 1\)"),
        (np.ones((2, 2)), "nvfp4", (16, 16), ValueError, r"\(1, 16\) or \(16, 1\)"),
        (np.ones(2), "int8", (1, 2), ValueError, "two axes"),
        (np.ones((2, 2), complex), "int8", (1, 2), TypeError, "complex128"),
    ],
)
def test_bad_arguments(x, format, block, error, words):
    with pytest.raises(error, match=words):
        gs.quantize(x, format, block=block)


def test_a_quantised_result_has_no_out():
    x = np.ones((2, 2), np.float32)
    with pytest.raises(TypeError, match="quantised result"):
        gs.fuse(lambda x: gs.quantize(x, "int8", block=(1, 2)))(x, out=x.copy())
