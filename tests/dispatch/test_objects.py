"""Objects as arguments, and nested results."""

import gc
import sys
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial, wraps
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_identical, slow, whole_numbers

X, W = whole_numbers(3, 4), whole_numbers(4, 4)


@dataclass(frozen=True, slots=True)
class Frozen:
    w: Any
    scale: Any = 2


class Layer:
    scale = 2

    def __init__(self, w=W):
        self.w = w

    def __call__(self, x):
        return x @ self.w * self.scale

    fused = gs.fuse(__call__)


def scaled(x, given):
    return x @ given.w * given.scale


@pytest.mark.parametrize("make", [Frozen, Layer, lambda w: SimpleNamespace(w=w, scale=2)])
def test_new_objects_of_one_shape_share_a_trace(make, traces):
    fused = gs.fuse(scaled)
    for w in (W, -W, W + 1):
        assert_identical(fused(X, make(w)), X @ w * 2)
    assert len(traces) == 1


@pytest.mark.parametrize("device", ["cpu", *slow("cuda-sim")])
def test_every_way_to_a_method(device):
    layer = Layer()
    with gs.Handle(device=device):
        for fused in (
            layer.fused,
            *map(gs.fuse, (layer, layer.__call__, partial(scaled, given=layer))),
        ):
            for layer.w in (W, -W):
                assert_identical(fused(X), layer(X))
                assert_identical(fused.reference(X), layer(X))


def test_our_own_operands_deep_inside_an_object():
    def function(x, model):
        return model.layers[0]["inner"](x) + x @ model.extra[0].w

    coded = gs.Quantized(W.astype("i1"), np.ones((1, 4), "f4"), format="int8", block=(None, 1))
    layers = [defaultdict(list, inner=Layer(gs.pack(W)))]
    model = SimpleNamespace(layers=layers, extra=(Frozen(coded),))
    model.itself = model
    assert_identical(gs.fuse(function)(X, model=model), X @ W * 3)


def test_what_the_function_does_not_use_may_be_anything():
    layer = Layer()
    layer.names, layer.file, layer.big = np.array(["a"]), sys.stdout, list(range(10**5))
    layer.spare = np.ones(5)
    assert_identical(layer.fused(X), layer(X))
    assert layer.fused.plan(X).arrays == 3


def test_an_objects_array_may_be_read_as_a_number():
    layer = Layer(W.copy())
    for function in (
        lambda x, layer: x * float(layer.w[0].sum()) if layer.w[0, 0] else x,
        lambda x, layer: x * (layer.w[0, 0].item() + layer.w.tolist()[0][0]),
        lambda x, layer: x * float(np.median(np.asarray(layer.w)[0, :1])),
    ):
        fused = gs.fuse(function)
        for layer.w[0, 0] in (1, 2, 0):
            assert_identical(fused(X, layer), function(X, layer))


def test_a_change_to_a_class_is_seen(monkeypatch):
    layer, fused = (
        Layer(),
        gs.fuse(lambda x, layer: layer(x) * getattr(layer, "sc" + "ale".lower())),
    )
    for scale in (2, 3, 3.0):
        monkeypatch.setattr(Layer, "scale", scale)
        assert_identical(fused(X, layer), X @ W * scale**2)
    monkeypatch.setattr(Layer, "__call__", lambda self, x: x @ self.w * 5)
    assert_identical(fused(X, layer), X @ W * 15)


def test_objects_that_are_alike_can_be_told_apart():
    first, second = Layer(None), Layer(None)
    fused = gs.fuse(lambda x, layer: x * (2 + (layer is first)))
    for layer in (first, second) * 3:
        assert_identical(fused(X, layer), X * (2 + (layer is first)))


def test_a_table_of_identities():
    first, second = Layer(None), Layer(None)
    scales = {id(first): 2, id(second): 3}
    fused = gs.fuse(lambda x, layer: x * scales[id(layer)])
    for layer in (first, second) * 2:
        assert_identical(fused(X, layer), X * scales[id(layer)])


def test_a_write_to_an_object_happens_at_each_call():
    def function(x, layer):
        layer.scale += 1
        layer.flag = True
        layer.w, layer.other = layer.other, layer.w
        return layer(x)

    ours, theirs, fused, plans = Layer(), Layer(), gs.fuse(function), set()
    ours.other = theirs.other = -W
    for ours.flag in (False,) * 3:
        assert_identical(fused(X, ours), function(X, theirs))
        assert ours.flag and ours.w is theirs.w and ours.scale == theirs.scale

    def counting(x, layer):
        layer.count += 1
        return layer(x)

    ours.count, fused = 0, gs.fuse(counting)
    plans = {fused.plan(X, ours) for _ in range(3)}
    assert len(plans) == 1 and ours.count == 3


def test_an_array_is_stored_without_a_new_trace(traces):
    def function(x, layer):
        layer.w = layer.w * 2
        return x @ layer.w

    fused = gs.fuse(function)
    for layer in (Layer(), Layer()):
        for step in (1, 2):
            assert_identical(fused(X, layer), X @ W * 2**step)
    assert len(traces) == 1


def test_arrays_are_stored_in_new_containers_too():
    def function(x, layer):
        layer.w = layer.w * 2
        layer.history.append({"y": layer(x)})
        return x + 1

    layer, fused = Layer(), gs.fuse(function)
    layer.history = []
    for step in (1, 2):
        assert_identical(fused(X, layer), X + 1)
        assert_identical(layer.history[-1]["y"], X @ W * 2 ** (step + 1))
    with pytest.raises(gs.FusionError, match="stores an array in an object"):
        fused(X, layer, out=X.copy())
    fused.plan(X, layer)
    assert_identical(layer.w, W * 4)
    assert len(layer.history) == 2


@pytest.mark.parametrize("device", ["cpu", *slow("cuda-sim")])
def test_an_array_is_written_in_place_without_a_new_trace(device, traces):
    def step(x, at, state):
        state.rows[at] = x
        state.count += 1
        state.count += 2
        return state.rows.sum(0) * state.count

    states = [SimpleNamespace(rows=np.zeros((4, 3)), count=np.zeros((), int)) for _ in range(2)]
    fused, (rows, count) = gs.fuse(step), vars(states[0]).values()
    for at in (2, 0, 2):
        given = whole_numbers(1, 3, dtype=float, seed=at) + count, np.array([at])
        with gs.Handle(device=device):
            assert_identical(fused(*given, states[0]), step(*given, states[1]))
    assert states[0].rows is rows and states[0].count is count and count == 9
    assert_identical(rows, states[1].rows)
    assert len([x for x in traces if len(x.inputs) > 1]) == 1


def test_a_write_that_does_not_happen_takes_its_other_changes_with_it():
    @gs.fuse
    def step(x, at, state):
        state.rows[at], state.steps = x, state.steps + 1
        return x * 2

    state = SimpleNamespace(rows=np.zeros((2, 3)), steps=0)
    step.plan(np.ones(3), np.array(1), state)
    with pytest.raises(IndexError):
        step(np.ones(3), np.array(2), state)
    assert state.steps == 0 and not state.rows.any()


def test_a_write_that_another_array_would_show_is_refused():
    @gs.fuse
    def step(x, state):
        state.total += 1
        return x + state.other

    memory = np.zeros(6)
    assert_identical(
        step(np.ones(3), SimpleNamespace(total=memory[:3], other=memory[3:])), np.ones(3)
    )
    for x, other in ((memory[2:5], np.ones(3)), (np.ones(3), memory[1:4])):
        with pytest.raises(gs.FusionError, match="shares memory"):
            step(x, SimpleNamespace(total=memory[:3], other=other))
    assert memory.tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("change", ["state.total += x", "state.total = state.total + x"])
def test_calls_of_a_list_see_each_others_changes(change):
    exec(f"def step(x, state): {change}; return state.total * 2", names := {})
    state = SimpleNamespace(total=np.zeros(2))
    found = gs.fuse(names["step"]).grouped([np.ones(2)] * 3, [state] * 3)
    assert [y[0] for y in found] == [2, 4, 6] and state.total[0] == 3


def test_an_object_that_was_given_may_be_returned(traces):
    class Weights:
        def __init__(self, scale):
            self.w = np.full(2, scale)

    fused = gs.fuse(lambda x, weights: {"y": x * weights.w, "weights": weights})
    for weights in map(Weights, (2.0, 3.0)):
        found = fused(np.ones(2), weights)
        assert found["weights"] is weights and (found["y"] == weights.w).all()
    assert len(traces) == 1


def test_an_outside_list_is_watched(traces):
    scales, log = [2], []
    reading, writing = gs.fuse(lambda x: x * scales[-1]), gs.fuse(lambda x: log.append(1) or x * 2)
    for scale in (2, 2, 3, 3):
        scales[0] = scale
        assert_identical(reading(X), X * scale)
    assert len(traces) == 2
    for _ in range(3):
        log.clear(), writing(X)
        assert log == [1]


@pytest.mark.parametrize("size", [None, 4])
def test_a_memoised_helper_is_watched(size, traces):
    source = iter([[2], [3]])
    scales = lru_cache(size)(lambda name: next(source))
    fused = gs.fuse(lambda x: x * scales("a")[0])
    for _ in range(4):
        assert_identical(fused(X), X * 2)
    assert len(traces) == 2
    scales("a")[0] = 5
    assert_identical(fused(X), X * 5)
    scales.cache_clear(), scales("a")
    assert_identical(fused(X), X * 3)


def test_a_debugger_keeps_its_place():
    def tracer(*_):
        return None

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        assert_identical(gs.fuse(scaled)(X, Layer()), X @ W * 2)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)


def test_no_object_or_array_is_kept_alive():
    layer = Layer(W.copy())
    layer.fused(X)
    gone = weakref.ref(layer), weakref.ref(layer.w)
    del layer
    gc.collect()
    assert [x() for x in gone] == [None, None]


def test_out_and_lists_of_calls():
    layers, out = [Layer(), Layer(-W)], np.empty((3, 4), np.float32)
    assert layers[0].fused(X, out=out) is out
    found = [out, *gs.fuse(scaled).grouped([X, X[:2]], layers)]
    for y, wanted in zip(found, (X @ W, X @ W, X[:2] @ -W), strict=True):
        assert_identical(y, wanted * 2)


def test_nested_results_keep_their_form():
    def function(x, w):
        y = x @ w
        return OrderedDict(a=[Frozen(y, None), (y * 2, 1.5)], b=y)

    found = gs.fuse(function)(X, W)
    (record, (doubled, number)), y = found.values()
    assert (type(found), type(found["a"]), type(record)) == (OrderedDict, list, Frozen)
    assert record.w is y and record.scale is None and type(number) is float
    assert_identical(doubled, X @ W * 2)


@pytest.mark.parametrize("returned", [lambda x: (x, Layer()), lambda x: {"a": None}])
def test_other_results_are_refused(returned):
    with pytest.raises(gs.FusionError, match="it returned"):
        gs.fuse(returned)(X)


@pytest.mark.parametrize("place", ["member", "enum", "tuple", "held tuple", "dunder", "wrapped"])
def test_state_in_an_unusual_place_is_seen(place):
    mode, record = Enum("Mode", "A"), type("Record", (namedtuple("Record", "a"),), {})(1)
    table = {"scale": 1}
    kind, wrapper = type("Kind", (), {"__table__": table}), wraps(lambda: table["scale"])(lambda: 0)
    function, given = {
        "member": (lambda x, y: x * y.scale, mode.A),
        "enum": (lambda x, y: x * y.scale, mode),
        "tuple": (lambda x, y: x * (y or record).scale, None),
        "held tuple": (lambda x, y: x * y.record.scale, SimpleNamespace(record=record)),
        "dunder": (lambda x, y: x * y.__table__["scale"], kind()),
        "wrapped": (lambda x, y: x * wrapper.__wrapped__(), None),
    }[place]
    fused, owner = gs.fuse(function), {"member": mode.A, "enum": mode}.get(place, record)
    for scale in (2, 3):
        owner.scale = table["scale"] = scale
        assert_identical(fused(X, given), X * scale)
