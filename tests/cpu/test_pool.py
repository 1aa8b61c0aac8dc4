"""The pool's life in a process. Most tests have a process of their own."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

import gemmsmith as gs
from tests import processes
from tests.support import assert_identical, whole_numbers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

HELPERS = """
def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(*steps):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            for step in steps:
                step()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def use_torch():
    import torch
    torch.set_num_threads(2)
    assert (torch.ones(1 << 20) + 1).sum() == 1 << 21

def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)

def endless():
    gs.matmul(ones(600, 1 << 28), ones(1 << 28, 600))
"""

INTERRUPTS = """
def interrupted(call):
    "The seconds from Ctrl-C to KeyboardInterrupt, once the main thread is inside the kernel."
    def press():
        main = threading.main_thread().ident
        while True:
            time.sleep(0.2)
            if is_launching(sys._current_frames()[main]):
                break
        pressed.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    def is_launching(frame):
        return "launch(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)

    pressed = []
    threading.Thread(target=press, daemon=True).start()
    try:
        call()
    except KeyboardInterrupt:
        return time.monotonic() - pressed[0]
    raise AssertionError("it finished first")

import linecache
signal.signal(signal.SIGINT, signal.default_int_handler)
square = np.ones((2000, 2000), "f4")
heavy = gs.fuse(lambda x, y: np.tanh(np.sin(x) ** np.exp(y) % 0.3).astype("f2"))
long_calls = [
    endless,
    lambda: gs.matmul(ones(1 << 40), ones(1 << 40)),
    lambda: gs.matmul(np.broadcast_to(square, (100, 2000, 2000)), square.T),
    lambda: heavy(np.ones((30000, 1)), np.ones(30000)),
]
for number, call in enumerate(long_calls):
    delay = interrupted(call)
    assert delay < 1, (number, delay)
    check()
"""

POOLS = {
    "one thread": (1, ""),
    "own pool": (3, ""),
    "OpenMP": (3, "import ctypes; ctypes.CDLL({gomp!r})"),
}


@pytest.fixture(params=POOLS)
def in_each_pool(request):
    threads, before = POOLS[request.param]
    if "gomp" in before:
        (gomp,) = Path(find_spec("torch").origin).parent.glob("lib/libgomp*")
        before = before.format(gomp=str(gomp))
    return lambda code: run(code, before=before, GEMMSMITH_NUM_THREADS=threads)


def run(code, **options):
    return processes.run(HELPERS, code, **{"GEMMSMITH_NUM_THREADS": 3, **options})


def test_threads_start_when_they_are_needed():
    run("""
        check(8)
        assert threads() == 1
        check()
        check()
        assert threads() == 3
    """)


def test_fork(in_each_pool):
    in_each_pool("""
        check()
        wanted = threads()

        def has_its_own_threads():
            assert threads() == wanted

        in_child(check, has_its_own_threads, lambda: in_child(check), check)
        check()
    """)


def test_fork_while_another_thread_is_in_a_call(in_each_pool):
    in_each_pool("""
        check()
        stop = threading.Event()
        def work():
            while not stop.is_set():
                gs.matmul(ones(300, 300), ones(300, 300))
        worker = threading.Thread(target=work)
        worker.start()
        try:
            for _ in range(5):
                in_child(check)
        finally:
            stop.set()
    """)


def test_fork_with_pytorch_imported_first():
    """Until PyTorch has used its threads it works in a child, even if we have used them."""
    code = """
        in_child(check, use_torch, check)
        check()
        in_child(use_torch, check)
        use_torch()
        in_child(check)
        check()
        use_torch()
    """
    run(code, before="import torch")


def test_fork_with_pytorch_used_before_our_first_call():
    run("use_torch(); in_child(check); check(); in_child(check)")


def test_pytorch_and_numba_imported_afterwards():
    run("""
        check()
        use_torch()
        import numba
        assert numba.njit(lambda x: x.sum())(np.arange(5.0)) == 10
        check()
        check(9)
        in_child(check)
    """)


def test_numba_imported_first():
    before = """
        import numba, numpy
        total = numba.njit(parallel=True)(lambda x: (x + 1).sum())
        assert total(numpy.ones(1000)) == 2000
    """
    run("check(); assert total(np.ones(9, 'i4')) == 18; check()", before=before)


def test_a_loaded_openmp_runtime_supplies_the_threads():
    code = """
        use_torch()
        before = sorted(os.listdir("/proc/self/task"))
        assert len(before) > 1
        check()
        assert sorted(os.listdir("/proc/self/task")) == before
    """
    run(code, GEMMSMITH_NUM_THREADS=2)


def test_other_threads_work_and_then_sleep(in_each_pool):
    in_each_pool("""
        check()
        others = lambda: time.process_time() - time.thread_time()
        start, own = others(), time.thread_time()
        gs.matmul(ones(600, 30000), ones(30000, 600))
        if os.environ["GEMMSMITH_NUM_THREADS"] != "1":
            assert others() - start > 0.1 * (time.thread_time() - own)
        time.sleep(1)
        start = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - start < 0.01
    """)


def test_ctrl_c(in_each_pool):
    in_each_pool(INTERRUPTS)


def test_ctrl_c_in_a_child_forked_from_another_thread():
    run("""
        def interrupted():
            signal.signal(signal.SIGVTALRM, signal.default_int_handler)
            check()
            signal.setitimer(signal.ITIMER_VIRTUAL, 2)
            try:
                endless()
            except KeyboardInterrupt:
                check()

        check()
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor(1).submit(in_child, interrupted).result()
    """)


def test_a_signal_handler_may_call_in_the_middle_of_a_call(in_each_pool):
    in_each_pool("""
        import linecache
        inside = []
        def handler(number, frame):
            if "launch(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
                check(seed=len(inside))
                inside.append(number)
            signal.setitimer(signal.ITIMER_REAL, 0.05)

        check()
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        depth = 1 << 15
        while len(inside) < 3:
            assert (gs.matmul(ones(600, depth), ones(depth, 600)) == depth).all()
            depth += 1 << 14
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    """)


def test_python_runs_during_a_call_and_can_exit_before_it_ends(in_each_pool):
    """Finalising takes a while here, and a daemon thread must not die under its helpers."""
    in_each_pool("""
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(1.5)

        sys.modules["slow"] = Slow()
        square = np.ones((1500, 1500), "f4")
        stack = np.broadcast_to(square, (100, 1500, 1500))
        gs.matmul(stack[:2], square)
        start = time.process_time()
        for _ in range(12):  # more stacks than the C library keeps for reuse
            threading.Thread(target=gs.matmul, args=(stack, square), daemon=True).start()
        while time.process_time() - start < 0.5:
            time.sleep(0.05)
    """)


def test_calls_work_at_exit():
    code = "import atexit; check(); atexit.register(lambda: print(check(), check(9)))"
    assert run(code) == "None None"


def test_concurrent_callers(in_each_pool):
    in_each_pool("""
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            a, b = np.random.default_rng(seed).integers(-3, 4, (2, 120 + seed, 120 + seed))
            expected, a, b = a @ b, a.astype("f4"), b.astype("f4")
            for _ in range(100):
                assert np.array_equal(gs.matmul(a, b), expected)

        list(ThreadPoolExecutor(8).map(work, range(8)))
    """)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_handle_shared_by_threads(threads):
    handle, barrier = gs.Handle(threads=threads), threading.Barrier(8)

    def work(seed):
        a, b = whole_numbers(100, 300, seed=seed), whole_numbers(300, 100 + seed, seed=seed)
        expected = a @ b
        barrier.wait(60)
        with handle:
            for _ in range(50):
                assert_identical(gs.matmul(a, b), expected)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(work, range(8)))


def test_threads_that_race_to_grow_one_handles_workspace():
    """The smaller request lands last. The larger product must not then overrun it."""
    code = """
        from gemmsmith.cpu.threads import pool
        sys.path.insert(0, os.environ["ROOT"])
        from tests.cpu.memory import fenced

        handle, allocate = gs.Handle(threads=1), pool.workspace

        def large():
            with handle:
                check(200)

        def overtaken(size):
            pool.workspace = lambda size: fenced(allocate(size))
            other = threading.Thread(target=large)
            other.start()
            other.join()
            return pool.workspace(size)

        pool.workspace = overtaken
        with handle:
            check(20)
        large()
    """
    run(code, ROOT=Path(__file__).parents[2])


def test_more_threads_than_seats():
    run("check(600); assert 8 < threads() <= 256", GEMMSMITH_NUM_THREADS=1000)
