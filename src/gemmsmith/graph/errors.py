"""The library's own errors, and how a refusal points at the user's code."""

from __future__ import annotations

import dis
import inspect
import linecache
import operator
from collections.abc import Callable
from types import FrameType
from typing import Any


class FusionError(TypeError):
    """A function does something that cannot be compiled."""

    __module__ = "gemmsmith"
    _operation = ""  # the name in its message, if `respell` may replace that


class WorkspaceError(MemoryError):
    """No plan fits in the handle's `workspace_limit`."""

    __module__ = "gemmsmith"


AFTERWARDS = "Return its input from the fused function, and do this step outside."

_LIBRARIES = ("gemmsmith", "numpy", "scipy", "torch", "dask")


def refusal(operation: str, way_out: str = AFTERWARDS) -> FusionError:
    return FusionError(f"cannot fuse {operation}\n{_quoted(user_frame())}{way_out}")


def case_refusal(operation: str, case: str, way_out: str = AFTERWARDS) -> FusionError:
    """Refuses one use of an operation that has several spellings, such as that on complex values.

    The function that the user called then puts its own name in, with `respell`.
    """
    if symbol := _running_operator(user_frame()):
        return refusal(f"`{symbol}` {case}", way_out)
    error = refusal(f"{operation} {case}".strip(), way_out)
    error._operation = operation
    return error


def attribute_refusal(owner: type, name: str) -> FusionError:
    return refusal(f".{name}()" if callable(getattr(owner, name)) else f"the attribute .{name}")


def spelled(spelling: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that the user knows by this name."""
    try:
        return function(*args, **kwargs)
    except FusionError as error:
        respell(error, spelling)
        raise


def respell(error: FusionError, spelling: str) -> None:
    """Each function that the error passes through may call this, so the outermost name stays."""
    if error._operation:
        error.args = (str(error).replace(f"fuse {error._operation}", f"fuse {spelling}", 1),)
        error._operation = spelling


def at_least(lowest: int, value: Any, name: str) -> int | None:
    """An optional whole-number option, checked."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")
    if value < lowest:
        raise ValueError(f"{name} is {value}, but must be at least {lowest}")
    return operator.index(value)


def user_frame() -> FrameType | None:
    """The innermost frame that is neither ours nor an array library's."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def _quoted(frame: FrameType | None) -> str:
    """The line that a frame is running, as a traceback shows it."""
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, number).strip()
    return f'  File "{file}", line {number}\n' + (f"    {text}\n" if text else "")


def is_subscripting() -> bool:
    """Whether the user's code is in the middle of `x[key]` or `x[key] = y`."""
    step = _running(user_frame())
    return step is not None and (step.opname.endswith("_SUBSCR") or step.argrepr == "[]")


def _running_operator(frame: FrameType | None) -> str | None:
    """Such as `<` or `+=`, if that is what the frame is in the middle of."""
    step = _running(frame)
    return step and {"BINARY_OP": step.argrepr, "COMPARE_OP": step.argval}.get(step.opname)


def _running(frame: FrameType | None) -> dis.Instruction | None:
    steps = dis.get_instructions(frame.f_code) if frame else ()
    return next((step for step in steps if frame and step.offset == frame.f_lasti), None)
