"""Settings that make every run of the tests the same."""

import gc
import os
import shutil
import signal
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

# An example may have to compile a kernel, so its time says nothing.
settings.register_profile(
    "gemmsmith",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("gemmsmith")

# A background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Inductor's C++ takes seconds to compile. The tests of handing work to it ask for it by name.
os.environ["GEMMSMITH_INDUCTOR"] = "0"


def pytest_configure(config):
    """Start from an empty kernel cache, and leave the user's own alone.

    Each worker has its own, since tests count its entries to see what was compiled.
    """
    folder = tempfile.mkdtemp(prefix="gemmsmith-tests-")
    os.environ["GEMMSMITH_CACHE_DIR"] = folder
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def traces(monkeypatch):
    """The graph of each trace that a call makes."""
    from gemmsmith.dispatch import functions

    made, trace = [], functions.trace
    monkeypatch.setattr(functions, "trace", lambda *args: made.append(trace(*args)) or made[-1])
    return made


@pytest.fixture
def without_onednn():
    """With AVX-512, oneDNN's GELU of infinity is NaN. PyTorch's own kernel gives infinity."""
    import torch

    with torch.backends.mkldnn.flags(enabled=False):
        yield


def pytest_collection_finish():
    """Generating code makes many objects, and each full collection would visit all of PyTorch."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        sweep = item.get_closest_marker("sweep")
        if sweep and not any(map(item.get_closest_marker, ("gpu", "slow"))):
            # Steps of the golden ratio, since every nth case could share one parameter's value.
            if seen[item.function] * 0.618034 % 1 >= 1 / sweep.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1
