import numpy as np
import pytest

from gemmsmith import ir
from tests.ir.running import HOST, procedure


def recorded(generate):
    """`generate(emit, x, y, z)` as a function of three integers, giving all that it emits."""

    def body(inputs, out):
        count = ir.Variable(0)

        def emit(value):
            count.value += 1
            out.store(count.value)
            (out + count.value * ir.WORD).store(value)

        generate(emit, *((inputs + i * ir.WORD).load(ir.I64) for i in range(3)))

    native = procedure(body, 2)

    def run(x=0, y=0, z=0):
        out = np.zeros(100, np.int64)
        native(np.array([x, y, z]), out)
        return out[1 : 1 + out[0]].tolist()

    return run


def test_loop_is_range():
    @recorded
    def run(emit, first, stop, step):
        with ir.loop(first, stop, step=step) as index:
            emit(index)

    for bounds in [(0, 0, 1), (0, 1, 1), (5, 2, 1), (-3, 4, 2), (0, 8, 4), (0, 2**40, 2**38)]:
        assert run(*bounds) == list(range(*bounds))


def test_only_the_last_block_is_short():
    @recorded
    def run(emit, start, size, most):
        with ir.blocks(ir.Span(start, size), most) as block:
            emit(block.start)
            emit(block.size)

    assert run(10, 9, 4) == [10, 4, 14, 4, 18, 1]
    assert run(10, 4, 4) == [10, 4]
    assert run(10, 0, 4) == run(10, -2, 4) == []


def test_branches_variables_and_leaving():
    @recorded
    def collatz(emit, start, too_high, _):
        n = ir.Variable(start)
        with ir.repeat() as leave_if:
            leave_if(n.value == 1)
            with ir.branch(n.value % 2 == 0) as (even, odd):
                with even:
                    n.value //= 2
                with odd:
                    n.value = 3 * n.value + 1
            with ir.rarely(n.value > too_high):
                ir.leave()
            emit(n.value)
        emit(-1)

    assert collatz(1, 99) == [-1]
    assert collatz(3, 99) == [10, 5, 16, 8, 4, 2, 1, -1]
    assert collatz(3, 15) == [10, 5]


def test_a_run_time_value_has_no_truth():
    with ir.function(ir.Module(HOST), "main", [ir.I64]) as (x,):
        with pytest.raises(TypeError, match="when"):
            bool(x > 0)


def test_subroutines_are_shared_when_only_run_time_values_differ():
    generated = []

    @ir.subroutine
    def scale(out, span, factor):
        generated.append(factor)
        out.store(span.stop * factor)

    def body(out):
        x = out.load(ir.I64)
        scale(out, ir.Span(x, 1), 2)
        scale(out + 8, ir.Span(x + 10, 1), 2)
        scale(out + 16, ir.Span(x, 1), 3)
        scale(out + 24, ir.Span(x, x), 3)

    out = np.array([5, 0, 0, 0])
    procedure(body, 1)(out)
    assert out.tolist() == [12, 32, 18, 30]
    assert generated == [2, 3, 3]
