"""What the CUDA back end supports."""

from __future__ import annotations

from gemmsmith.backend.support import Support
from gemmsmith.cuda.codegen import sinks
from gemmsmith.graph.states import REDUCTIONS

_OUTSIDE = "Return its input from the fused function and do this step outside, or use the CPU."

SUPPORT = Support(
    "CUDA",
    lacks={
        **dict.fromkeys(("C library", "complex exp", "blocks", "indices", "divisors"), _OUTSIDE),
        **{kind: _OUTSIDE for kind in REDUCTIONS if kind not in sinks.REDUCTIONS},
        "wide triangles": 'Tensor cores would round its values. Use method="auto".',
    },
    remarks={
        "products": "On [tensor cores](cuda.md#instructions), for narrow types and TF32",
        "quantized": "Copied to the GPU at each call, and multiplied without tensor cores",
    },
)
