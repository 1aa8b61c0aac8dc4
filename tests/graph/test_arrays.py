"""Arrays that a function makes, joins and assigns to."""

import ctypes
import functools
import operator
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.graph.constants import recognised
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import in_order
from tests.graph.checks import assert_like_numpy
from tests.support import assert_identical, normal, whole_numbers

X, W = whole_numbers(7, 5), whole_numbers(5, 9)
Z = X @ W
ROW, COLUMN = np.ogrid[:7, :9]

JOINS = {
    "concatenate": lambda z: np.concatenate([-z[:, 4:], z[:, :0], z[:, :4]], -1),
    "dtypes": lambda z: (np.concatenate([z > 0, z.astype("i1")]), np.stack([z, z], dtype="f8")),
    "flat": lambda z: np.concatenate([z, z.T, [1, 2]], axis=None),
    "stack": lambda z: np.stack([z[:, :8:2], z[:, 1::2]], -1).reshape(7, 8),
    "stacks": lambda z: (np.hstack([z, z]), np.vstack([z[0], z]), np.column_stack([z[:, 0], z])),
    "others": lambda z: (np.append(z, 1), np.atleast_2d(z[0]), *np.unstack(z, axis=1)),
    "pad": lambda z: (np.pad(z, 1), np.pad(z, [(0, 2), (1, 0)], constant_values=-np.inf)),
    "moves": lambda z: (np.flip(z), np.roll(z, 11), np.roll(z, (1, -2), (0, 1))),
    "tile": lambda z: (np.tile(z, 2), np.tile(z[0], (2, 1, 3)), z.repeat(2, 0)),
    "triangles": lambda z: (np.tril(z), np.triu(z, 2), np.tril(z[0], -1), np.triu(z > 0, -9)),
    "diagonals": lambda z: (np.diag(z, -2), np.diag(z[0], 1), np.diag(z[1], -2), z.trace(3)),
    "complex": lambda z: np.tril(np.concatenate([z, 1j * z])),
    "like": lambda z: (
        *(np.arange(*x, like=z) for x in [(5,), (3, 20, 4), (4, -3, -2), (2, 1), (0.5, 3, 0.25)]),
        *(np.eye(3, 4, 1, like=z), np.tri(4, k=-1, dtype=bool, like=z), np.identity(2, like=z)),
        *(np.zeros((2, 3), "i4", like=z), np.ones(3, like=z), np.full((2, 9), z[0], like=z)),
    ),
}


@pytest.mark.parametrize("name", JOINS)
def test_numpys_meaning(name):
    assert_like_numpy(JOINS[name], Z, runs=name in ("concatenate", "stack"))


@pytest.mark.parametrize(
    "function",
    [
        lambda z: np.concatenate([z, z.T]),
        lambda z: np.concatenate([z, z[0]]),
        lambda z: np.concatenate([z[0, 0], z[0, 0]]),
        lambda z: np.stack([z, z[1:]]),
        lambda z: np.pad(z, -1),
        lambda z: np.zeros(-1, like=z),
        lambda z: operator.setitem(z + 0, slice(2), z),
    ],
)
def test_bad_shapes(function):
    for call in (function, gs.fuse(function)):
        with pytest.raises(ValueError):
            call(Z)


STRUCTURED = {
    "ones": np.ones((7, 9), "f2"),
    "arange": np.arange(3, 40, 4),
    "floats": np.arange(9.0, dtype="f4")[::-1],
    "differences": (ROW - COLUMN).astype("i1"),
    "eye": np.eye(7, 9, 1),
    "causal": ROW >= COLUMN,
    "future": np.triu(np.full((2, 1, 7, 9), -np.inf), 1),
    "window": (ROW >= COLUMN) & (ROW - COLUMN < 3),
    "outside a window": abs(ROW - COLUMN) > 1,
    "signed zeros": np.where(ROW < COLUMN, 0.0, -0.0),
}
OTHERS = {
    "prefix": ((ROW >= COLUMN) | (COLUMN < 3), 7),
    "documents": (np.where(ROW // 3 == COLUMN // 3, np.nan, 2), 7),
    "frequencies": (np.ones((7, 1)) / 100 ** (np.arange(9) / 9), 9),
    "almost even": (np.array([0, 1, 5, 3]), 4),
    "negative zero": (-np.arange(4.0), 4),
    "huge": (np.array([0, 2**63, 2**64 - 1], "u8"), 3),
    "chequers": ((ROW + COLUMN) % 2, 63),
    "noise": (normal(7, 9).astype(">f4"), 63),
}


@pytest.mark.parametrize("name", [*STRUCTURED, *OTHERS])
def test_structure_is_found_from_values(name):
    array, stored = OTHERS.get(name) or (STRUCTURED[name], 1)
    found = recognised(array)
    assert evaluate([found], [])[0].tobytes() == array.astype(found.dtype).tobytes()
    assert found.shape == array.shape
    assert max(x.size for x in in_order([found]) if x.op == "constant") == stored


def test_numpys_masks_are_not_stored(traces):
    def scores(x, w):
        rows, columns = np.arange(len(x)), np.arange(w.shape[1])
        return np.where(rows[:, None] >= columns, x @ w + columns, np.eye(7, 9))

    fused = gs.fuse(scores)
    for _ in range(2):
        assert_identical(fused(X, W), scores(X, W))
    assert len(traces) == len(fused.plan(X, W).launches) == 1
    assert not fused.plan(X, W).schedule.temporaries


def test_a_table_is_made_again_from_changing_state():
    bases = [10.0]

    def waves(z):
        return z * np.cos(np.arange(7)[:, None] / bases[0] ** (np.arange(9) / 9))

    fused = gs.fuse(waves)
    for bases[0] in (10.0, 100.0):
        assert_identical(fused(Z), waves(Z))


def test_assignments():
    def function(z):
        y = np.zeros_like(z)
        y[1:5, ::-2] = z[:4, :5]
        y[0] = 2.5
        y[2:, 3] += z[2:, 0]
        y[None, -1, 1:3] = z[:1, None, :2]
        y[z > 8] = -1
        y[3:3] = 9
        whole = z.astype("i4")
        whole[:, 0] = z[:, 1] / 2
        return y, whole

    assert_like_numpy(function, Z, runs=False)


@pytest.fixture
def no_frame_hook():
    """PyTorch leaves its hook in after a failed compile. A caller then holds its arguments too."""
    python = ctypes.PyDLL(None)
    get, put = (getattr(python, f"_PyInterpreterState_{x}EvalFrameFunc") for x in ("Get", "Set"))
    python.PyInterpreterState_Get.restype = get.restype = ctypes.c_void_p
    get.argtypes, put.argtypes = [ctypes.c_void_p], [ctypes.c_void_p] * 2
    earlier = get(interpreter := python.PyInterpreterState_Get())
    put(interpreter, ctypes.cast(python._PyEval_EvalFrameDefault, ctypes.c_void_p))
    yield
    put(interpreter, earlier)


def test_a_real_array_that_the_function_made_can_be_updated(no_frame_hook):
    def add(total, z):
        total += z

    def function(z):
        total = alias = np.ones(z.shape, "f4")
        for scale in (1, 2):
            add(total, z * scale)
        return np.maximum(alias * 2, 0)

    assert_like_numpy(function, Z, runs=False)


def test_an_update_that_another_reference_would_miss_is_refused():
    outside = np.zeros(Z.shape, "f4")

    def through_a_view(z):
        total = np.zeros(z.shape, "f4")
        view = total[0]
        total += z
        return z + view.sum()

    local, negate = np.zeros(Z.shape, "f4"), lambda z: np.negative(z, out=outside)
    for function in (through_a_view, negate, local.__iadd__):
        with pytest.raises(gs.FusionError, match=r"(?s)also kept elsewhere.*like="):
            gs.fuse(function).reference(Z)
    assert type(local) is np.ndarray and not (local.any() or outside.any())


def _assigned(z):
    y = z.new_zeros(7, 9)
    y[:, :4] = z[:, 5:]
    y[1::2] *= z[0]
    y[z > 8] = 1
    return y


TENSORS = {
    "arange": lambda z: z + torch.arange(9, device=z.device) + torch.arange(0.5, 4, 0.5)[:, None],
    "ranges": lambda z: (torch.arange(9, 2, -3), torch.arange(end=4, dtype=torch.half), z),
    "causal": lambda z: z.masked_fill(torch.ones(7, 9, dtype=torch.bool).tril().logical_not(), 0),
    "full": lambda z: z + torch.full((7, 9), -9).triu(1) + torch.eye(7, 9) + torch.zeros(size=[9]),
    "by value": lambda z: z * torch.tensor(9**0.5, dtype=torch.half) * torch.linspace(0, 1, 9),
    "values read": lambda z: z * torch.ones(3).sum().item() + sum(torch.arange(3).tolist()),
    "empty cache": lambda z: torch.cat([torch.tensor([]), z[None]], -2),
    "joins": lambda z: F.pad(torch.stack([z, -z], -1).flatten(-2), (1, -2)),
    "assigned": _assigned,
    "copied": lambda z: (z * 1).copy_(z[0].double()) * z.new_tensor([2.5]) + (z * 1).zero_(),
}


@pytest.mark.parametrize("name", TENSORS)
def test_pytorchs_meaning_and_gradient(name):
    z, function = torch.tensor(Z, requires_grad=True), TENSORS[name]
    with gs.Handle(provider="reference"):
        found, wanted = gs.fuse(function)(z), function(z)
        torch.testing.assert_close(found, wanted)
        if name != "ranges":
            gradients = (torch.autograd.grad(y.square().sum(), z) for y in (found, wanted))
            torch.testing.assert_close(*gradients)


def test_a_mask_of_tensors_is_never_made():
    def function(x):
        place = torch.arange(len(x), device=x.device)
        return ((x @ x.T) * (place[:, None] >= place)).sum(1)

    assert gs.fuse(function).plan(torch.zeros(1, 4).expand(1 << 20, 4)).workspace_bytes < 1 << 24


def test_other_threads_make_real_tensors():
    made = []

    def function(z):
        thread = threading.Thread(target=lambda: made.append(torch.arange(3)))
        thread.start()
        thread.join()
        return z

    gs.fuse(function).reference(torch.tensor(Z))
    assert type(made[0]) is torch.Tensor


def test_a_mask_that_the_function_keeps_serves_later_calls():
    mask = functools.cache(lambda: torch.ones(7, 9).tril())

    def function(z):
        return z * mask()

    z, fused = torch.tensor(Z), gs.fuse(function)
    for call in (fused.reference, fused.reference, function):
        found = call(z)
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, z.tril())
