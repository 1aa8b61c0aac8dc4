"""Lets `threadpoolctl.threadpool_limits` cap our threads, as it does a BLAS's."""

from __future__ import annotations

import threadpoolctl

from gemmsmith.api import handle


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl finds pools by their shared libraries. Ours has none, so LLVM's stands in."""

    user_api = "blas"
    internal_api = "gemmsmith"
    filename_prefixes = ("libllvmlite",)

    def get_num_threads(self) -> int:
        return handle.Handle()._settings.threads

    def set_num_threads(self, num_threads: int) -> None:
        handle.limit_threads(num_threads)

    def get_version(self) -> str | None:
        from importlib import metadata  # slow to import

        try:
            return metadata.version("gemmsmith")
        except metadata.PackageNotFoundError:
            return None


threadpoolctl.register(_Controller)
