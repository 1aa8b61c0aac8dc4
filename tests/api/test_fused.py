import functools
import gc
import inspect
import pickle
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import unwritten
from tests.support import assert_identical, whole_numbers

X, W, BIAS = whole_numbers(13, 9), whole_numbers(9, 19), whole_numbers(19)
Z = X @ W
Pair = namedtuple("Pair", "first second")


@gs.fuse
def layer(x, w, bias=None, *, scale=1):
    """A linear layer."""
    z = x @ w * scale
    return z if bias is None else z + bias


@gs.fuse
def both(x, w):
    return Pair(x @ w, x @ w > 0)


def test_it_looks_like_the_function():
    assert (layer.__name__, layer.__doc__) == ("layer", "A linear layer.")
    assert list(inspect.signature(layer).parameters)[:4] == ["x", "w", "bias", "scale"]


def test_keywords_defaults_and_none():
    assert_identical(layer(X, W), Z)
    assert_identical(layer(X, W, None, scale=2), 2 * Z)
    assert_identical(layer(bias=BIAS, w=W, x=X), Z + BIAS)
    assert_identical(layer(x=X, w=W, bias=BIAS), Z + BIAS)
    with pytest.raises(TypeError, match="'w'"):
        layer(X)


def test_equal_numbers_of_different_kinds_are_told_apart():
    fused, x = gs.fuse(lambda x, number: x * number), np.ones(3, np.int8)
    for number in (
        1,
        1.0,
        True,
        np.int32(1),
        np.float32(1),
        0.0,
        -0.0,
        np.array(2.0),
        np.array(3.0),
    ):
        result = fused(x, number)
        assert_identical(result, x * number)
        assert_identical(np.signbit(result), np.signbit(x * number))


def test_it_is_traced_once_for_each_shape(traces):
    fused = gs.fuse(lambda x, w, scale: x @ w * scale)
    for x in (X, X + 1, X[:12], X):
        assert_identical(fused(x, W, float("2")), x @ W * 2)
    assert [graph.inputs[0].shape for graph in traces] == [(13, 9), (12, 9)]


@pytest.mark.parametrize("mapping", [dict, OrderedDict])
def test_arrays_in_nested_containers(mapping):
    fused = gs.fuse(lambda x, p: x @ p["layers"][0].first * p["scale"] + p["layers"][0].second)
    parameters = mapping(layers=[Pair(W, BIAS)], scale=2)
    assert_identical(fused(X, parameters), 2 * Z + BIAS)
    parameters["layers"][0], parameters["scale"] = Pair(-W, BIAS + 1), 3
    assert_identical(fused(X, parameters), -3 * Z + BIAS + 1)


@pytest.mark.parametrize("box", [[2], {0: 2}, defaultdict(int, {0: 2}), deque([2])], ids=repr)
def test_a_changed_container_argument_is_noticed(box):
    fused = gs.fuse(lambda x, w, box: x @ w * box[0])
    assert_identical(fused(X, W, box), 2 * Z)
    box[0] = 3
    assert_identical(fused(X, W, box), 3 * Z)


def test_a_list_of_numbers_is_an_array():
    for bias in (BIAS.tolist(), (BIAS + 1).tolist()):
        assert_identical(layer(X, W, bias), Z + bias)


def test_functions_strings_and_dtypes_as_arguments():
    fused = gs.fuse(lambda x, w, act, dtype: act(x @ w).astype(dtype))
    for act, dtype in ((np.negative, "f4"), (lambda z: z * 2, np.float32), (np.negative, "f8")):
        assert_identical(fused(X, W, act, dtype), act(Z).astype(dtype))


def test_one_array_passed_twice_is_not_remembered_as_one():
    a, b = whole_numbers(9, 9), whole_numbers(9, 9, seed=1)
    assert_identical(layer(a, a), a @ a)
    assert_identical(layer(a, b), a @ b)


class Model:
    def __init__(self, scale):
        self.scale = scale

    @gs.fuse
    def forward(self, x, w):
        return x @ w * self.scale

    def __call__(self, x, w):
        return x @ w * self.scale


def test_methods():
    two, three = Model(2), Model(3)
    assert_identical(two.forward(X, W), 2 * Z)
    assert_identical(three.forward(X, W, out=unwritten(13, 19)), 3 * Z)
    assert_identical(Model.forward(two, X, W), 2 * Z)
    assert_identical(three.forward.reference(X, W), 3 * Z)
    assert "forward" in two.forward.plan(X, W).name


@pytest.mark.parametrize(
    "function", [Model(2), Model(2).__call__, functools.partial(layer, scale=2)], ids=type
)
def test_other_callables(function):
    assert_identical(gs.fuse(function)(X, W), 2 * Z)


def test_fused_functions_nest_into_one_kernel():
    outer = gs.fuse(lambda x, w, bias: layer(x, w, scale=2) + gs.matmul(x, w) + bias)
    assert_identical(outer(X, W, BIAS), 3 * Z + BIAS)
    assert "1 kernel," in str(outer.plan(X, W, BIAS))


def test_pickling():
    assert pickle.loads(pickle.dumps(layer)) is layer
    assert_identical(pickle.loads(pickle.dumps(gs.fuse(Model(2))))(X, W), 2 * Z)
    assert_identical(pickle.loads(pickle.dumps(Model(2).forward))(X, W), 2 * Z)


def test_no_array_is_kept_alive():
    x, w, out = X.copy(), gs.pack(W), unwritten(13, 19)
    fused = gs.fuse(lambda x, w: x @ w)
    fused(x, w, out=out)
    references = [weakref.ref(array) for array in (x, w, out, fused(x, w))]
    del x, w, out
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_several_results_keep_their_container():
    result = both(X, W)
    assert type(result) is Pair
    assert_identical(result.first, Z)
    assert_identical(result.second, Z > 0)
    assert type(gs.fuse(lambda x, w: [x @ w])(X, W)) is list


def test_results_never_share_memory():
    first, second, same = gs.fuse(lambda x, w: (x @ w, x @ w, x))(X, W)
    assert_identical(same, X)
    assert_identical(second, Z)
    assert not np.shares_memory(first, second)
    assert not np.shares_memory(same, X)


def test_out_for_several_results_converts_each():
    out = unwritten(19, 13, dtype=np.float64).T, unwritten(13, 19)
    assert both(X, W, out=out) is out
    assert_identical(out[0], Z.astype(np.float64))
    assert_identical(out[1], (Z > 0).astype(np.float32))


@pytest.mark.parametrize(
    ("outs", "error", "message"),
    [
        (lambda a, b: a, ValueError, "2 results"),
        (lambda a, b: (), ValueError, "empty"),
        (lambda a, b: (a, a[::-1]), ValueError, "overlap"),
        (lambda a, b: (a, b[1:]), ValueError, "shape"),
        (lambda a, b: (a, np.broadcast_to(b, b.shape)), ValueError, "read-only"),
        (lambda a, b: (a.view(np.int32), b), TypeError, "int32"),
    ],
)
def test_one_bad_out_leaves_all_unwritten(outs, error, message):
    memory = unwritten(2, 13, 19)
    with pytest.raises(error, match=message):
        both(X, W, out=outs(*memory))
    assert np.isnan(memory).all()


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, c, d: (x @ w + d, x @ w - c),
        lambda x, w, c, d: (x @ w + c[::-1, ::-1], d),
        lambda x, w, c, d: (x @ w + c[:, :1], c @ w.T @ w),
        lambda x, w, c, d: (d, c),
    ],
    ids=["crossed", "reversed", "read later", "swapped"],
)
def test_results_may_overwrite_arguments(function, rows):
    x, c, d = whole_numbers(rows, 9), whole_numbers(rows, 19), whole_numbers(rows, 19, seed=1)
    expected = function(x, W, c.copy(), d.copy())
    gs.fuse(function)(x, W, c, d, out=(c, d))
    assert_identical(c, expected[0])
    assert_identical(d, expected[1])


@pytest.mark.parametrize("rows", [1, 2])
def test_an_empty_product_still_has_its_epilogue(rows):
    result = gs.fuse(lambda a, b: a @ b + 3)(np.ones((rows, 0)), np.ones((0, 2)))
    assert_identical(result, np.full((rows, 2), 3.0))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_strided_scales(rows, dtype):
    p, q = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])
    result = gs.fuse(lambda p, q, s: (p @ q) * s)(p[:rows], q, np.array([2, 99, 3, 99], dtype)[::2])
    assert result.tolist() == [[38, 66], [86, 150]][:rows]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_np_matrix_is_refused():
    with pytest.raises(TypeError, match=r"np\.matrix"):
        layer(np.matrix(X), W)


def test_only_functions_can_be_fused():
    with pytest.raises(TypeError, match="ndarray"):
        gs.fuse(X)
