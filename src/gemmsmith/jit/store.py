"""Object code on disk. The cache only ever saves time: any fault in it counts as a miss."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs

from gemmsmith import platforms

SIZE_LIMIT = 128 << 20
_SUFFIX = ".kernel"
_DIGEST_SIZE = hashlib.sha256().digest_size

_written_since_eviction: dict[Path, int] = {}


def folder() -> Path | None:
    """Where the cache is. An empty GEMMSMITH_CACHE_DIR turns it off."""
    chosen = os.environ.get("GEMMSMITH_CACHE_DIR")
    if chosen is None:
        return platformdirs.user_cache_path("gemmsmith")
    return Path(os.path.expanduser(chosen)) if chosen else None


def read(description: str) -> bytes | None:
    """The code that was stored for this description, if it is whole and only we could write it."""
    if (path := _path(description)) is None:
        return None
    try:
        with open(path, "rb", opener=platforms.open_without_blocking) as file:
            if not platforms.is_private_file(path, os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    checksum, code = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
    if checksum != _checksum(path, code):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return code


def write(description: str, code: bytes) -> None:
    if (path := _path(description)) is None:
        return
    draft = path.with_stem(f"draft-{os.getpid()}-{threading.get_ident()}-{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(path, code) + code)
        draft.replace(path)
        if _is_due_for_eviction(path.parent, len(code)):
            _evict(path.parent)
    except OSError:
        with suppress(OSError):
            draft.unlink()


def clear() -> int:
    """Remove this user's entries and drafts, and count them. The folder may hold other things."""
    root, removed = folder(), 0
    if root is None or not root.is_dir():
        return 0
    for path in root.iterdir():
        if path.suffix == _SUFFIX and re.fullmatch(r"[0-9a-f]{64}|draft-\d+-\d+-\w{8}", path.stem):
            with suppress(FileNotFoundError):  # another process may be evicting
                if platforms.is_own_file(path, path.lstat()):
                    path.unlink()
                    removed += 1
    return removed


def _path(description: str) -> Path | None:
    root = folder()
    name = hashlib.sha256(_generator_version() + description.encode()).hexdigest()
    return root / (name + _SUFFIX) if root else None


@cache
def _generator_version() -> bytes:
    """Changes whenever the same description could give different code."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {sys.implementation.cache_tag}".encode())
    package = Path(__file__).parents[1]
    sources = sorted(map(str, package.rglob("*.py"))) or sorted(map(str, package.rglob("*.pyc")))
    for source in sources:
        with open(source, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.digest() if sources else os.urandom(_DIGEST_SIZE)


def _checksum(path: Path, code: bytes) -> bytes:
    """Covers the name too, so that one entry cannot stand in for another."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _is_due_for_eviction(root: Path, size: int) -> bool:
    """At a process's first write, and then seldom: listing a full cache takes tens of ms."""
    written = _written_since_eviction.get(root, SIZE_LIMIT) + size
    is_due = written > SIZE_LIMIT // 64
    _written_since_eviction[root] = 0 if is_due else written
    return is_due


def _evict(root: Path) -> None:
    """Remove the least recently used entries beyond the size limit."""
    entries = []
    for entry in os.scandir(root):
        with suppress(OSError):  # another process may be evicting too
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > SIZE_LIMIT:
            with suppress(OSError):
                os.unlink(path)
