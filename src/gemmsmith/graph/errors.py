"""The library's own errors, and how a refusal points at the user's code."""

from __future__ import annotations

import inspect
import linecache
import operator
from typing import Any


class FusionError(TypeError):
    """A function does something that cannot be compiled."""

    __module__ = "gemmsmith"


class WorkspaceError(MemoryError):
    """No plan fits in the handle's `workspace_limit`."""

    __module__ = "gemmsmith"


AFTERWARDS = "Return its input from the fused function, and do this step outside."


def refusal(operation: str, way_out: str = AFTERWARDS) -> FusionError:
    return FusionError(f"cannot fuse {operation}\n{_user_line()}{way_out}")


def at_least(lowest: int, value: Any, name: str) -> int | None:
    """An optional whole-number option, checked."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")
    if value < lowest:
        raise ValueError(f"{name} is {value}, but must be at least {lowest}")
    return operator.index(value)


def _user_line() -> str:
    """The innermost line on the stack that is neither ours nor NumPy's."""
    frame = inspect.currentframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("gemmsmith", "numpy"):
            file, number = frame.f_code.co_filename, frame.f_lineno
            text = linecache.getline(file, number).strip()
            return f'  File "{file}", line {number}\n' + (f"    {text}\n" if text else "")
        frame = frame.f_back
    return ""
