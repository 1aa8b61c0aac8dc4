"""A new shape repeats a recording, and gives the bits that a fresh plan would."""

import gc
import math
import random
import weakref
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.dispatch import cache, shapes
from gemmsmith.graph import tapes
from gemmsmith.kernel.parameters import lift
from tests.support import assert_identical, normal, slow


def attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def keys(n, dtype=np.float32):
    return [normal(2, rows, 16, dtype=dtype, seed=i) for i, rows in enumerate((1, n, n))]


def rows(n, dtype=np.float32):
    return normal(n, 24, dtype=dtype), normal(24, 40, dtype=dtype)


CASES = {
    "attention": (attention, keys),
    "columns": (lambda q, k, v: q @ k.mT, keys),
    "depth": (lambda q, k, v: k.mT @ v, keys),
    "rows": (lambda x, w: gs.gelu(x @ w + 1), rows),
    "mean": (lambda x, w: (x @ w).mean(0) / x.shape[0] ** 0.5, rows),
    "slice": (lambda x, w, n: x[n // 2 : n] @ w, lambda n, dtype: (*rows(9000, dtype), n)),
    "scan": (lambda x, w: np.cumsum(x, 0), rows),
    "search": (lambda q, k, v: gs.topk(q @ k.mT, 1)[0], keys),
    "nearest": (
        lambda q, k, v: np.take_along_axis(z := q @ k.mT, z.argmin(-1)[..., None], -1),
        keys,
    ),
    "gram": (lambda x, w: x.T @ x, rows),
    "heads": (lambda x, w: (y := (x @ w).reshape(-1, 2, 20)) * y.max(-1, keepdims=True), rows),
    "join": (lambda q, k, v: attention(q, np.concatenate([k[:, 1:], q], 1), v), keys),
}


def assert_as_if_fresh(function, make, sizes):
    fused = gs.fuse(function)
    for n in sizes:
        assert_identical(fused(*make(n)), gs.fuse(function)(*make(n)))


@pytest.mark.parametrize("case", ["attention", *slow(*[*CASES][1:])])
def test_a_growing_size_is_soon_neither_traced_nor_planned(case, traces):
    function, make = CASES[case]
    fused, sizes = gs.fuse(function), range(140, 156)
    found = [fused(*make(n, np.float32)) for n in sizes]
    assert len(traces) <= 10
    for n, result in zip(sizes, found, strict=True):
        assert_identical(result, gs.fuse(function)(*make(n, np.float32)))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("threads", [1, 3])
def test_every_size_has_the_bits_of_a_fresh_plan(case, threads):
    function, make = CASES[case]
    sizes = [*range(2, 150), *range(250, 260), *range(8186, 8196), *range(40, 0, -1)]
    with gs.Handle(threads=threads):
        assert_as_if_fresh(function, lambda n: make(n, np.float32), sizes)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case, traces):
    function, make = CASES[case]
    sizes = range(136, 136 + 12 * 8, 8)
    with gs.Handle(device="cuda-sim"):
        assert_as_if_fresh(function, lambda n: make(n, np.float16), sizes)
    assert case == "scan" or len({id(x) for x in traces}) < 2 * len(sizes) + 6


def test_tensors_of_new_sizes_and_integers_go_straight_to_a_recording(monkeypatch):
    torch = pytest.importorskip("torch")

    def function(x, n, w, more):
        return x[:n] @ w * more[0]

    fused, w = gs.fuse(function), torch.eye(8)
    for more in (lambda n: (2.0,), lambda n: (n % 7 + 2,)):
        for n in range(140, 160):
            x = torch.arange(16.0 * n).reshape(2 * n, 8)[:: 1 + (n > 154)]
            assert torch.equal(fused(x, n - 3, w, more(n)), function(x, n - 3, w, more(n)))
    monkeypatch.setattr(shapes.Sizes, "__init__", None)
    x = torch.arange(16.0 * 170).reshape(-1, 8)[::2]
    assert torch.equal(fused(x, 160, w, (2.0,)), 2 * x[:160])


def test_decoding_on_a_gpu_keeps_its_kernels_as_the_keys_grow():
    def kernels(n):
        q, k = np.empty((2, 1, 64), np.float16), np.empty((2, n, 64), np.float16)
        plan = gs.fuse(attention).plan(q, k, k, target="sm_90")
        return tuple(lift(kernel.config)[0] for kernel, _ in plan.launches)

    assert kernels(900) == kernels(1152) == kernels(1400) == kernels(2048)


def test_empty_splits_add_nothing():
    q, k, v = (normal(2, n, 64, dtype=np.float16, seed=i) for i, n in enumerate((1, 1100, 1100)))
    with gs.Handle(device="cuda-sim") as handle:
        found = gs.fuse(attention)(q, k, v)
    assert "in 16 splits of 128" in str(handle.last_operation)
    np.testing.assert_allclose(found, attention(*(x.astype(float) for x in (q, k, v))), atol=1e-3)


TABLE = {150: 5.0}


@lru_cache
def cached(n):
    return n % 3


@pytest.mark.parametrize(
    "factor",
    [
        lambda n: 3 if n == 150 else 2,
        lambda n: 3 if n in {1, 150} else 2,
        lambda n: TABLE.get(n, 2),
        lambda n: math.sqrt(n),
        lambda n: 2.5 * n // 7,
        lambda n: len(range(n)),
        lambda n: len(str(n - 50)),
        lambda n: 3 if type(n) is int and n > 149 else 2,
        lambda n: np.float32(0.1) * n,
    ],
)
def test_whatever_a_function_does_with_a_size(factor):
    fused = gs.fuse(lambda x: x * factor(x.shape[0]))
    for n in range(142, 153):
        assert_identical(fused(normal(n)), normal(n) * factor(n))


@pytest.mark.parametrize("power", [lambda n: 2 ** (150 - n), lambda n: (150 - n) ** 0.5])
def test_a_power_of_a_size_may_change_its_type(power):
    fused = gs.fuse(lambda x: x * power(x.shape[0]))
    for n in range(142, 153):
        x = np.ones(n, np.int32)
        assert_identical(fused(x), x * power(n))


@pytest.mark.parametrize(
    "unused",
    [
        lambda n: 1 / (150 - n),
        lambda n: 1 // (150 - n),
        lambda n: 1.5 % (150 - n),
        lambda n: 1 << (149 - n),
        lambda n: (1 << (n + 874)) * 1.0,
        lambda n: round(n * 1.2e306),
    ],
)
def test_arithmetic_that_fails_does_so_even_if_it_is_unused(unused):
    fused = gs.fuse(lambda x: (unused(x.shape[0]), x * 2)[1])
    for n in range(142, 150):
        fused(normal(n))
    with pytest.raises((ArithmeticError, ValueError)):
        fused(normal(150))


@pytest.mark.parametrize("start", [143, 144, 145])
def test_an_error_that_is_caught_is_not_taken_for_the_rule(start):
    def function(x):
        try:
            return x * (1 / (x.shape[0] - 149))
        except ZeroDivisionError:
            return x

    fused = gs.fuse(function)
    for n in range(start, 153):
        assert_identical(fused(normal(n)), function(normal(n)))


@pytest.mark.parametrize("state", [SimpleNamespace(), type("State", (), {})])
def test_a_size_that_is_stored_stays_a_number(state):
    def function(x):
        state.rows = x.shape[0]
        return x * 2

    fused = gs.fuse(function)
    for n in range(140, 150):
        state.rows = min(n, 147)
        fused(normal(n))
        assert type(state.rows) is int and state.rows == n


def test_a_size_that_an_argument_keeps_stays_a_number():
    def function(x, state):
        state.longest = max(x.shape[0], state.longest)
        return x * 2

    for longest in range(143, 148):
        fused, state = gs.fuse(function), SimpleNamespace(longest=longest)
        for n in range(140, 150):
            fused(normal(n), state)
            assert type(state.longest) is int and state.longest == max(n, longest)


def warmed(function, make, **options):
    fused = gs.fuse(function)
    for n in range(140, 148):
        fused(*make(n), **options)
    return fused


def test_a_repeated_recording_still_sees_state_and_errors(traces):
    scales = {"scale": 2}
    fused = warmed(lambda x, y: (x + y) * scales["scale"], lambda n: [normal(n)] * 2)
    scales["scale"] = 3
    assert_identical(fused(normal(150), normal(150)), normal(150) * 2 * 3)
    with pytest.raises(ValueError, match="broadcast"):
        fused(normal(151), normal(152))
    assert_identical(fused(normal(153), normal(1)), (normal(153) + normal(1)) * 3)


def test_the_plan_that_ran_can_be_read_and_out_written(traces):
    function, make = CASES["rows"]
    fused = gs.fuse(function)
    with gs.Handle() as handle:
        for n in range(140, 150):
            x, w = make(n)
            fused(x, w, out=(out := np.empty((n, 40), np.float32)))
    assert len(traces) < 10
    assert isinstance(plan := handle.last_operation, gs.Plan) and "149" in str(plan)
    assert plan.launches[0].kernel.config.problem.shape == (149, 40)
    assert_identical(out, gs.fuse(function)(x, w))


def test_out_may_still_overlap_an_input():
    fused = gs.fuse(lambda x: x[::1] + x[:1])
    for n in range(140, 150):
        assert_identical(fused(x := normal(n), out=x), normal(n) + normal(n)[0])


def test_ends_are_still_checked():
    def make(n):
        return normal(n, 8), normal(2, 8, 8), np.array([5, 100])

    fused = warmed(lambda x, w, ends: gs.grouped_matmul(x, w, ends=ends), make)
    assert_identical(fused(*make(150)), gs.fuse(fused.__wrapped__)(*make(150)))
    with pytest.raises(ValueError, match="ends"):
        fused(*make(151)[:2], np.array([5, 152]))


def test_the_caches_stay_bounded_and_keep_no_array(monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 16)
    monkeypatch.setattr(shapes, "MOST_RECORDINGS", 2)
    fused, gone = gs.fuse(lambda x: x * (2, 3, 5)[x.shape[0] % 3]), []
    for n in range(140, 200):
        fused(x := normal(n))
        gone.append(weakref.ref(x))
    del x
    gc.collect()
    (family,) = fused._calls.families.values()
    assert len(fused._calls) <= 16 and len(family._recordings) == 2
    assert not any(x() is not None for x in gone)


def test_few_replayed_calls_are_kept(monkeypatch):
    monkeypatch.setattr(cache, "MOST_REPLAYED", 8)
    fused = gs.fuse(lambda x: x * 2)
    for n in range(140, 200):
        fused(normal(n))
    assert len(fused._calls) < 30


def test_a_tape_repeats_any_arithmetic_that_takes_the_same_path():
    def function(a, b):
        whole, rest = divmod(max(a, b) * 3 - 7, 4)
        return (
            -(-whole // 5) << 1,
            min(rest, 2) ** 2 / b,
            abs(a - b).bit_length(),
            math.ceil(a / 7),
        )

    rng, hits = random.Random(0), 0
    with tapes.Tape() as tape:
        results = function(tape.input(40), tape.input(9))
    replay = shapes.Replay(tape, results, (), ())
    for _ in range(200):
        a, b = rng.randrange(1, 99), rng.randrange(1, 99)
        hits += (found := replay.make(a, b)) is not None
        assert found in (None, function(a, b))
    assert 20 < hits < 180
    with pytest.raises(RuntimeError, match="kept from the recording"):
        results[0] + 1
