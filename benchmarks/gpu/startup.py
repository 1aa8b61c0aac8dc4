"""How long a process's first call takes on a GPU, with empty disk caches and with warm ones.

The clock starts once PyTorch has its context, and the packages that we depend on are imported.
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.startup import Wait


def measure() -> list[Wait]:
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as drivers:
        caches = {"GEMMSMITH_CACHE_DIR": ours, "CUDA_CACHE_PATH": drivers}
        command = [sys.executable, "-m", __name__]
        cold, warm = (
            float(subprocess.check_output(command, env=os.environ | caches)) for _ in "cw"
        )
    return [Wait("First call", cold, 1.5), Wait("First call, warm disk cache", warm, 0.1)]


def first_call() -> float:
    import cuda.bindings.driver  # noqa: F401
    import ml_dtypes  # noqa: F401
    import torch

    import gemmsmith as gs
    from benchmarks.gpu.rows import layer, linear_gelu

    operands = layer(16384, 3072, 768)
    torch.cuda.synchronize()
    start = time.perf_counter()
    gs.fuse(linear_gelu)(*operands)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(first_call())
