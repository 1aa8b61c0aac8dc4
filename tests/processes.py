"""Runs code in a new interpreter, for whatever happens once in a process or could hang it."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

_PRELUDE = """\
import os, signal, sys, threading, time
import numpy as np
import gemmsmith as gs

def check(size=200, seed=0):
    "One product, large enough for several threads, against exact integers."
    a, b = np.random.default_rng(seed).integers(-3, 4, (2, size, size))
    assert np.array_equal(gs.matmul(a.astype("f4"), b.astype("f4")), a @ b)
"""


def start(*pieces, before="", **variables):
    """Start `python -c`, with the prelude's names. A variable that is None is unset."""
    code = "\n".join(map(textwrap.dedent, (before, _PRELUDE, *pieces)))
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables}
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", code],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process):
    """What the process printed. It must succeed, and leave no child running."""
    try:
        output, errors = process.communicate(timeout=180)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        raise
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    return output.strip()


def run(*pieces, **options):
    return finish(start(*pieces, **options))
