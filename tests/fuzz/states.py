"""Random fused functions of outside state that changes between calls, against eager PyTorch.

For a long run: python -m tests.fuzz.states FIRST STOP
"""

import random
import sys
import threading
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import gemmsmith as gs

NUMBERS = {
    "SCALE": "SCALE = {}",
    "options['scale']": "options['scale'] = {}",
    "options.get('scale')": "options = dict(scale={})",
    "items[-1]": "items.append({})",
    "config.inner.scale": "config.inner.scale = {}",
    "getattr(config, 'late', 1)": "config.late = {}",
    "given.scale": "given.scale = {}",
    "local.scale": "local.scale = {}",
    "table.sum().item()": "table.fill_({})",
    "helper()": "helper = lambda: {}",
    "nested()": "SCALE = {}",
    "(1 + model.training)": "model.train({} > 1)",
    "(1 + isinstance(w, nn.Parameter))": "w = nn.Parameter(w) if {} > 1 else w.detach()",
    "(1 + torch.is_grad_enabled())": "is_recorded = {} > 1",
    "2": "is_narrow = {} > 1",
}
"""What a function may read, and what changes that."""

STEPS = [
    "z = z * {}",
    "z = z + x if {} > 1 else z - x",
    "z = F.leaky_relu(z, {})",
    "z = sum(z * {} for _ in range(2))",
    "z = gs.fuse(lambda y: y * {})(z)",
    "z = model(z) + {}",
]

START = """
SCALE, options, items, table = 1, dict(scale=1), [1], torch.ones(1)
config, given = SimpleNamespace(inner=SimpleNamespace(scale=1)), SimpleNamespace(scale=1)
local, model = threading.local(), nn.Sequential(nn.LeakyReLU(0.5))
local.scale, helper, nested = 1, lambda: 1, lambda: SCALE + helper()
x, w, is_recorded, is_narrow = torch.tensor([[1.0, -2], [0, 1]]), torch.eye(2) * 2, False, False
"""


def check(seed, calls=8):
    rng, names = random.Random(seed), {"SimpleNamespace": SimpleNamespace, "threading": threading}
    names |= {"torch": torch, "F": F, "nn": nn, "gs": gs}
    read = rng.sample(sorted(NUMBERS), rng.randint(1, 2))
    given = "given" if "given.scale" in read else "None"
    steps = (rng.choice(STEPS).format(number) for number in read)
    code = "\n    ".join(["def function(x, w, given):", "z = x @ w", *steps, "return z"])
    exec(START + code, names)
    fused = gs.fuse(names["function"])
    for _ in range(calls):
        args = eval(f"x, w, {given}", names)
        with torch.set_grad_enabled(names["is_recorded"]):
            with torch.autocast("cpu", torch.bfloat16, names["is_narrow"]):
                found, wanted = fused(*args), fused.__wrapped__(*args)
        assert found.requires_grad == wanted.requires_grad, code
        torch.testing.assert_close(found, wanted, msg=lambda text: f"{code}\n{text}")
        changes = [*(NUMBERS[x] for x in read), NUMBERS["2"], "model[0].negative_slope = {}"]
        exec(rng.choice(changes).format(rng.choice([0.5, 1, 2])), names)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end="\r", flush=True)
        check(seed)
