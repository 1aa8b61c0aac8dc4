"""A call gives what the undecorated function would give at that moment."""

import abc
import functools
import gc
import math
import random
import sys
import threading
import weakref
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_identical

X = np.ones(3, np.float32)
SCALE = 2


def assert_follows(function, change):
    """`function` multiplies by 2, until `change` gives it another number."""
    fused = gs.fuse(function)
    assert_identical(fused(X), 2 * X)
    for scale in (3, 0.5, 2):
        change(scale)
        assert_identical(fused(X), scale * X)


def helper(x):
    return x * SCALE


@functools.wraps(np.negative)
def disguised_helper(x):
    return x * SCALE


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(helper, id="directly"),
        pytest.param(lambda x: helper(x), id="helper"),
        pytest.param(lambda x: disguised_helper(x), id="wrapper"),
        pytest.param(lambda x, inner=gs.fuse(helper): inner(x), id="fused"),  # noqa: B008
        pytest.param(lambda x, steps=(helper,): steps[0](x), id="container"),
        pytest.param(lambda x: next(x * SCALE for _ in "."), id="generator"),
        pytest.param(functools.partial(helper), id="partial"),
    ],
)
def test_a_global(function, monkeypatch):
    assert_follows(function, lambda value: monkeypatch.setitem(globals(), "SCALE", value))


def test_a_closure_variable():
    scale = 2

    def change(value):
        nonlocal scale
        scale = value

    assert_follows(lambda x: x * scale, change)


def test_a_redefined_helper(monkeypatch):
    def change(value):
        monkeypatch.setitem(globals(), "helper", lambda x: x * value)

    assert_follows(lambda x: helper(x), change)


@dataclass(slots=True)
class Slotted:
    scale: float = 2


class Inherited:
    scale = 2


class Computed:
    hidden = 2

    @property
    def scale(self):
        return self.hidden

    @scale.setter
    def scale(self, value):
        self.hidden = value


def module():
    settings = ModuleType("settings")
    settings.scale = 2
    return settings


@pytest.mark.parametrize(
    "make",
    [
        lambda: SimpleNamespace(scale=2),
        Slotted,
        Inherited,
        Computed,
        module,
        lambda: type("Child", (Inherited,), {}),
    ],
)
def test_an_attribute(make):
    model = SimpleNamespace(config=make())
    assert_follows(
        lambda x: x * model.config.scale, functools.partial(setattr, model.config, "scale")
    )


def test_an_attribute_that_appears_later():
    config = SimpleNamespace()
    change = functools.partial(setattr, config, "scale")
    assert_follows(lambda x: x * getattr(config, "scale", 2), change)


def test_an_attribute_of_an_argument():
    fused, config = gs.fuse(lambda x, config: x * config.scale), Slotted()
    assert_identical(fused(X, config), 2 * X)
    config.scale = 3
    assert_identical(fused(X, config), 3 * X)


def test_an_attribute_of_self():
    class Layer(Inherited):
        def scaled(self, x):
            return x * self.scale

        def __call__(self, x):
            return self.scaled(x)

    layer = Layer()
    assert_follows(layer, functools.partial(setattr, layer, "scale"))


def test_a_flag_changes_the_graph():
    config = SimpleNamespace(negate=False)
    fused = gs.fuse(lambda x: -x if config.negate else x * 2)
    assert_identical(fused(X), 2 * X)
    config.negate = True
    assert_identical(fused(X), -X)


def test_the_sign_of_zero_is_a_change(monkeypatch):
    fused = gs.fuse(helper)
    for zero in (0.0, -0.0):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", zero)
        assert_identical(np.signbit(fused(X)), np.signbit(X * zero))


def test_two_lambdas_on_one_line():
    double, triple = gs.fuse(lambda x: x * 2), gs.fuse(lambda x: x * 3)
    assert_identical(double(X), 2 * X)
    assert_identical(triple(X), 3 * X)


def test_a_function_without_source():
    namespace = {"scale": 2}
    function = eval("lambda x: x * scale", namespace)
    assert_follows(function, lambda value: namespace.update(scale=value))


class Scaled(NamedTuple):
    unused: int = 0

    @property
    def scale(self):
        return SCALE


def importing(x):
    import builtins

    return x * builtins.__import__("sys").modules[__name__].SCALE


@pytest.mark.parametrize(
    "function",
    [
        importing,
        lambda x: x * globals()["SCALE"],
        lambda x: x * eval("SCALE"),
        lambda x: x * helper.__globals__["SCALE"],
        lambda x, record=Scaled(): x * record.scale,  # noqa: B008
        lambda x, *, inner=helper: inner(x),
        lambda x: x * np.frompyfunc(helper, 1, 1)(1),
        lambda x, ufunc=np.frompyfunc(helper, 1, 1): x * ufunc(1),  # noqa: B008
        lambda x: x * (sys if x.ndim else math).modules[__name__].SCALE,
    ],
)
def test_a_global_by_a_roundabout_way(function, monkeypatch):
    assert_follows(function, lambda value: monkeypatch.setitem(globals(), "SCALE", value))


@pytest.mark.parametrize("argument", [helper, Scaled(), {"step": helper}])
def test_a_global_that_an_argument_reads(argument, monkeypatch):
    fused = gs.fuse(
        lambda x, y: (
            x * y.scale if isinstance(y, tuple) else y["step"](x) if isinstance(y, dict) else y(x)
        )
    )
    for scale in (2, 3):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_identical(fused(X, argument), scale * X)


@pytest.mark.parametrize("box", [{0: 2}, [2], np.array([2], np.float32)], ids=repr)
def test_an_item(box):
    nested = ((box,),)
    assert_follows(lambda x: x * float(nested[0][0][0]), functools.partial(box.__setitem__, 0))


def test_a_named_item_and_what_is_used_beside_it():
    box = {"scale": 2, "other": 1}
    assert_follows(lambda x: x * box["scale"], lambda value: box.update(scale=value))
    for function in (
        lambda x: x * box["scale" if x.ndim else "other"],
        lambda x: x * box["other" if not x.ndim else "scale"],
        lambda x: x * (box if x.ndim else SETTINGS)["scale"],
        lambda x: x * box["other"] * box.get("scale"),
    ):
        assert_follows(function, lambda value: box.update(scale=value))


def test_an_array_with_no_axes():
    scale = np.array(2, np.float32)
    assert_follows(lambda x: x * scale, scale.fill)


@pytest.mark.parametrize("holder", [lambda: None, gs.fuse(lambda x: x)])
def test_an_attribute_of_a_function(holder):
    holder.scale, change = 2, functools.partial(setattr, holder, "scale")
    assert_follows(lambda x: x * holder.scale, change)
    assert_follows(lambda x, given=holder: x * given.scale, change)


def test_a_keyword_added_to_a_partial():
    function = functools.partial(lambda x, scale=2: x * scale)
    assert_follows(function, lambda value: function.keywords.update(scale=value))


def test_closures_as_arguments_are_told_apart():
    fused = gs.fuse(lambda x, step: step(x))
    for scale in (2, 3):
        assert_identical(fused(X, (lambda own: lambda x: x * own)(scale)), scale * X)


def test_a_functions_own_parts():
    def function(x, scale=2, *, more=1):
        return x * (scale * more)

    assert_follows(function, lambda value: setattr(function, "__defaults__", (value,)))
    assert_follows(function, lambda value: function.__kwdefaults__.update(more=value / 2))
    code = "lambda x, scale, *, more: x * {}"
    assert_follows(function, lambda x: setattr(function, "__code__", eval(code.format(x)).__code__))


@pytest.mark.parametrize("through_a_subclass", [False, True])
def test_a_class_that_is_registered(through_a_subclass, traces):
    base = abc.ABCMeta("Base", (), {})
    registrar = type("Child", (base,), {}) if through_a_subclass else base
    fused = gs.fuse(lambda x, n: x * (3 if isinstance(n, base) else 2))
    assert_identical(fused(X, 1), 2 * X)
    registrar.register(str)
    assert_identical(fused(X, 1), 2 * X)
    assert len(traces) == 1
    registrar.register(int)
    assert_identical(fused(X, 1), 3 * X)


CLASSES = {
    "renamed attribute": ("getattr(k, 'new', 2)", "K.new = K.old; del K.old"),
    "renamed class": ("len(type(k).__name__) + 1", "K.__name__ = 'KK'"),
    "renamed method": ("len(k.method.__name__) - 4", "K.method.__name__ += '_'"),
    "method's attribute": ("getattr(k.method, 'new', 2)", "K.method.new = 3"),
    "special attribute": ("k.__options__.scale", "K.__options__.scale = 3"),
    "special method": ("k()", "K.__call__.scale = 3"),
    "annotation": ("2 + len(K.__annotations__) - 1", "K.__annotations__['new'] = int"),
    "new dictionary": ("getattr(k, 'new', 2)", "k.__dict__ = {'new': 3}"),
    "record's new attribute": ("getattr(r, 'new', 2)", "R.new = 3"),
    "record's new method": ("r[0]", "R.__getitem__ = lambda *_: 3"),
    "record's field": ("r.scale", "R.scale = 3"),
    "record's default": ("R().scale", "R.__new__.__defaults__ = (3,)"),
    "record's property": ("S(0).scale", "number = 3"),
    "caught error": ("careful()", "careful.new = 3"),
}
DEFINITIONS = """
class Step:
    scale = 2
    def __call__(self): return self.scale
class K:
    size: int
    __options__, __call__ = SimpleNamespace(scale=2), Step()
    def method(self): pass
K.old = 3
class R(NamedTuple):
    scale: int = 2
class S(NamedTuple):
    scale: int
S.scale, number = property(lambda _: number), 2
def careful():
    try: return careful.new
    except: return 2
"""


@pytest.mark.parametrize("case", CLASSES)
def test_a_change_to_a_class_or_a_function(case, traces):
    (read, change), names = CLASSES[case], dict(globals())
    exec(DEFINITIONS, names)
    fused = gs.fuse(eval(f"lambda x, k, r: x * ({read})", names))
    names |= {"k": names["K"](), "r": names["R"]()}
    for scale in (2, 2, 3):
        exec(change * (scale == 3), names)
        assert_identical(fused(X, names["k"], names["r"]), scale * X)
    assert len(traces) == 2 or case == "record's property"


def test_a_thread_local():
    local = threading.local()
    local.scale = 2
    assert_follows(lambda x: x * local.scale, functools.partial(setattr, local, "scale"))


def test_random_numbers_are_drawn_once_in_each_call():
    ours, theirs = random.Random(0), random.Random(0)
    fused = gs.fuse(lambda x: x * ours.random())
    for _ in range(3):
        assert_identical(fused(X), X * theirs.random())


def test_a_counter():
    count = 0

    def function(x):
        nonlocal count
        count += 1
        return x * count

    fused = gs.fuse(function)
    assert [fused(X)[0] for _ in range(3)] == [1, 2, 3]


def test_a_change_to_a_container_argument_is_refused():
    def function(x, state):
        state["step"] += 1
        return x * state["step"]

    with pytest.raises(gs.FusionError, match="changes a list or a dictionary"):
        gs.fuse(function)(X, {"step": 0})


def test_a_value_kept_from_an_earlier_call_is_refused():
    kept = []

    @gs.fuse
    def fused(x):
        kept.append(x * 2)
        return kept[0] + x

    assert_identical(fused(X), 3 * X)
    with pytest.raises(gs.FusionError, match="kept from another call"):
        fused(X + 1)


def test_the_form_of_the_result_may_change():
    forms = [lambda y: y, lambda y: (y,), lambda y: [y]]
    fused = gs.fuse(lambda x: forms.pop()(x * 2))
    assert [type(fused(X)) for _ in range(3)] == [list, tuple, np.ndarray]


class Layer:
    def __init__(self):
        self.scale = 2

    @gs.fuse
    def scaled(self, x):
        return x * self.scale


def test_a_method_does_not_keep_its_object_alive():
    layer = Layer()
    assert_identical(layer.scaled(X), 2 * X)
    fused = gs.fuse(lambda x, step: step(x))
    fused(X, (lambda own: lambda x: x * own.scale)(layer))
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None


def test_a_bound_fused_method_is_not_taken_for_its_function():
    layer = Layer()
    method = layer.scaled
    assert_follows(lambda x: method(x), functools.partial(setattr, layer, "scale"))


def test_a_graph_that_comes_back_is_not_planned_again():
    layer, plans = Layer(), []
    for layer.scale in (2, 3, 2, 2):
        plans.append(layer.scaled.plan(X))
    assert plans[0] is plans[2] is plans[3] is not plans[1]


def test_a_large_container_is_not_walked():
    class Guarded(tuple):
        def __iter__(self):
            raise AssertionError

    table = Guarded([2] * 1000)
    assert_identical(gs.fuse(lambda x: x * table[0])(X), 2 * X)


SETTINGS = {"layer": Slotted()}


class Pair(NamedTuple):
    first: object
    second: object


@pytest.mark.parametrize(
    "function",
    [
        helper,
        gs.relu,
        lambda x: gs.gelu(np.where(x > 0, x, np.pi), "tanh").astype(np.float16),
        lambda x: Pair(helper(x), sum(x * i for i in range(len(x))) / math.sqrt(2)),
        lambda x, inner=gs.fuse(helper): np.linalg.norm(inner(x)) * np.finfo(x.dtype).eps,  # noqa: B008
        lambda x: x if isinstance(x, np.ndarray) else None,
        lambda x: x * SETTINGS["layer"].scale,
        functools.partial(gs.leaky_relu, negative_slope=0.5),
    ],
)
def test_a_pure_function_is_traced_once(function, traces):
    fused = gs.fuse(function)
    fused.plan(X), fused.plan(X)
    assert len(traces) == 1


def test_a_traced_array_passes_for_the_real_one():
    def kinds(x, w):
        values = x, x * 2, x.sum(), w
        return [
            (isinstance(y, np.ndarray), np.isscalar(y), isinstance(y, gs.Packed)) for y in values
        ]

    seen, w = [], gs.pack(np.ones((3, 3), np.float32))
    fused = gs.fuse(lambda x, w: seen.append((kinds(x, w), x.device)) or x @ w.unpack())
    assert_identical(fused(X, w), 3 * X)
    assert seen == [(kinds(X, w), X.device)]
