"""Long calls, long runs and exhausted memory."""

import pytest

import gemmsmith as gs
from tests import processes
from tests.support import whole_numbers

LONG_CALLS = {
    "convolution": "gs.conv(huge(64, 64, 64, 64), huge(64, 64, 31, 31), padding=15)",
    "depthwise": "gs.conv(huge(1, 1, 4000, 4000), huge(1, 1, 301, 301))",
    "weight gradient": "gs.conv_grad_weight(x := huge(1 << 20, 64, 64, 64), x, (64, 64, 1, 1))",
    "segment totals": "gs.segment_sum(huge(1 << 40))",
    "totals down columns": "gs.segment_sum(huge(1 << 28, 1 << 13), 0)",
    "reduction": "gs.logsumexp(huge(1 << 20, 1 << 20), 1)",
    "split-K": "gs.matmul(huge(32, 1 << 36), huge(1 << 36, 32))",
    "list": "gs.grouped_matmul([huge(512, 1 << 26)] * 3, [huge(1 << 26, 512)] * 3)",
}


@pytest.mark.parametrize("kind", LONG_CALLS)
def test_ctrl_c_stops_every_kind_of_call(kind):
    """Each would take minutes or more. The interpreter then exits with the pool alive."""
    processes.run(f"""
        def huge(*shape):
            row = np.ones(shape[-1] if shape[-1] <= 1 << 20 else 1, np.float32)
            return np.broadcast_to(row, shape)

        from gemmsmith.cpu.executable import CpuExecutable
        launch = CpuExecutable.launch

        def interrupted(self, *arguments):
            timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
            timer.start()
            plan = launch(self, *arguments)
            timer.cancel()
            return plan

        CpuExecutable.launch = interrupted
        try:
            {LONG_CALLS[kind]}
        except KeyboardInterrupt:
            CpuExecutable.launch = launch
            check()
        else:
            sys.exit("it was not interrupted")
    """)


def test_a_failed_allocation_raises_memory_error():
    processes.run("""
        import resource
        check()
        column = np.ones((1 << 18, 1), np.float32)
        resource.setrlimit(resource.RLIMIT_AS, (32 << 30, 32 << 30))
        stores = gs.fuse(lambda x: ((z := x @ (x + 1).T) + z.T).max(1))
        for call in (lambda: gs.matmul(column, column.T), lambda: stores(column)):
            try:
                call()
            except MemoryError:
                continue
            sys.exit("it found 256 GiB")
        check()
    """)


@pytest.mark.slow
def test_ten_thousand_shapes_leave_memory_flat():
    processes.run("""
        import resource
        a, b, peaks = np.ones((170, 24), np.float32), np.ones((24, 170), np.float32), []
        for m in range(70, 170):
            for n in range(70, 170):
                gs.matmul(a[:m], b[:, :n])
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
        assert peaks[-1] - peaks[30] < 8 << 20, peaks
    """)


def test_a_function_that_is_too_large_is_refused():
    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(gs.FusionError, match="more than 20,000 operations"):
        gs.fuse(endless)(whole_numbers(3))
