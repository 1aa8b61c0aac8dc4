"""Links object code into this process."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import binding as llvm

from gemmsmith import platforms

_serial_numbers = itertools.count()


@cache
def _linker() -> Any:
    """JITLink where there is one, because it puts all of an object's sections in one mapping.

    Code reaches its constants by offsets of 32 bits or so. llvmlite's default linker maps each
    section by itself, and aborts the process if they land further apart than that.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return immortal(llvm.create_lljit_compiler(use_jit_link=platforms.HAS_JITLINK))


def load(code: bytes, exports: Sequence[str], imports: Sequence[str] = ()) -> dict[str, int]:
    """The addresses of `exports`. The code may call the C library and Python's `imports`."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in imports:
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        library.import_symbol(name, address)
    for name in exports:
        library.export_symbol(name)
    linked = immortal(library.link(_linker(), f"gemmsmith.{next(_serial_numbers)}"))
    return {name: linked[name] for name in exports}


def immortal(thing: Any) -> Any:
    """Keep an object past the interpreter's shutdown, when native threads may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def python_api(name: str, result: Any, *parameters: Any) -> Any:
    """A prototype of our own: those on `ctypes.pythonapi` are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))
