"""What the CUDA back end supports."""

from __future__ import annotations

from gemmsmith.backend.support import Support

SUPPORT = Support(
    "CUDA",
    lacks={
        "wide triangles": 'Tensor cores would round its values. Use method="auto".',
    },
    remarks={
        "products": "On [tensor cores](cuda.md#instructions), for narrow types, TF32 and float64",
        "indices": "Not checked: one that is out of bounds takes the nearest that is not",
        "divisors": "Not checked: a divisor of zero gives zero",
        "quantized": "Multiplied without tensor cores",
    },
)
