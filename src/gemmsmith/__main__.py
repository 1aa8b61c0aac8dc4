"""`python -m gemmsmith`, which is the `gemmsmith` command."""

import sys

from gemmsmith.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
