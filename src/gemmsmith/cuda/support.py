"""What the CUDA back end supports."""

from __future__ import annotations

from gemmsmith.backend.support import Support

SUPPORT = Support(
    "CUDA",
    lacks={},
    remarks={
        "tcgen05": "On `sm_100`: [simulated only](blackwell.md)",
        "indices": "Yes, unchecked: an index out of range takes the nearer end",
        "scatters": "Yes, unchecked: an index out of range is left out",
        "divisors": "Yes, unchecked: a divisor of zero gives zero",
    },
)
