"""Lets `threadpoolctl.threadpool_limits` cap our threads, as it does a BLAS's."""

from __future__ import annotations

import threadpoolctl

from gemmsmith.dispatch import handle


class _Reading(int):
    """threadpoolctl ends a limit by setting what it read before, so that carries the cap then."""

    cap: int


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl finds pools by their shared libraries. Ours has none, so LLVM's stands in."""

    user_api = "blas"
    internal_api = "gemmsmith"
    filename_prefixes = ("libllvmlite",)

    def get_num_threads(self) -> int:
        reading = _Reading(handle.Handle()._settings.limits.threads)
        reading.cap = handle.thread_cap()
        return reading

    def set_num_threads(self, num_threads: int) -> None:
        handle.limit_threads(num_threads.cap if isinstance(num_threads, _Reading) else num_threads)

    def get_version(self) -> str | None:
        from importlib import metadata  # slow to import

        try:
            return metadata.version("gemmsmith")
        except metadata.PackageNotFoundError:
            return None


threadpoolctl.register(_Controller)
