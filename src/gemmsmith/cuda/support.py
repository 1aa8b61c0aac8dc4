"""What the CUDA back end supports."""

from __future__ import annotations

from gemmsmith.backend.support import Support

SUPPORT = Support(
    "CUDA",
    lacks={},
    remarks={
        "indices": "Yes, unchecked: an index out of range takes the nearer end",
        "divisors": "Yes, unchecked: a divisor of zero gives zero",
    },
)
