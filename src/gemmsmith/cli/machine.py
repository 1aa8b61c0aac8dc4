"""The settings and the versions that figures are measured with."""

from __future__ import annotations

from importlib import metadata

from gemmsmith.cli.errors import CommandError
from gemmsmith.cpu import hardware, targets


def check_environment() -> None:
    try:
        targets.host()
        hardware.default_threads()
    except ValueError as error:
        raise CommandError(error) from error


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"
