"""Finds a module's code in memory, on disk, or by compiling it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence

from gemmsmith import platforms
from gemmsmith.ir import Module
from gemmsmith.jit import compiler, loader, store

_loaded: dict[Hashable, dict[str, int]] = {}
_texts: dict[Hashable, str] = {}

lock = threading.RLock()
"""Held while LLVM works. A fork waits for it, so that no child inherits LLVM half way through."""
platforms.register_at_fork(
    before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
)


def addresses(
    key: Hashable,
    generate: Callable[[], Module],
    exports: Sequence[str],
    python_api: Sequence[str] = (),
) -> dict[str, int]:
    """Where a module's exports are. `repr(key)` must determine the module, its machine included."""
    if (found := _loaded.get(key)) is not None:
        return found
    with lock:
        if key not in _loaded:
            description = repr(key)
            if (code := store.read(description)) is None:
                code = compiler.object_code(generate())
                store.write(description, code)
            _loaded[key] = loader.load(code, exports, python_api)
        return _loaded[key]


def assembly(key: Hashable, generate: Callable[[], Module]) -> str:
    """A module as text, which is what a GPU's driver takes."""
    with lock:
        if key not in _texts:
            description = f"assembly {key!r}"
            if (text := store.read(description)) is None:
                text = compiler.assembly(generate()).encode()
                store.write(description, text)
            _texts[key] = text.decode()
        return _texts[key]
