"""Chooses the command, and turns whatever stops it into one line and an exit status."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from gemmsmith import platforms
from gemmsmith.cli import info, machine, profile
from gemmsmith.cli.errors import CommandError, complain
from gemmsmith.jit import store

_CANNOT_RUN = 2
_SIGNALLED = 128  # shells add the signal's number


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise CommandError(message.removeprefix("argument "))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = _parse(arguments)
        status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return _SIGNALLED + platforms.SIGPIPE
    except (CommandError, MemoryError, OSError) as error:
        complain(str(error) or "out of memory")
        return _CANNOT_RUN
    return status


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    # Which flags `profile` takes depends on the operation, so that one is read first.
    preview = _Parser(add_help=False)
    profile.add_operation_flag(preview)
    operation = preview.parse_known_args(arguments)[0].operation

    parser = _Parser(prog="gemmsmith", description="Profile and inspect gemmsmith's kernels.")
    version = f"gemmsmith {machine.version('gemmsmith')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True)

    profiling = commands.add_parser("profile", help="verify and time a sweep of problems")
    profile.add_flags(profiling, operation)
    profiling.set_defaults(run=profile.run)

    commands.add_parser("info", help="show the CPU, threads and cache").set_defaults(run=info.run)

    cache = commands.add_parser("cache", help="manage the disk cache").add_subparsers(required=True)
    cache.add_parser("clear", help="remove the compiled kernels").set_defaults(run=_clear_cache)
    return parser.parse_args(arguments)


def _clear_cache(options: argparse.Namespace) -> int:
    if (folder := store.folder()) is None:
        print("The cache is off, because GEMMSMITH_CACHE_DIR is empty.")
    else:
        count = store.clear()
        print(f"Removed {count} kernel{'s' * (count != 1)} from {folder}.")
    return 0
