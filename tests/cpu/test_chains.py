"""Both forms of a chain's tile, with each target's vectors and registers."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.cuda.chains import heads, masked
from tests.support import normal


@pytest.mark.sweep(16)
@pytest.mark.parametrize("rows", [70, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_each_target(each_target, rows, dtype, tolerance):
    arrays = [*heads(rows, 150, 21, width=70, dtype=dtype), normal(rows, 150) > -1]
    function, wide = gs.fuse(masked), [x.astype(np.float64) for x in arrays]
    np.testing.assert_allclose(function(*map(fenced, arrays)), masked(*wide), atol=tolerance)
    assert "1 kernel," in str(function.plan(*arrays))
