import pytest

import gemmsmith as gs
from gemmsmith.cuda import driver
from tests.cuda import fake_driver


@pytest.fixture(params=["cuda-sim", "cuda"])
def handle(request):
    """The simulator, and a real GPU if there is one."""
    try:
        made = gs.Handle(device=request.param)
    except RuntimeError:
        pytest.skip("no GPU")
    with made:
        yield made


@pytest.fixture
def fake(monkeypatch):
    """Two GPUs behind a driver that checks how it is called."""
    made = fake_driver.FakeDriver()
    monkeypatch.setattr(driver, "bindings", lambda: made)
    driver.gpu.cache_clear()
    yield made
    driver.gpu.cache_clear()
