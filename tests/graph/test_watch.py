"""A value that the function names is never stale."""

import functools
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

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
