"""What declaring an element-wise operation promises. Each test covers the whole table.

Declaring one also enrols it in `tests/kernel/test_operators.py` (a ufunc's special values),
`tests/ir/math/test_accuracy.py`, `tests/interop/samples.py` and `tests/cuda/test_values.py`.
"""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

import gemmsmith as gs
from gemmsmith.graph.gradients import pulled_back
from gemmsmith.graph.operations import ALIASES, OPERATIONS, activations
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.compiler.operators import FOLLOWERS
from tests.graph.checks import applied
from tests.ir.math.samples import special_values

ACTIVATIONS = [x for x in OPERATIONS.values() if not x.ufunc]
OF_FLOATS = [
    x for x in OPERATIONS.values() if not x.ufunc or f"{'d' * x.arity}->d" in x.ufunc.types
]
SPELLINGS = [(x, spelling) for x in OPERATIONS.values() for spelling in x.torch.split()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_activations_agree_with_their_references(dtype):
    with np.errstate(over="ignore"):
        x = np.concatenate([special_values(np.float32), np.linspace(-9, 9, 37)]).astype(dtype)
    fused = gs.fuse(lambda x, y: [applied(operation, x, y) for operation in ACTIVATIONS])
    arguments, info = (x, np.full_like(x, 0.25)), ml_dtypes.finfo(dtype)
    results = zip(fused(*arguments), fused.reference(*arguments), strict=True)
    for operation, (found, wanted) in zip(ACTIVATIONS, results, strict=True):
        assert found.dtype == dtype
        floor = 1e-15 if dtype is np.float64 else 1e-6
        atol = floor if operation.name.startswith("gelu") else 4 * float(info.smallest_subnormal)
        found, wanted = found.astype(float), wanted.astype(float)
        np.testing.assert_allclose(found, wanted, 4 * float(info.eps), atol, err_msg=operation.name)


@pytest.mark.parametrize("operation", OF_FLOATS, ids=repr)
def test_derivatives_against_finite_differences(operation):
    """The points are clear of every jump and corner, and some lie in each function's domain."""
    x = np.array([-7.3, -3.4, -1.6, -0.7, -0.2, 0.3, 0.8, 1.4, 2.7, 4.6, 25.1])
    y = np.array([2.0, -0.9, 3.0, 1.1, 0.6, -1.3, 0.35, 2.3, -1.2, 0.7, 1.7])

    def gradients(x, y):
        wanted = [x.node, y.node][: operation.arity]
        found = pulled_back([applied(operation, x, y).node], [np.ones_like(x).node], wanted)
        return list(map(Traced, found))

    def values(*args):
        return operation.reference(*args[: operation.arity])

    for position, found in enumerate(gs.fuse(gradients).reference(x, y)):
        dx, dy = 1e-6 * np.eye(2)[position]
        with np.errstate(invalid="ignore"):
            wanted = (values(x + dx, y + dy) - values(x - dx, y - dy)) / 2e-6
        defined = ~np.isnan(wanted)
        assert defined.sum() >= 4
        np.testing.assert_allclose(found[defined], wanted[defined], 1e-6, 1e-8)


def in_pytorch(spelling):
    """Each function that a spelling stands for. A method is looked up on its tensor."""
    namespace, _, name = spelling.rpartition(".")
    homes = {"": [torch], "Tensor": [], "F": [F], "special": [torch.special]}[namespace]
    for variant in (name, f"{name}_"):
        yield from (getattr(home, variant) for home in homes if hasattr(home, variant))
        if namespace in ("", "Tensor") and hasattr(torch.Tensor, variant):
            yield lambda x, *others, method=variant: getattr(x, method)(*others)


@pytest.mark.parametrize(("operation", "spelling"), SPELLINGS, ids=[x for _, x in SPELLINGS])
@pytest.mark.usefixtures("without_onednn")
def test_pytorchs_spellings(operation, spelling):
    x = torch.tensor([-np.inf, -30, -2.5, -0.5, 0, 0.25, 1, 3, np.inf, np.nan])
    if operation.ufunc and not any("f" in types for types in operation.ufunc.types):
        x = torch.arange(10)
    second = 0.25 if spelling.endswith("Scalar") or not operation.ufunc else x.flip(0)
    arguments = (x, second)[: operation.arity]
    if spelling.startswith("aten."):
        _, name, overload = spelling.split(".")
        operator = getattr(getattr(torch.ops.aten, name), overload)
        arrays = [each.numpy() if torch.is_tensor(each) else each for each in arguments]
        pairs = [(torch.tensor(gs.fuse(FOLLOWERS[operator]).reference(*arrays)), operator)]
    else:
        on_a_copy = gs.fuse(lambda function, x, *others: function(x.clone(), *others))
        pairs = [(on_a_copy.reference(each, *arguments), each) for each in in_pytorch(spelling)]
    assert pairs
    for found, function in pairs:
        torch.testing.assert_close(found, function(x.clone(), *arguments[1:]), equal_nan=True)


@pytest.mark.parametrize("alias", ALIASES)
def test_other_ufuncs_of_the_same_meaning(alias):
    ufunc, x = getattr(np if hasattr(np, alias) else special, alias), np.linspace(-3, 3, 7)
    np.testing.assert_allclose(gs.fuse(lambda x: ufunc(x)).reference(x), ufunc(x), 1e-14)


@pytest.mark.parametrize("name", activations.__all__)
def test_public_functions(name):
    function, x = getattr(gs, name), np.linspace(-3, 3, 7)
    assert name in gs.__all__
    assert function.__doc__
    assert OPERATIONS[name].known_as == f"gs.{name}"
    theirs = getattr(F, name, None) or getattr(torch, name)
    with gs.Handle(provider="reference"):
        np.testing.assert_allclose(function(x=x), theirs(torch.tensor(x)), 1e-12)
    with pytest.raises(TypeError, match="'out'"):
        function(x, out=x)
