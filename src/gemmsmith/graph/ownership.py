"""Tells the real arrays that a function made from those that it found, by how long they live."""

from __future__ import annotations

import ctypes
import gc
import inspect
import weakref
from types import FrameType
from typing import Any

import numpy as np

from gemmsmith.graph.errors import FusionError, user_frame


class Claims:
    """The real arrays that a trace has taken for the function's own, each with a refusal."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[weakref.ref[Any], FusionError]] = {}
        self._replaced: dict[weakref.ref[Any], FusionError] = {}

    def read(self, array: np.ndarray[Any, Any], refusal: FusionError) -> None:
        """Its values are now part of the graph. It must not outlive the function."""
        while isinstance(array.base, np.ndarray):
            array = array.base
        if array.base is not None:
            raise refusal
        self._read[id(array)] = weakref.ref(array), refusal

    def replace(self, array: np.ndarray[Any, Any], traced: object, refusal: FusionError) -> None:
        """Have each variable that holds the array hold `traced`, as an update in place would.

        If anything else refers to it, stale values could be read. So it must be freed by the very
        instruction that updates it.
        """
        if array.base is not None or not (frames := _frames_in_trace()):
            raise refusal
        for frame in frames:
            _rebind(frame, array, traced)
        place = id(frames[0]), frames[0].f_lasti

        def on_release(reference: weakref.ref[Any]) -> None:
            if (now := user_frame()) and (id(now), now.f_lasti) == place:
                del self._replaced[reference]

        self._replaced[_Identity(array, on_release)] = refusal

    def check(self) -> None:
        """Call this when the function has returned."""
        for refusal in self._replaced.values():
            raise refusal
        for reference, refusal in self._read.values():
            if reference() is not None and (gc.collect(), reference())[1] is not None:
                raise refusal
        self._read.clear()


class _Identity(weakref.ref[Any]):
    """An array has no hash of its own."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _frames_in_trace() -> list[FrameType]:
    """The user's, outwards, if the library's own code called them."""
    frames, frame = [], user_frame()
    while frame and not str(frame.f_globals.get("__name__")).startswith("gemmsmith."):
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def _rebind(frame: FrameType, old: object, new: object) -> None:
    """As a debugger does it. Variables of an enclosing function are not the function's own."""
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables, outer = frame.f_locals, frame.f_code.co_freevars
        variables.update({x: new for x in variables if variables[x] is old and x not in outer})
        if type(variables) is dict:  # before Python 3.13 it is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
