"""The settings and the scratch memory that calls run with."""

from __future__ import annotations

import re
import threading
from functools import cache
from typing import Any, Literal, Self
from weakref import WeakSet

from gemmsmith import platforms
from gemmsmith.backend.plans import Plan
from gemmsmith.backend.requests import Limits
from gemmsmith.cpu import hardware, targets
from gemmsmith.cpu.executable import Stream
from gemmsmith.cpu.threads.protocol import MOST_THREADS
from gemmsmith.dispatch.settings import settings_of
from gemmsmith.graph.errors import at_least
from gemmsmith.operands import dynamo
from gemmsmith.operands.memory import Streams


class Handle:
    """Settings for the calls made inside `with handle:` on the thread that entered it.

    `threads` is the most that one call may use. `workspace_limit` caps, in bytes, all memory
    beyond a call's inputs and results. Neither changes a result's bits. The "reference" provider
    runs calls in NumPy. `last_operation` is the `Plan` of the latest call.

    `device` is "cpu", "cuda", "cuda:N" or "cuda-sim", and by default where the operands are. On a
    GPU, work goes to `stream`, and by default to the current stream of the operands' library.
    """

    __module__ = "gemmsmith"

    @dynamo.eager
    def __init__(
        self,
        *,
        threads: int | None = None,
        workspace_limit: int | None = None,
        provider: Literal["native", "reference"] = "native",
        device: str | None = None,
        stream: Any = None,
    ) -> None:
        if provider not in ("native", "reference"):
            raise ValueError(f"provider is {provider!r}; choose 'native' or 'reference'")
        gpu = _gpu_named(device)
        self._streams = Streams(Stream(), _checked_stream(device, stream))
        self._threads = min(at_least(1, threads, "threads") or _default_threads(), MOST_THREADS)
        limit = at_least(0, workspace_limit, "workspace_limit")
        self.last_operation: Plan | None = None
        with _lock:
            limits = Limits(min(self._threads, _cap), limit)
            self._settings = settings_of(limits, provider, targets.host().name, device, gpu)
            _handles.add(self)

    @dynamo.eager
    def __enter__(self) -> Self:
        active.outer.append(active.handle)
        active.handle = self
        return self

    def __exit__(self, *exc: object) -> None:
        active.handle = active.outer.pop()

    def __repr__(self) -> str:
        (threads, limit, _), provider = self._settings.limits, self._settings.provider
        return f"Handle(threads={threads}, workspace_limit={limit}, provider={provider!r})"


def _gpu_named(device: Any) -> Any:
    if device is None or device in ("cpu", "cuda-sim"):
        return None
    if not isinstance(device, str) or not re.fullmatch(r"cuda(:\d+)?", device):
        raise ValueError(f"device is {device!r}; choose 'cpu', 'cuda', 'cuda:N' or 'cuda-sim'")
    from gemmsmith.cuda.runtime import driver

    return driver.gpu(int(device.partition(":")[2] or 0))


def _checked_stream(device: str | None, stream: Any) -> int | None:
    """The driver's handle, from a number or from PyTorch's, CuPy's or cuda-bindings' stream."""
    if stream is None:
        return None
    if device in ("cpu", "cuda-sim"):
        raise ValueError(f"a stream belongs to a GPU, and this handle's device is {device!r}")
    if hasattr(stream, "__cuda_stream__"):
        number = stream.__cuda_stream__()[1]
    else:
        number = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(number, bool | float) or not hasattr(number, "__int__") or int(number) < 0:
        raise ValueError(f"stream is {stream!r}, which is not a CUDA stream or its handle")
    from gemmsmith.cuda.runtime import devices

    return devices.Stream(int(number), stream)


class _Active(threading.local):
    """Each thread's innermost handle. The default one is made on first use."""

    handle: Handle | None = None

    def __init__(self) -> None:
        self.outer: list[Handle | None] = []


active = _Active()


def current() -> Handle:
    if active.handle is None:
        active.handle = Handle()
    return active.handle


_default_threads = cache(hardware.default_threads)
_handles: WeakSet[Handle] = WeakSet()
_cap = MOST_THREADS
_lock = threading.RLock()
platforms.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def thread_cap() -> int:
    return _cap


def limit_threads(most: int) -> None:
    """Cap every handle's threads."""
    global _cap
    with _lock:
        _cap = max(most, 1)
        for handle in _handles:
            handle._settings = handle._settings.limited(threads=min(handle._threads, _cap))
