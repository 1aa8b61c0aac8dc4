"""Stored weights: whatever version 1 wrote loads, and whatever is inconsistent is refused."""

import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.kernel.formats import FORMATS
from tests import processes
from tests.narrow.arrays import CODES, down_columns, each_format, exact
from tests.support import assert_identical, our_modules_in, whole_numbers

FORMS = Path(__file__).parent / "data" / "forms_v1.pickle"


def loaded(like, state):
    fresh = object.__new__(type(like))
    fresh.__setstate__(state)
    return fresh


def assert_refused(weight, words="damaged", **changes):
    with pytest.raises(ValueError, match=words):
        loaded(weight, weight.__getstate__() | changes)


def test_every_form_that_version_1_wrote_loads():
    """gemmsmith 0.1.0 wrote this file, so it must never be made again."""
    entries = pickle.loads(FORMS.read_bytes())
    assert len(entries) == 19
    for weight, values in entries.values():
        with gs.Handle(provider="reference"):
            assert_identical(np.asarray(weight), values)


def test_what_the_first_release_pickled_by_a_private_path_loads():
    """Commit 0d36fc4 wrote this file. Its Dask graphs held formats, which it pickled so."""
    stored = FORMS.with_name("release_0_1_0.pickle").read_bytes()
    assert our_modules_in(stored) == {"gemmsmith", "gemmsmith.kernel.formats.base"}
    saved = pickle.loads(stored)
    assert len(saved["formats"]) == 19
    assert all(format is FORMATS[name] for name, format in saved["formats"].items())
    for weight, values in saved["weights"]:
        assert_identical(np.asarray(weight), values)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_new_pickles_name_only_public_paths(protocol):
    x = whole_numbers(32, 3)
    plain = [gs.Planar(x, x).conj(), *(exact(f, x.shape, down_columns(f)) for f in CODES)]
    packed = [gs.pack(x), *map(gs.pack, plain), gs.pack_filter(whole_numbers(4, 3, 2), groups=2)]
    gs.matmul(x.T, packed[0])  # which leaves it something cached
    for weight in (*plain, *packed):
        assert our_modules_in(pickle.dumps(weight, protocol)) == {"gemmsmith"}


@each_format
def test_each_array_must_fit_the_shape_and_the_format(format):
    q = exact(format, (2, 70, 6), down_columns(format))
    for key, part in q.__getstate__().items():
        if isinstance(part, np.ndarray) and part.ndim:
            misfits = part[:, 1:], part[..., 1:], np.tile(part, (2, 1, 1)), part[None], part.mT
            for wrong in (*misfits, part.astype("i2"), part.astype("c8"), part.tolist()):
                assert_refused(q, f"damaged: `{key}`", **{key: wrong})
            assert_refused(q, "masked", **{key: np.ma.array(part)})


@pytest.mark.parametrize(
    ("format", "key", "values"),
    [
        ("uint4", "shape", [(70, 8), (7000, 6), (2, 70, 6), (70,), (70.0, 6), (-70, 6), None]),
        ("uint4", "block", [(1, 1), (64, 1), (0, 1), (-32, 1), (32,), (32.0, 1), None]),
        ("uint4", "paired_axis", [None, -2, 0, 1, -3, -1.0, "-1"]),
        ("uint4", "format", ["uint8", "mxfp4", "int3", None]),
        ("uint4", "codes", [None]),
        ("uint4", "scales", [None, 1.0]),
        ("uint4", "global_scale", [np.ones(2), np.ones(0), np.array(1j), "1"]),
        ("int8", "format", ["uint8", "int4", "float8_e4m3fn"]),
        ("int8", "paired_axis", [-1]),
        ("int8", "version", [0, None, "1"]),
        ("int8", "unknown", [1]),
        ("mxfp8", "zeros", [np.ones((3, 6), ml_dtypes.float8_e4m3fn)]),
        ("nvfp4", "format", ["mxfp4"]),
    ],
)
def test_the_description_must_fit_the_arrays(format, key, values):
    q = exact(format, (70, 6), down_columns(format))
    for value in values:
        assert_refused(q, **{key: value})


def test_a_state_must_have_all_its_keys():
    for weight in (exact("int8", (2, 2), (1, 1)), gs.pack(whole_numbers(2, 2))):
        state = weight.__getstate__()
        partial = ({key: state[key] for key in state if key != lost} for lost in state)
        for wrong in (*partial, None, list(state)):
            with pytest.raises(ValueError, match="damaged"):
                loaded(weight, wrong)


def test_a_packed_array_is_checked_too():
    matrix, filter = gs.pack(whole_numbers(4, 3)), gs.pack_filter(whole_numbers(4, 3, 2), groups=2)
    for values in (None, [[1.0]], np.ones(3), np.array([["a"]])):
        assert_refused(matrix, values=values)
    for groups in (0, 3, None, 2.0):
        assert_refused(filter, groups=groups)
    assert_refused(matrix, groups=1)
    with pytest.raises(ValueError, match="grovps"):  # without its groups, it would be a stack
        pickle.loads(pickle.dumps(filter).replace(b"groups", b"grovps"))
    stored = pickle.dumps(gs.pack(exact("int8", (70, 6), (32, 1))), 4)
    with pytest.raises(ValueError, match=r"`scales` has shape \(3, 6\)"):
        pickle.loads(stored.replace(b"K\x20K\x01\x86", b"K\x02K\x01\x86"))


def test_a_dtype_of_the_wrong_alignment_is_refused():
    """In a process of its own, since NumPy applies it to every bfloat16."""
    message = processes.run(r"""
        import ml_dtypes, pickle
        stored = pickle.dumps(gs.pack(np.ones((4, 4), ml_dtypes.bfloat16)), 4)
        try:
            pickle.loads(stored.replace(b"NNNK\x02K\x02", b"NNNK\x02K\x00"))
        except ValueError as error:
            print(error)
    """)
    assert "size 2 and alignment 0" in message


def test_arrays_from_a_big_endian_machine_are_converted():
    q, a = exact("int8", (70, 6), (32, 1)), whole_numbers(3, 70)
    swapped = loaded(q, q.__getstate__() | {"scales": q.scales.astype(">f4")})
    assert swapped.scales.dtype.isnative
    assert_identical(gs.matmul(a, swapped), gs.matmul(a, q))


def test_a_traced_weight_can_be_copied():
    q, a = exact("int4", (70, 6), (32, 1)), whole_numbers(3, 70)
    assert_identical(gs.fuse(lambda a, q: a @ copy.copy(q))(a, q), gs.matmul(a, q))
