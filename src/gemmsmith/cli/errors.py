"""How a command reports trouble."""

import sys


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line, with no traceback."""


def complain(message: str) -> None:
    print("gemmsmith:", *message.splitlines(), file=sys.stderr)
