"""Every format against its reference: each code, the rounding, and the packed layout."""

import numpy as np
import pytest

from gemmsmith import ir
from gemmsmith.cpu import targets
from gemmsmith.kernel.formats import BFLOAT16_PIECES, FORMATS, SCHEMES
from tests.ir.running import BASELINE, procedure
from tests.support import assert_identical

LANES = 16
NARROW = [format for format in FORMATS.values() if format.bits <= 16]
ROUNDING = [format for format in NARROW if not format.whole and format.name != "float8_e8m0fnu"]

each_machine = pytest.mark.parametrize(
    "machine", [targets.host().machine, BASELINE], ids=["host", "baseline"]
)


def on_vectors(generate, inputs, type, dtype, machine):
    """`generate` applied to an array, a vector at a time."""
    padded = np.resize(inputs, -(-inputs.size // LANES) * LANES)
    out = np.empty(padded.shape, dtype)

    def body(source, target):
        with ir.loop(padded.size, step=LANES) as i:
            result = generate((source + i * type.itemsize).load(type.vector(LANES)))
            (target + i * out.itemsize).store(result)

    procedure(body, 2, machine)(padded, out)
    return out[: inputs.size]


def all_codes(format):
    return np.arange(2 if format.name == "bool" else 1 << format.bits).astype(f"u{format.itemsize}")


def assert_same_floats(actual, expected):
    """Zeros must have the same sign. Any NaN will do."""
    assert_identical(actual, expected)
    assert_identical(*(np.signbit(x)[~np.isnan(expected)] for x in (actual, expected)))


@each_machine
@pytest.mark.parametrize("format", NARROW, ids=repr)
def test_every_code_decodes(format, machine):
    codes = all_codes(format)
    decoded = on_vectors(lambda x: format.decode_as(x, ir.F32), codes, format.stored, "f4", machine)
    assert_same_floats(decoded, format.reference(codes).astype(np.float32))


def around_every_tie(format):
    """Each value, each point half way to the next, their neighbours, and what lies beyond."""
    with np.errstate(all="ignore"):
        values = format.reference(all_codes(format)).astype(np.float64)
        finite = np.unique(abs(values[np.isfinite(values)]))
        ladder = np.append(finite, 2 * finite[-1] - finite[-2])
        points = np.concatenate([ladder, (ladder[1:] + ladder[:-1]) / 2, [1e-45, 3e38, np.inf]])
        points = points.astype(np.float32)
        near = np.concatenate([points, *(np.nextafter(points, to) for to in (0, np.inf))])
    specials = [] if format.bits == 4 else [np.nan]
    return np.concatenate([near, -near, specials], dtype=np.float32)


@each_machine
@pytest.mark.parametrize("format", ROUNDING, ids=repr)
def test_rounding_from_float32(format, machine):
    values = around_every_tie(format)
    codes = on_vectors(format.encode, values, ir.F32, f"u{format.itemsize}", machine)
    with np.errstate(all="ignore"):
        expected = format.reference_codes(values)
    assert_same_floats(*(format.reference(x).astype(np.float32) for x in (codes, expected)))


@pytest.mark.parametrize("format", ROUNDING, ids=repr)
def test_float64_is_rounded_once(format):
    """Just off a tie, a detour through float32 would land on it."""
    values = format.reference(all_codes(format)).astype(np.float64)
    ladder = np.unique(abs(values[np.isfinite(values) & (values >= 0)]))
    ties = (ladder[1:] + ladder[:-1]) / 2
    for towards, expected in ((0, ladder[:-1]), (np.inf, ladder[1:])):
        near = np.nextafter(ties, towards)
        codes = on_vectors(format.encode, near, ir.F64, f"u{format.itemsize}", BASELINE)
        assert_identical(format.reference(codes).astype(np.float64), expected)


@each_machine
@pytest.mark.parametrize("format", [x for x in NARROW if x.fold > 1], ids=repr)
def test_each_step_of_a_packed_word(format, machine):
    panel = np.random.default_rng(0).choice(all_codes(format), (format.fold, 1024))
    words = np.ascontiguousarray(format.repack(panel))
    assert_identical(format.unpack(words), panel)
    for step in range(format.fold):

        def decode(words, step=step):
            return format.decode_step(words, ir.as_value(step) if step % 2 else step, ir.F32)

        decoded = on_vectors(decode, words.reshape(-1).view(np.uint32), ir.U32, "f4", machine)
        assert_same_floats(decoded, format.reference(panel[step]).astype(np.float32))


@pytest.mark.parametrize("format", [x for x in NARROW if x.fits_bfloat16], ids=repr)
def test_what_claims_to_fit_bfloat16_does(format):
    values = format.reference(all_codes(format)).astype(np.float32)
    assert not (values.view(np.uint32) & 0xFFFF).any()


@pytest.mark.parametrize("format", list({x.element: 0 for x in SCHEMES.values()}), ids=repr)
def test_the_largest_value_is_as_declared(format):
    values = format.reference(all_codes(format)).astype(np.float32)
    assert format.largest == values[np.isfinite(values)].max()


def test_three_pieces_make_a_float32():
    values = np.random.default_rng(0).integers(0, 1 << 32, 50_000, np.uint32).view(np.float32)
    values = np.append(values[np.isfinite(values) & (abs(values) > 1e-30)], np.finfo("f4").max)
    pieces = [on_vectors(piece.decode, values, ir.F32, "f4", BASELINE) for piece in BFLOAT16_PIECES]
    for piece, format in zip(pieces, BFLOAT16_PIECES, strict=True):
        assert_identical(piece, format.reference(values))
        assert not (piece.view(np.uint32) & 0xFFFF).any()
    assert_identical(np.sum(pieces, axis=0, dtype=np.float64), values.astype(np.float64))
