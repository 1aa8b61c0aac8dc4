import ctypes
import re
import shutil

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import gemmsmith as gs
from gemmsmith.cuda.codegen import kernels
from gemmsmith.cuda.plan.hopper import Choice, Planner
from gemmsmith.cuda.runtime import bindings, driver
from gemmsmith.cuda.targets import TARGETS
from gemmsmith.dispatch.cache import CallCache
from gemmsmith.dispatch.settings import device_for
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu.arrays import OURS


def pytest_runtest_setup(item):
    """Where NVIDIA's driver is installed, a GPU that cannot be used is a failure."""
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("no GPU")


@pytest.fixture(params=["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def handle(request):
    """The simulator, and a real GPU if there is one."""
    with gs.Handle(device=request.param) as made:
        yield made


@pytest.fixture
def device(handle):
    return device_for(handle._settings, [])


@pytest.fixture
def resident(device):
    """Copies an array to the device at its own alignment, with what lies between its elements."""

    def copied(view):
        low, high = byte_bounds(view)
        data = np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
        memory = OURS.bytes(device, low % 16 + data.size, 0)
        device.upload(memory.address + low % 16, data, 0)
        address = memory.address + low % 16 + view.ctypes.data - low
        return OURS.array(
            device, address, Layout(0, view.dtype, view.shape, view.strides), 0, memory
        )

    return copied


@pytest.fixture
def retarget(device, monkeypatch):
    """Has the device plan as another would. Calls that were planned before are forgotten."""

    def change(target):
        monkeypatch.setattr(device, "target", target)
        monkeypatch.setattr(gs.api.products._matmul, "_calls", CallCache())

    return change


@pytest.fixture
def ampere(retarget):
    """Every product then takes the `cp.async` pipeline."""
    retarget(TARGETS["sm_80"])


@pytest.fixture
def hopper(device, retarget):
    """So few blocks that each has several tiles of a small product."""
    if not device.target.architecture.has_wgmma:
        pytest.skip("this GPU has no wgmma")
    retarget(device.target._replace(clusters=(2, 1, 1, 1, 1, 1, 1, 1)))


@pytest.fixture
def force(monkeypatch):
    def choose(tiling, is_transposed=False):
        monkeypatch.setattr(Planner, "ranked", lambda _: [(1.0, Choice(tiling, is_transposed))])

    return choose


@pytest.fixture
def uses(handle):
    """Checks that the latest call ran so many kernels, one of them with this `wgmma`."""

    def check(opcode, kernels=1):
        plan = handle.last_operation
        assert re.search(rf"wgmma\S*{opcode}", str(plan)) and len(plan.launches) == kernels, plan

    return check


@pytest.fixture
def spoil(monkeypatch):
    """Replaces one occurrence of a pattern in each kernel's PTX, or all of them."""
    original = kernels.ptx

    def replace(pattern, new, which=0):
        def spoilt(template):
            ptx = original(template)
            found = list(re.finditer(pattern, ptx))
            assert found
            for match in reversed(found if which is None else [found[which]]):
                ptx = ptx[: match.start()] + match.expand(new) + ptx[match.end() :]
            return ptx

        monkeypatch.setattr(kernels, "ptx", spoilt)

    return replace


@pytest.fixture
def fake(monkeypatch):
    """Three GPUs behind a driver that checks how it is called."""
    from tests.cuda.fake_driver import FakeDriver

    made = FakeDriver()
    monkeypatch.setattr(bindings, "driver", lambda: made)
    driver.gpu.cache_clear()
    yield made
    driver.gpu.cache_clear()
