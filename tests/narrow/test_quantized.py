"""`Quantized` as an object: what it accepts, what it shows, and how it is stored."""

import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.kernel.formats import SCHEMES
from tests.narrow.arrays import CODES, along_rows, each_format, exact, values_of
from tests.support import assert_identical

VERSION_1 = Path(__file__).with_name("quantized-version-1.pickle")


def assert_same(q, other):
    assert (q.format, q.block, q.global_scale) == (other.format, other.block, other.global_scale)
    assert_identical(q.values, other.values)
    assert_identical(q.scales, other.scales)
    assert_identical(values_of(q), values_of(other))


def test_the_arguments_are_its_attributes():
    values, scales, zeros = np.arange(6, dtype="u1").reshape(2, 3), np.array([2.0, 4]), [1, 5]
    q = gs.Quantized(values, scales, zeros, format="uint8", block=(1, None), global_scale=0.5)
    assert q.values is values
    assert q.scales is scales
    assert (q.zero_points.tolist(), q.block, q.global_scale) == (zeros, (1, None), 0.5)
    assert q.dequantize().tolist() == [[-1, 0, 1], [-4, -2, 0]]
    assert (q.T.shape, q.T.block) == ((3, 2), (None, 1))


@each_format
@pytest.mark.parametrize("order", [np.ascontiguousarray, np.asfortranarray])
def test_dequantize_and_transpose(format, order):
    q = exact(format, (7, 71), along_rows(format), order)
    assert q.values.dtype == CODES[format][0]
    assert_identical(q.dequantize(), values_of(q).astype(np.float32))
    assert_identical(q.T.dequantize(np.float64), values_of(q).T)
    assert_identical(q.T.values, q.values.T)


def test_it_stands_for_its_values():
    q = exact("int4", (3, 5, 40), (2, 16))
    x = values_of(q).astype(np.float32)
    assert_identical(np.asarray(q), x)
    assert_identical(q + 1, x + 1)
    assert_identical(np.concatenate([q, q]), np.concatenate([x, x]))
    assert_identical(q[1:, 2], x[1:, 2])
    assert_identical(gs.relu(q), np.maximum(x, 0))
    moved = gs.fuse(lambda q, y: q.transpose(2, 0, 1)[1::3] + y)
    assert_identical(moved(q, x.T[1::3].mT), moved.__wrapped__(x, x.T[1::3].mT))
    assert_identical(gs.fuse(lambda q: q.transpose(2, 0, 1) * 2)(q), x.transpose(2, 0, 1) * 2)
    assert type(q[1]) is gs.Quantized


@pytest.mark.parametrize("format", [x.name for x in SCHEMES.values() if x.element.bits == 4])
def test_four_bits_take_half_a_byte(format):
    q = exact(format, (512, 512), along_rows(format))
    for stored in (q, gs.pack(q)):
        assert len(pickle.dumps(stored)) < 0.7 * q.size
    assert gs.pack(q)._content._parts.codes.memory.nbytes == q.size // 2


def test_values_of_any_type_that_holds_them():
    for dtype in (ml_dtypes.int4, np.int64, np.float32):
        q = gs.Quantized(np.array([[-8, 7]], dtype), 2, format="int4", block=(None, None))
        assert q.dequantize().tolist() == [[-16, 14]]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"values": [[8, 0]]}, ValueError, "`values` has 8.*'int4'"),
        ({"values": [[0.5, 0]]}, ValueError, "`values` has 0.5"),
        ({"values": [[np.nan, 0]]}, ValueError, "`values` has nan"),
        ({"values": [[2.5, 0]], "format": "nvfp4", "block": (1, 16)}, ValueError, "has 2.5"),
        ({"values": [1, 0]}, ValueError, "two axes"),
        ({"scales": [1.0, 2, 3]}, ValueError, r"`scales` has shape \(3,\).*\(1, 1\)"),
        ({"scales": [[1j]]}, TypeError, "`scales` has dtype complex"),
        ({"zero_points": [[9]]}, ValueError, "`zero_points` has 9"),
        ({"zero_points": [[1, 1]]}, ValueError, "`zero_points` has shape"),
        ({"zero_points": 1, "format": "float8_e5m2"}, ValueError, "no zero points"),
        ({"global_scale": [1, 2]}, ValueError, "one number"),
        ({"scales": np.uint8(127), "format": "mxfp4", "block": (1, 32)}, TypeError, "e8m0"),
    ],
)
def test_bad_arguments(change, error, words):
    good = {"values": [[1, 0]], "scales": [[1.0]], "format": "int4", "block": (1, 2)}
    with pytest.raises(error, match=words):
        gs.Quantized(**good | change)


def test_packing_takes_a_snapshot():
    q = exact("uint8", (40, 19), (32, 1))
    packed, before = gs.pack(q), copy.deepcopy(q)
    q.values[:] = q.scales[:] = q.zero_points[:] = packed.unpack().scales[:] = 0
    assert_same(packed.unpack(), before)
    assert (packed.shape, packed.format) == (q.shape, q.format)


@each_format
def test_it_survives_pickling(format):
    q = exact(format, (2, 7, 71), along_rows(format)).mT
    assert_same(pickle.loads(pickle.dumps(q)), q)
    assert_same(pickle.loads(pickle.dumps(gs.pack(q))).unpack(), q)


def test_a_version_1_pickle_loads():
    """Users keep such files, so this one must never be made again."""
    entries = pickle.loads(VERSION_1.read_bytes())
    assert len({q.format for q, _, _ in entries}) == 9
    for q, packed, values in entries:
        assert_identical(q.dequantize(), values)
        assert_identical(gs.matmul(np.eye(len(values), dtype="f4"), packed), values)


def test_a_pickle_from_the_future_is_refused():
    stored = pickle.dumps(exact("int8", (2, 2), (1, 1)), 4)
    with pytest.raises(ValueError, match=r"quantised.*version 99.*newer gemmsmith"):
        pickle.loads(stored.replace(b"version\x94K\x01", b"version\x94K\x63"))
