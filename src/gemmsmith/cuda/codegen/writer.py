"""A kernel that writes its own parameters to memory.

A copy from the host may wait, and a CUDA graph would read the host's memory again at each replay.
"""

from __future__ import annotations

from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.targets import Architecture
from gemmsmith.ir import I64, U8, U16, gpu
from gemmsmith.jit import cache

MOST_BYTES = 3968
THREADS = 256


def ptx(architecture: Architecture) -> str:
    """Its parameters are `MOST_BYTES` of data, where to write it, and how much of it."""
    text = cache.assembly(("writer", architecture), partial(_generate, architecture))
    return text.replace(f"_param_0[{gpu.RECORD_BYTES}]", f"_param_0[{MOST_BYTES}]", 1)


def _generate(architecture: Architecture) -> ir.Module:
    module = ir.Module(architecture.machine)
    with gpu.kernel(module, words=2, records=1) as (_, target, size):
        data = gpu.pure("mov.u64", f"$, {gpu.KERNEL}_param_0", I64)
        with ir.loop(warps.thread_number().to(I64), size, step=THREADS) as i:
            (byte,) = gpu.instruction("ld.param.u8", "$, [$]", [U16], data + i)
            gpu.in_global(target + i).store(byte.to(U8))
    return module
