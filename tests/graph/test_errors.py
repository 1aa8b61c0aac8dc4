"""A refusal names the operation, shows the user's line and offers a way out."""

import math
import operator

import numpy as np
import pytest
import torch
from scipy import special

import gemmsmith as gs
from tests.api.layouts import unwritten
from tests.graph.checks import assert_points_at
from tests.support import assert_identical, whole_numbers

X, W, BIAS = whole_numbers(13, 9), whole_numbers(9, 19), whole_numbers(19)
PACKED = gs.pack(W.T)

# A step, its name in the error, words of the way out, and that way out if it stays inside `fuse`.
REFUSED = [
    (lambda z: np.unique(z), "np.unique", "outside", None),
    (lambda z: np.linalg.inv(z), "np.linalg.inv", "outside", None),
    (lambda z: z.tolist(), ".tolist()", "outside", None),
    (lambda z: z.strides, "the attribute .strides", "outside", None),
    (lambda z: np.spacing(z), "np.spacing", "outside", None),
    (lambda z: special.gammaln(z), "scipy.special.gammaln", "outside", None),
    (lambda z: special.softmax(z), "np.asarray", "outside", None),
    (lambda z: np.subtract.accumulate(z), "np.subtract.accumulate", "outside", None),
    (lambda z: np.where(z), "np.where with these", "outside", None),
    (lambda z: z.sum(initial=1), ".sum() with these", "outside", None),
    (lambda z: np.reshape(z, -1, order="F"), "np.reshape with these", "outside", None),
    (lambda z: np.linalg.norm(z, 2), "np.linalg.norm with ord=2", "outside", None),
    (lambda z: np.linalg.norm(z, 1), "np.linalg.norm", "`sum`", lambda z: abs(z).sum(0).max()),
    (lambda z: np.add(z, 1, where=z > 0), "np.add with `where=`", "np.where", None),
    (lambda z: np.add(z, 1, order="C"), "np.add with `order=`", "Leave", lambda z: np.add(z, 1)),
    (
        lambda z: z.reshape(19, 13, order="F"),
        ".reshape() with order='F'",
        "x.T.reshape(shape[::-1]).T",
        lambda z: z.T.reshape(13, 19).T,
    ),
    (lambda z: z.flatten("F"), ".flatten() with", "x.T.flatten()", lambda z: z.T.flatten()),
    (
        lambda z: z if z[0, 0] > 0 else -z,
        "a branch",
        "where",
        lambda z: np.where(z[0, 0] > 0, z, -z),
    ),
    (lambda z: max(z[0, 0], 0), "a branch", "np.maximum", lambda z: np.maximum(z[0, 0], 0)),
    (lambda z: math.fabs(z[0, 0]), "a conversion", "array functions", lambda z: np.fabs(z[0, 0])),
    (lambda z: np.asarray(z), "np.asarray", "Leave", lambda z: z),
    (
        lambda z: np.eye(19)[z.argmax(1)],
        "a traced value as the index",
        "like=",
        lambda z: np.eye(19, like=z)[z.argmax(1)],
    ),
    (lambda z: z[z > 0].sum(), "indexing", "where", lambda z: np.where(z > 0, z, 0).sum()),
    (
        lambda z: (operator.iadd(z.T, 1), z + 1)[1],
        "an array that was",
        "z + y",
        lambda z: z + 1 + 1,
    ),
    (
        lambda z: operator.iadd((z * 1j).real, 1),
        "np.add writing",
        "1j",
        lambda z: (1 + 1j * z).real,
    ),
    (lambda z: np.sin(z + 0j), "np.sin of complex", ".real", None),
    (lambda z: z + 0j < 1, "`<` of complex", ".real", lambda z: (z + 0j).real < 1),
    (lambda z: (z + 0j).max(), ".max() of complex", ".real", lambda z: (z + 0j).real.max()),
    (lambda z: np.ptp(z + 0j), "np.ptp of complex", ".real", lambda z: np.ptp((z + 0j).real)),
    (lambda z: np.clip(z + 0j, 0, 1), "np.clip of complex", ".real", None),
    (lambda z: np.nan_to_num(z + 0j), "np.nan_to_num of complex", ".real", None),
    (lambda z: gs.silu(z + 0j), "gs.silu of complex", ".real", None),
    (lambda z: gs.topk(z + 0j, 2), "gs.topk of complex", ".real", None),
    (
        lambda z: 2 ** (z > 0).astype(int),
        "`**` of integers",
        "float",
        lambda z: 2.0 ** (z > 0).astype(int),
    ),
    (lambda z: z + BIAS, "an array of shape (19,) that was not passed", "Pass it", None),
    (lambda z: BIAS * z, "an array of shape (19,) that was not passed", "Pass it", None),
    (lambda z: z @ PACKED, "an array of shape (19, 9) that was not passed", "Pass it", None),
    (lambda z: gs.matmul(z, W.T), "an array of shape (19, 9) that was not passed", "Pass it", None),
]


@pytest.mark.parametrize(
    ("step", "name", "advice", "instead"), REFUSED, ids=[x[1] for x in REFUSED]
)
def test_refusals(step, name, advice, instead):
    out = unwritten(13, 19)
    with pytest.raises(gs.FusionError) as caught:
        gs.fuse(lambda x, w: step(x @ w))(X, W, out=out)
    assert_points_at(caught.value, step, name, advice)
    assert np.isnan(out).all()
    if instead:
        np.testing.assert_array_equal(gs.fuse(instead).reference(X @ W), step(X @ W))


def test_a_fusion_error_is_a_type_error():
    assert issubclass(gs.FusionError, TypeError)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: operator.iadd(x, 1),
        lambda x: operator.iadd(x[0], 1),
        lambda x: operator.iadd(x.astype(x.dtype, copy=False), 1),
        lambda x: np.negative(x, out=x),
    ],
)
def test_arguments_cannot_be_written(write):
    x = X.copy()
    with pytest.raises(gs.FusionError, match="out="):
        gs.fuse(write)(x)
    assert_identical(x, X)


def test_an_update_of_an_argument_goes_through_out():
    def update(x):
        x += 1
        return x

    x = X.copy()
    with pytest.raises(gs.FusionError, match=r"fuse `\+=` writing into"):
        gs.fuse(update)(x)
    gs.fuse(lambda x: x + 1)(x, out=x)
    assert_identical(x, X + 1)


@pytest.mark.parametrize(
    "function", [lambda x: None, lambda x: {"x": None}, lambda x: (x, iter([x])), lambda x: ()]
)
def test_results_must_be_arrays(function):
    with pytest.raises(gs.FusionError, match="returned"):
        gs.fuse(function)(X)


def test_a_traced_array_cannot_outlive_its_call():
    kept = []
    gs.fuse(lambda x: kept.append(x) or x).plan(X)
    with pytest.raises(gs.FusionError, match="another call"):
        gs.fuse(lambda x: x + kept[0])(X)
    with pytest.raises(gs.FusionError):
        np.asarray(kept[0])


def test_a_failed_trace_spoils_nothing():
    fused = gs.fuse(lambda x, w, divisor: x @ w * (1 / divisor))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            fused(X, W, 0)
    assert_identical(fused(X, W, 2), X @ W / 2)


@pytest.mark.parametrize("library", [np, torch], ids=lambda x: x.__name__)
@pytest.mark.parametrize("call", [lambda x: gs.matmul(x, x, out=x), lambda x: gs.cumsum(x, out=x)])
def test_out_inside_a_fused_function_is_named(library, call):
    with pytest.raises(gs.FusionError, match="`out=` on a call inside a fused function"):
        gs.fuse(call)(library.ones((4, 4)))


def test_a_function_of_pytorch_is_not_named_by_an_alias():
    with pytest.raises(gs.FusionError, match=r"fuse torch\.mm with `out=`"):
        gs.fuse(lambda x: torch.mm(x, x, out=x))(torch.ones(4, 4))
