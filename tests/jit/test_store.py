import errno
import os
import stat

import pytest

from gemmsmith.jit import store

CODE = bytes(range(256)) * 4


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def entry(folder):
    store.write("kernel", CODE)
    assert store.read("kernel") == CODE
    (path,) = folder.iterdir()
    return path


@pytest.mark.parametrize("length", [0, 10, 32, 500, -1])
def test_a_truncated_entry_is_a_miss(entry, length):
    entry.write_bytes(entry.read_bytes()[:length])
    assert store.read("kernel") is None


@pytest.mark.parametrize("position", [0, 40, -1])
def test_a_flipped_bit_is_a_miss(entry, position):
    damaged = bytearray(entry.read_bytes())
    damaged[position] ^= 1
    entry.write_bytes(damaged)
    assert store.read("kernel") is None


def test_one_entry_cannot_stand_in_for_another(entry, folder):
    store.write("other", b"other code")
    (other,) = set(folder.iterdir()) - {entry}
    other.replace(entry)
    assert store.read("kernel") is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("nowhere", path)])
def test_something_else_in_an_entrys_place_is_a_miss(entry, folder, make):
    entry.unlink()
    make(entry)
    assert store.read("kernel") is None
    store.write("kernel", CODE)
    assert list(folder.iterdir()) == [entry]


def test_entries_are_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        store.write("kernel", CODE)
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_an_entry_that_others_can_write_is_a_miss(entry, mode):
    entry.chmod(mode)
    assert store.read("kernel") is None


def test_another_users_entry_is_a_miss(entry, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert store.read("kernel") is None


def test_a_read_only_cache_still_serves(entry, folder, monkeypatch):
    """The refusals are simulated, since permissions do not stop root."""
    real_open = os.open

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_to_read(path, flags, *others):
        return refuse() if flags & os.O_CREAT else real_open(path, flags, *others)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_to_read)
        patch.setattr(os, "utime", refuse)
        store.write("other", CODE)
        assert (store.read("kernel"), store.read("other")) == (CODE, None)
    assert list(folder.iterdir()) == [entry]


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(store, "SIZE_LIMIT", int(3.5 * len(CODE)))
    for name in "abc":
        store.write(name, CODE)
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 100))
    (folder / "notes.txt").write_bytes(10 * CODE)
    store.read("a")
    store.write("d", CODE)
    assert [name for name in "abcd" if store.read(name)] == ["a", "c", "d"]
    assert (folder / "notes.txt").exists()


def test_many_small_entries_stay_near_the_limit(folder, monkeypatch):
    monkeypatch.setattr(store, "SIZE_LIMIT", 200 * len(CODE))
    for number in range(300):
        store.write(str(number), CODE)
        assert sum(path.stat().st_size for path in folder.iterdir()) < 1.05 * store.SIZE_LIMIT
