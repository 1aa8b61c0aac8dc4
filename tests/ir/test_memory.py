import numpy as np
import pytest

from gemmsmith import ir
from tests.cpu.memory import fenced
from tests.ir.running import BASELINE, HOST, procedure

MACHINES = {"host": HOST, "masked": HOST._replace(traits=("masked stores",)), "baseline": BASELINE}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("dtype", "lanes"), [("u1", 16), ("f4", 8), ("f4", 16), ("f8", 2)])
@pytest.mark.parametrize("step", [1, 3])
def test_partial_loads_and_stores_touch_only_their_lanes(machine, dtype, lanes, step):
    type = ir.Type.of(np.dtype(dtype)).vector(lanes)

    def body(size, source, whole, target):
        count, stride = size.load(ir.I64), step * type.itemsize
        value = source.load(type, count) if step == 1 else source.gather(type, stride, count)
        whole.store(value)
        if step == 1:
            target.store(value, count)
        else:
            target.scatter(value, stride, count)

    native = procedure(body, 4, MACHINES[machine])
    for count in range(lanes + 1):
        source = fenced(np.arange(1, (count - 1) * step + 2, dtype=dtype))
        whole, target = np.full(lanes, 99, dtype), fenced(np.full_like(source, 99))
        native(np.array([count]), source, whole, target)
        assert whole.tolist() == [*source[::step], *[0] * (lanes - count)]
        assert target.tolist() == [99 if i % step else x for i, x in enumerate(source)]


@pytest.mark.parametrize(("side", "lanes"), [(2, 2), (2, 8), (4, 4), (4, 16), (8, 8)])
def test_transposing_squares(side, lanes):
    type = ir.F32.vector(lanes)

    def body(matrix):
        rows = [matrix + i * lanes * type.itemsize for i in range(side)]
        transposed = ir.transpose_squares([row.load(type) for row in rows])
        for row, vector in zip(rows, transposed, strict=True):
            row.store(vector)

    squares = np.arange(side * lanes, dtype=np.float32).reshape(side, -1, side)
    expected = squares.T.tolist()
    procedure(body, 1)(squares)
    assert squares.tolist() == expected
