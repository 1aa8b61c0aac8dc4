"""What a back end supports, as data."""

from __future__ import annotations

from typing import NamedTuple


class Support(NamedTuple):
    name: str
