"""The first function that a process fuses is treated like any later one."""

import subprocess
import sys

PROGRAM = """
from functools import partial
import torch
import gemmsmith as gs

def scaled(factor):
    return lambda x, shift: torch.sigmoid(x * factor + shift)

fused, x = gs.fuse(partial(scaled(2), shift=1)), torch.ones(3)
assert torch.allclose(fused(x), torch.sigmoid(3 * x))
gs.Fused._trace = None
assert torch.allclose(fused(x), torch.sigmoid(3 * x))
"""


def test_a_partial_of_a_closure_is_traced_once():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
