"""What the scheduler makes of chains, at sizes that are only planned."""

import cProfile
import pstats

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.schedule.chains.chunks import LEAST_ROOM
from tests.cuda.chains import attention, masked, rbf, softmax
from tests.support import shallow_stack


def blank(*shape, dtype=np.float32):
    return np.empty(shape, dtype)


def causal(q, k, v):
    place = np.arange(q.shape[-2], like=q)
    return masked(q, k, v, place[:, None] >= place)


def chains_of(plan):
    return [step for step in plan.schedule.steps if isinstance(step.work, ChainProblem)]


MASKS = {
    "causal": lambda i, j: i >= j,
    "window": lambda i, j: (i >= j) & (i - j < 300),
    "band": lambda i, j: abs(j - i) <= 200,
    "prefix": lambda i, j: (j <= i) | (j < 333),
    "blocks": lambda i, j: i // 200 == j // 200,
    "slanted": lambda i, j: ~(2 * j > i - 100),
}


def ranges_for(mask, rows, keys):
    def function(q, k, v):
        return masked(q, k, v, mask(np.arange(rows)[:, None], np.arange(keys)))

    (step,) = chains_of(gs.fuse(function).plan(blank(rows, 8), blank(keys, 8), blank(keys, 8)))
    table = step.created[step.buffers[step.work.ranges.buffer]].allocate().reshape(-1, 4)
    return table.tolist(), step.work.tile_rows, step.work.tile_keys


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_skips_every_tile_that_it_hides_and_no_other(name):
    rows, keys = 1000, 900
    table, height, width = ranges_for(MASKS[name], rows, keys)
    mask = MASKS[name](np.arange(rows)[:, None], np.arange(keys))
    for top, (first, low, high, stop) in zip(range(0, rows, height), table, strict=True):
        tiles = {left: mask[top:][:height, left:][:, :width] for left in range(0, keys, width)}
        assert [left for left, x in tiles.items() if x.any()] == list(range(first, stop, width))
        assert [left for left, x in tiles.items() if x.all()] == list(range(low, high, width))
        assert first <= low <= high <= stop <= keys


@pytest.mark.parametrize(
    "mask", [lambda i, j: (i - j) % 2 == 0, lambda i, j: i.astype("i1") - j.astype("i1") < 0]
)
def test_what_bounds_cannot_decide_is_left_to_the_kernel(mask):
    table, height, _ = ranges_for(mask, 300, 300)
    found = mask(np.arange(300)[:, None], np.arange(300))
    for top, (first, low, high, stop) in zip(range(0, 300, height), table, strict=True):
        strip = found[top:][:height]
        assert strip[:, low:high].all() and strip[:, first:stop].sum() == strip.sum()


@pytest.mark.sweep(3)
@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(("dtype", "width"), [("f2", 64), ("f4", 64), ("f4", 400)])
@pytest.mark.parametrize("function", [causal, rbf])
def test_memory_is_linear_in_the_length(function, dtype, width, device):
    def workspace(length):
        arrays = (blank(length, size, dtype=dtype) for size in (64, 64, width))
        return gs.fuse(function).plan(*arrays).workspace_bytes

    with gs.Handle(device=device):
        assert workspace(20480) <= 10 * workspace(2048) + 2 * LEAST_ROOM


def test_a_mask_costs_nothing_on_whole_tiles():
    (step,) = chains_of(gs.fuse(causal).plan(*[blank(12, 2048, 64)] * 3))
    assert [x.op for x in step.work.whole.instructions] == ["accumulator", "store"]


def test_heads_that_share_keys_become_the_rows_of_one_query():
    plan = gs.fuse(attention).plan(blank(2, 8, 1, 64), *[blank(2, 1, 500, 64)] * 2)
    assert [step.work.shape for step in chains_of(plan)] == [(2, 1, 8, 500)]


def test_a_deep_stack_is_scheduled_in_linear_time():
    def calls(layers):
        def function(x):
            for _ in range(layers):
                x = x + softmax(x @ x.T) @ x
            return x

        with shallow_stack(), cProfile.Profile() as profile:
            assert len(chains_of(gs.fuse(function).plan(blank(100, 16)))) == layers
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(120) < 9 * calls(20)


def test_a_gpu_rounds_a_scaled_fill_before_it_takes_off_the_peak():
    def opcodes(function):
        arrays = [blank(*shape, dtype="f2") for shape in ((512, 16), (512, 512), (512, 1))]
        with gs.Handle(device="cuda-sim"):
            (launch,) = gs.fuse(function).plan(*arrays).launches
        steps = launch.kernel.config.problem.middle.instructions
        return [(x.op, x.detail) for x in steps if x.op == "multiply"]

    filled = opcodes(lambda x, bias, peak: np.exp((x @ x.T + bias) * 0.3 - peak) @ x)
    plain = opcodes(lambda x, bias, peak: np.exp(x @ x.T * 0.3 + bias - peak) @ x)
    assert (filled, plain) == ([("multiply", None)], [("multiply", "approximate")])
