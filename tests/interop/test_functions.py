"""Each traced function of PyTorch means what it means there."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.interop import samples

NAN, INF = math.nan, math.inf
X = torch.tensor([[NAN, -INF, -600.0, -1.5], [0.0, 2.5, 470.0, INF]])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", samples.OPERATORS, ids=lambda op: op.full_name)
def test_a_few_of_pytorchs_own_samples(op):
    rng, spellings = random.Random(op.full_name), list(samples.spellings(op).values())
    dtypes = [dtype for dtype in samples.DTYPES if dtype in op.supported_dtypes("cpu")]
    if op.name == "complex":
        dtypes.remove(torch.float16)  # which gives complex32, a dtype that is refused
    for dtype, wanted in ((dtypes[0], 3), (rng.choice(dtypes), 2)):
        cases, compared = samples.samples(op, dtype, special=False), 0
        for args, kwargs in rng.sample(cases, len(cases)):
            function = rng.choice(spellings) if compared else spellings[0]
            compared += samples.compare(op, function, args, kwargs)
            if compared == wanted:
                break
        assert compared or dtype.is_complex
    for args, kwargs in samples.extremes(op, torch.float32) if dtypes[0] is torch.float32 else ():
        assert samples.compare(op, spellings[0], args, kwargs)
    samples.check_errors(op)


CORNERS = {
    "bounds": lambda x: (x.clamp(min=x.T[0, :, None]), x.clamp(max=NAN), x.int().clamp(0.5, 2)),
    "steps": lambda x: (x.sign(), torch.heaviside(x, x), (x > 0).sign(), x[1, :3].int().round()),
    "numpy's own": lambda x: (np.sign(x), np.float64(2) * x[1].half(), x * np.float64(3)),
    "where": lambda x: ((x > 0).where(x < 0, x != x), torch.where(x > 0, x < 3, x != x)),
    "totals": lambda x: (
        (x > 0).sum(1, dtype=torch.int8),
        x[1, :3].cumsum(0, dtype=torch.int32),
        x[1, :3].prod(dtype=torch.int16),
        (x > 0).to(torch.uint8).any(1),
    ),
    "types": lambda x: (
        x.type("torch.DoubleTensor"),
        x.type(torch.HalfTensor),
        x.half().type(x.type()),
        x.to("cpu", torch.bfloat16),
    ),
    "fp8": lambda x: (x.to(torch.float8_e4m3fn).float(), (x * 999).to(torch.float8_e5m2).float()),
    "gates": lambda x: (F.gelu(x), F.silu(x), F.hardswish(x), F.softplus(x, 2, 4)),
    "numbers that wrap": lambda x: ((u := (x > 0).to(torch.uint8)) - 3, u + 300, u * 255 == -1),
    "powers": lambda x: (x**-0.5, x.half() ** 0.5, 2 ** (x > 0).int().sub(1), (x > 0) ** 2),
    "not in place": lambda x: (y := x[1:, :1] + 2, y.__matmul__(y), torch.add(input=y, other=1)),
}


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("name", CORNERS)
@pytest.mark.usefixtures("without_onednn")
def test_corners_on_kernels(name):
    function = CORNERS[name]
    torch.testing.assert_close(gs.fuse(function)(X), function(X), equal_nan=True)


def test_a_saturating_cast_passes_gradients():
    def function(x):
        return x.to(torch.float8_e4m3fn).float()

    x = torch.tensor([1.0, 1000.0], requires_grad=True)
    found, wanted = (torch.autograd.grad(f(x).sum(), x) for f in (gs.fuse(function), function))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, i: x.gather(1, i - 1), IndexError, "index -1 is out of bounds"),
        (lambda x, i: x[:1].gather(1, i), ValueError, "does not fit"),
        (lambda x, i: 7 // i, RuntimeError, "ZeroDivisionError"),
        (lambda x, i: i % 0, RuntimeError, "ZeroDivisionError"),
        (lambda x, i: x.half().masked_fill(x > 0, -1e9), OverflowError, "without overflow"),
        (lambda x, i: torch.mm(x[None], x.T), ValueError, "mm takes 2 and 2 axes"),
        (lambda x, i: (i + 1).add_(0.5), TypeError, "in place"),
    ],
)
def test_what_pytorch_refuses_is_an_error(function, error, message):
    indices = torch.tensor([[0], [3]])
    with pytest.raises(RuntimeError):
        function(X, indices)
    with pytest.raises(error, match=message):
        gs.fuse(function)(X, indices)


@torch.library.custom_op("lookalikes::sigmoid", mutates_args=())
def operator_named_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.overrides.wrap_torch_function(lambda x: (x,))
def relu(x):
    return x + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (relu, r"test_functions\.relu"),
        (torch.ops.lookalikes.sigmoid, r"the operator lookalikes\.sigmoid"),
        (lambda x: x.to("meta"), "a move from cpu to meta"),
        (lambda x: x.type("torch.cuda.FloatTensor"), "a move from cpu to cuda"),
        (lambda x: torch.exp(x, out=x + 1), "`out=`"),
    ],
)
def test_what_would_be_mistaken_is_refused(function, message):
    with pytest.raises(gs.FusionError, match=message):
        gs.fuse(lambda x: function(x))(X)
