"""Random PyTorch programs that write in place, under the back end and `optimize`, against eager.

Each runs several times. Between the calls its weights, its settings, its mode and the size of its
batch change. For a long run:

    python -m tests.fuzz.programs FIRST STOP
"""

import copy
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import gemmsmith as gs

WIDTH = 6  # every value is (batch, WIDTH, WIDTH), so that any step can follow any other

PRODUCTS = [
    "self.first({a})",
    "self.second({a})",
    "self.second({a}[0])[None] + {b}",
    "{a} @ {b} / 4",
    "{a} @ {b}.mT / 4",
    "{a} @ self.first.weight",
    "{a} @ self.memory",
    "torch.addmm({b}[0, 0], {a}.flatten(0, 1), {b}[0], beta=0.5).view({a}.shape)",
    "self.conv({a})",
]
FOLLOWERS = [
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "1 - {a} * self.settings['scale']",
    "{a} / ({b}.abs() + 1)",
    "{a} + {b}[:1, :, :1]",
    "F.gelu({a})",
    "F.leaky_relu({a}, self.slope)",
    "{a}.softmax(-1)",
    "{a}.clamp(min={b} - 0.3)",
    "{a}.masked_fill({b} > 0.123, 2)",
    "self.norm({a})",
    "self.batch_norm({a})",
    "F.dropout({a}, 1.0, self.training)",  # a compiled graph draws other random numbers
    "{a}.clone()",
    "{a}.sin()",
    "torch.ops.fuzz.tanh({a})",
]
VIEWS = [
    "{a}.mT",
    "{a}[:]",
    "{a}.to({a}.dtype)",
    "{a}.contiguous()",
    "{a}.reshape(-1).view({a}.shape)",
]
WRITES = [
    "{a} += {b} * 1",
    "{a}.mul_(0.5)",
    "{a}[0] = {b}[-1] * 1",
    "{a}[:, 1:3].zero_()",
    "{a}.mT[..., 0].sub_(1)",
    "{a}.copy_({b} * 2)",
    "F.relu({a}, True)",
    "F.elu({a}, inplace=True)",
    "self.in_place({a})",
    "torch.ops.aten.add_.Tensor({a}, 1)",
    "torch._foreach_mul_([{a}], -1)",
    "torch.ops.fuzz.increment({a}.detach())",
    "self.memory.mul_(0.5).add_({a}[0].detach(), alpha=0.1)",
    "with torch.no_grad(): self.first.bias.add_(0.25)",
    "torch._dynamo.graph_break()",
]
CHANGES = [
    lambda model: model.train(not model.training),
    lambda model: model.settings.update(scale=model.settings["scale"] + 1),
    lambda model: setattr(model, "slope", model.slope / 2),
    lambda model: model.first.weight.data.mul_(-1),
    lambda model: model.state_dict()["first.weight"][0].add_(1),
    lambda model: model.load_state_dict(
        {k: v // 2 if v.ndim == 0 else v / 2 for k, v in model.state_dict().items()}
    ),
    lambda model: setattr(model.first, "weight", nn.Parameter(model.first.weight.detach().T * 2)),
    lambda model: torch.optim.SGD(model.parameters(), 1e-3).step(),
]


@torch.library.custom_op("fuzz::tanh", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x + 3


namesake.register_fake(lambda x: x + 3)
namesake.register_autograd(lambda context, gradient: gradient)


@torch.library.custom_op("fuzz::increment", mutates_args=("x",))
def increment(x: torch.Tensor) -> None:
    x.add_(1)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.conv, self.norm = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.LayerNorm(WIDTH, 0.1)
        self.batch_norm, self.in_place = nn.BatchNorm1d(WIDTH, 0.1), nn.Hardsigmoid(inplace=True)
        self.register_buffer("memory", torch.randn(WIDTH, WIDTH))
        self.settings, self.slope, self.returns_all = {"scale": 0.5}, 0.25, False


def source(rng):
    names, lines = ["x", "y"], []
    for step in range(rng.randint(4, 12)):
        kind = (
            rng.choices([PRODUCTS, FOLLOWERS, VIEWS, WRITES], [3, 4, 1, 3])[0] if step else PRODUCTS
        )
        a = names[-1] if kind is FOLLOWERS and rng.random() < 0.7 else rng.choice(names)
        line = rng.choice(kind).format(a=a, b=rng.choice(names))
        if kind is not WRITES:
            names.append(f"v{step}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    lines.append(f"if self.returns_all: return {', '.join(names)}")
    lines.append(
        f"return {names[-1]}, {rng.choice(names[2:])} + {rng.choice(names)}, {rng.choice(names)}"
    )
    return "\n    ".join(["def forward(self, x, y):", *lines])


def outcome(model, run, seed, batch, is_recorded):
    """All that a call gives or changes. Now and then its arguments share their memory."""
    torch.manual_seed(seed)
    inputs = torch.randn(2, batch, WIDTH, WIDTH, dtype=torch.float64)
    inputs = [x := inputs[0].clone(), (x if seed % 5 == 1 else inputs[1].clone()).mT]
    model.zero_grad()
    with torch.set_grad_enabled(is_recorded):
        results = run(*inputs)
        loss = sum(x.sin().sum() for x in results)
    if loss.requires_grad:
        loss.backward()
    gradients = {
        name: torch.zeros_like(x) if x.grad is None else x.grad
        for name, x in model.named_parameters()
        if x.requires_grad
    }
    return results, inputs, dict(model.state_dict()), gradients


OPTIONS = {"inductor": False}
"""Its C++ would take far longer to compile than all the rest."""


def is_differentiable(model, seed, batch):
    """A write may spoil what eager PyTorch has saved for its backward pass."""
    trial = copy.deepcopy(model)
    trial.returns_all = True  # a compiled backward pass may visit what the results do not need
    try:
        outcome(trial, trial, seed, batch, True)
    except RuntimeError:
        return False
    return True


def check(seed, calls=3):
    """A seed's remainder by 4 chooses `optimize`, the back end, both, or both with int8."""
    rng = random.Random(seed)
    code, names = source(rng), {"torch": torch, "F": F}
    exec(code, names)
    torch.manual_seed(seed)
    torch.compiler.reset()
    stock = type("Program", (Layers,), {"forward": names["forward"]})().double().eval()
    fast = copy.deepcopy(stock)
    if seed % 4 != 1:
        gs.torch.optimize(fast)
    if seed % 4 == 3:
        gs.torch.optimize(fast.second, "int8")
        stock.second.requires_grad_(False)
    run = torch.compile(fast, backend="gemmsmith", options=OPTIONS) if seed % 4 else fast
    wants_gradients, tolerance = rng.random() < 0.5, 1e-4 if seed % 4 == 3 else 1e-9
    for call in range(calls):
        if seed % 4 == 3:
            stock.second.load_state_dict(fast.second.state_dict())
        batch = rng.choice([2, 2, 2, 1, 3])
        is_recorded = wants_gradients and is_differentiable(stock, seed + call, batch)
        found, wanted = (
            outcome(*pair, seed + call, batch, is_recorded)
            for pair in ((fast, run), (stock, stock))
        )
        torch.testing.assert_close(
            found, wanted, rtol=tolerance, atol=tolerance, msg=lambda text: f"{code}\n{text}"
        )
        for change in rng.sample(CHANGES, 2):
            change(fast), change(stock)


if __name__ == "__main__":
    failures = 0
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end="\r", flush=True)  # so that a crash shows its seed
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:1200]}", flush=True)
    sys.exit(failures > 0)
