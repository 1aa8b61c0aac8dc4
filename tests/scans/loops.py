"""The other operators, by sequential loops in float64."""

import random
from itertools import pairwise

import numpy as np

import gemmsmith as gs
from tests.scans.oracles import ragged_ends

UFUNCS = {
    "cumprod": np.multiply,
    "cummax": np.maximum,
    "cummin": np.minimum,
    "logcumsumexp": np.logaddexp,
}
OPERATORS = [*UFUNCS, "linear_scan"]


def looped(name, *arrays, axis=-1, reverse=False, initial=0.0, segment_size=None, ends=None):
    """In float64, or for integers in their own type. `initial` has a value for each line."""
    wide = [x if x.dtype.kind in "iub" else x.astype(np.float64) for x in map(np.asarray, arrays)]
    lines = [np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(*wide)]
    size, step, parts = segment_size or len(lines[0]), -1 if reverse else 1, []
    stops = range(size, len(lines[0]) + size, size) if ends is None else ends
    with np.errstate(all="ignore"):
        for start, stop in pairwise([0, *stops]):
            terms = [x[start:stop][::step] for x in lines]
            found = UFUNCS[name].accumulate(*terms) if name in UFUNCS else _linear(*terms, initial)
            parts.append(found[::step])
    return np.moveaxis(np.concatenate(parts), 0, axis)


def _linear(a, b, h):
    steps = zip(a, b, strict=True) if a.ndim > 1 else zip(a.tolist(), b.tolist(), strict=True)
    return np.array([h := factor * h + term for factor, term in steps]).reshape(b.shape)


def operands(name, *shape, dtype=np.float32):
    """Values whose scan keeps changing, and remembers far back."""
    rng = np.random.default_rng(shape)
    noise, signs = rng.standard_normal((2, *shape)), rng.choice([-1, 1], shape)
    factors = signs * np.exp(noise[0] / 100)
    if name == "linear_scan":
        return [factors.astype(dtype), noise[1].astype(dtype)]
    trend = np.indices(shape).sum(0) / (-50 if name == "cummin" else 50)
    return [(factors if name == "cumprod" else noise[0] + trend).astype(dtype)]


def cut_by(size, length):
    return {"ends": ragged_ends(length, 100)} if size == "ragged" else {"segment_size": size}


def check(name, *arrays, axis=-1, place=lambda x: x, rtol=None, **options):
    """The function is new, so that no call planned with other settings is remembered."""
    scan = gs.fuse(lambda *x, **options: getattr(gs, name)(*x, axis, **options))
    placed = {key: place(x) if key == "initial" and np.ndim(x) else x for key, x in options.items()}
    found = np.asarray(scan(*map(place, arrays), **placed))
    wanted = looped(name, *arrays, axis=axis, **options)
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(found, wanted, strict=True)
        return
    assert found.dtype == np.result_type(*arrays)
    with np.errstate(over="ignore"):
        rounded = wanted.astype(found.dtype).astype(np.float64)
    rtol = rtol or {8: 1e-9, 4: 1.2e-7, 2: 8e-3}[found.itemsize]
    atol = rtol if name in ("linear_scan", "logcumsumexp") else 1e-317
    np.testing.assert_allclose(found.astype(np.float64), rounded, rtol=rtol, atol=atol)


def check_at_random(seed, counts, lengths, place=lambda x: x):
    """Of lines that are transposed, strided or broadcast, each operand in its own way."""
    rng = random.Random(seed)
    name, length = rng.choice([*OPERATORS, *["linear_scan"] * 3]), rng.choice(lengths)
    shape = (rng.choice(counts[:3]), rng.choice(counts), length)
    layouts = [
        *[lambda x: x] * 3,
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: x.mT.copy().mT,
        lambda x: x.repeat(2, -1)[..., ::2],
        lambda x: np.broadcast_to(x[:, :1], shape),
    ]
    arrays = operands(name, *shape, dtype=rng.choice(["f4", "f4", "f8"]))
    arrays = [rng.choice(layouts)(x) for x in arrays]
    options = cut_by(rng.choice([None, None, 2, 10, 13, 65, 700, "ragged"]), length)
    if name == "linear_scan":
        arrays[0] = rng.choice([arrays[0], arrays[0], 0.9 * arrays[0][..., :1]])
        starts = np.arange(shape[0] * shape[1], dtype="f4").reshape(shape[:2])
        options["initial"] = rng.choice([0.0, 2.0, starts, starts[0]])
    check(name, *arrays, place=place, rtol=1e-6, reverse=rng.random() < 0.5, **options)


def wild_cases(length):
    """Float64 operands whose parts overflow, underflow or cancel where the loop does not, and the
    other way round. The marked values are far enough apart to fall to different threads."""

    def ones(*values):
        x = np.ones(length)
        x[np.linspace(length // 9, length - length // 7, len(values)).astype(int)] = values
        return x

    def together(*values):
        x = ones(values[0], 1, values[-1])
        x[length // 2 :][: len(values) - 2] = values[1:-1]
        return x

    big, tiny, zeros = 1e200, 1e-200, np.zeros(length)
    factors = {
        "stays infinite": ones(big, big, tiny, tiny),
        "stays zero": ones(tiny, tiny, big, big),
        "overflows for a moment": together(big, big, tiny, 2),
        "underflows for a moment": together(tiny, tiny, big, 2),
        "only a part overflows": together(tiny, big, big, tiny),
        "only a part underflows": together(big, tiny, tiny, big),
        "zero, then huge": together(0, big, big, -1),
        "infinite, then tiny": together(np.inf, tiny, tiny, -1),
        "overflow meets zero": ones(big, big, 0, 1),
        "not a number": ones(2, np.nan, 0),
    }
    cases = {f"cumprod {key}": ("cumprod", [x], {}) for key, x in factors.items()}
    cases |= {
        f"linear {k}": ("linear_scan", [x, zeros], {"initial": 1.0}) for k, x in factors.items()
    }
    doubling = np.full(length, 2.0)
    cases["linear at rest"] = "linear_scan", [doubling, zeros], {"initial": 0.0}
    cases["linear fixed point"] = "linear_scan", [doubling, zeros - 1], {"initial": 1.0}
    cases["linear decay of infinity"] = "linear_scan", [doubling / 400, zeros], {"initial": np.inf}
    return cases
