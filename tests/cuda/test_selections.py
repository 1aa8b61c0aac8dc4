"""Reading and writing by index, and the work on blocks that quantising needs."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.graph import states
from gemmsmith.graph.traced import Traced
from gemmsmith.schedule import selections
from tests.cuda.families import F16, check, halves
from tests.support import assert_identical, normal, slow
from tests.support import whole_numbers as whole


def indices(length, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(-length, length, shape).astype(dtype)


def picked(x, w, labels):
    z = gs.matmul(x, w.T, out_dtype=np.float32)
    return z.max(1, keepdims=True) - np.take_along_axis(z, labels, 1)


@pytest.mark.parametrize("pipeline", ["hopper", *slow("ampere")])
@pytest.mark.parametrize("count", [1, *slow(3)])
@pytest.mark.parametrize("columns", [300, *slow(40)])
def test_picking_from_a_product(request, monkeypatch, handle, pipeline, columns, count):
    monkeypatch.setattr(selections, "_LARGE", 1000)
    request.getfixturevalue(pipeline)
    check(picked, *halves((9, 16), (columns, 16)), indices(columns, 9, count))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("count", [1, 5])
def test_labels_are_picked_without_storing_the_product(target, count):
    arrays = np.empty((8192, 2048), F16), np.empty((128256, 2048), F16)
    arrays += (np.empty((8192, count), int),)
    assert gs.fuse(picked).plan(*arrays, target=target).workspace_bytes < 64 << 20


@pytest.mark.parametrize(
    ("shape", "wanted", "axis", "dtype"),
    [
        ((5, 40), (5, 7), 1, "f4"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ((40, 6), (7, 1), 0, F16),
                ((3, 600), (3, 1), 1, "i1"),
                ((3, 20), (3, 1), 1, bool),
                ((1, 9, 4), (3, 11, 4), 1, "c8"),
                ((9,), (20,), 0, "f8"),
            ]
        ),
    ],
)
def test_taking_from_an_array(handle, shape, wanted, axis, dtype):
    x, chosen = whole(*shape, dtype=dtype), indices(shape[axis], *wanted, dtype="i2")
    check(lambda x, chosen: np.take_along_axis(x, chosen, axis), x, chosen)


@pytest.mark.parametrize("count", [1, 2])
def test_an_index_out_of_bounds_takes_the_nearest_end(handle, count):
    x, wild = normal(4, 9), np.array([[9], [-10], [2**63 - 1], [-(2**63)]]).repeat(count, 1)
    found = gs.fuse(lambda x, i: np.take_along_axis(x, i, 1))(x, wild)
    assert_identical(found, x[range(4), [8, 0, 8, 0]][:, None].repeat(count, 1))


@pytest.mark.parametrize("axis", [1, *slow(0, 2)])
def test_the_gradient_of_taking_adds_repeated_indices(handle, axis):
    def scattered(g, chosen):
        return Traced(states.scatter(g.node, chosen.node, axis, 5)).astype(np.float32)

    check(scattered, whole(3, 20, 8), indices(5, 3, 20, 8) % 5)


@pytest.mark.parametrize(
    ("format", "block", "shape"),
    [
        ("int4", (1, 16), (5, 41)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("int8", (None, 1), (70, 9)),
                ("uint8", (32, None), (70, 9)),
                ("uint4", (8, 1), (20, 6)),
                ("float8_e4m3fn", (8, 128), (20, 256)),
                ("float8_e5m2", (1, None), (4, 70)),
                ("mxfp8", (1, 32), (4, 96)),
                ("mxfp4", (32, 1), (70, 5)),
                ("nvfp4", (1, 16), (2, 3, 48)),
            ]
        ),
    ],
)
def test_quantising_gives_what_the_cpu_gives(handle, format, block, shape):
    x = normal(*shape)
    x[..., 0, :] = 0
    found = gs.quantize(x, format, block=block)
    with gs.Handle(device="cpu"):
        wanted = gs.quantize(x, format, block=block)
        assert_identical(np.asarray(found.scales), np.asarray(wanted.scales))
        assert_identical(found.dequantize(), wanted.dequantize())


def quantised_product(format, block):
    return gs.fuse(lambda x, w: gs.quantize(gs.relu(x @ w.T) - 3, format, block=(1, block)))


BLOCKS = [
    ("float8_e4m3fn", 128),
    *slow(("mxfp4", 32), ("uint4", 64), ("mxfp8", 32), ("int8", 16)),
]


@pytest.mark.parametrize("case", BLOCKS, ids=str)
def test_a_product_is_quantised_in_its_epilogue(handle, hopper, uses, case):
    fused, arrays = quantised_product(*case), halves((9, 16), (256, 16))
    found = fused(*arrays)
    uses("k16")
    with gs.Handle(device="cpu"):
        assert_identical(np.asarray(found.scales), np.asarray(fused(*arrays).scales))
        assert_identical(found.dequantize(), fused(*arrays).dequantize())


@pytest.mark.parametrize("case", BLOCKS, ids=str)
def test_quantising_a_large_product_or_array_takes_no_workspace(case):
    x, (format, block) = np.empty((8192, 2048), F16), case
    assert not quantised_product(*case).plan(x, x, target="sm_90").workspace_bytes
    alone = gs.fuse(lambda x: gs.quantize(x, format, block=(1, block))).plan(x, target="sm_90")
    assert alone.workspace_bytes <= x.size * format.endswith("4")  # codes wait to be paired


def test_a_short_last_block_stores_no_copy_of_the_array():
    quantise = gs.fuse(lambda x: gs.quantize(x, "float8_e4m3fn", block=(128, 128)))
    assert quantise.plan(np.empty((8000, 4000), F16), target="sm_90").workspace_bytes < 4 << 20
