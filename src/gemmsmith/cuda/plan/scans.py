"""Plans a scan: its method, and the chunks that its warps take."""

from __future__ import annotations

import math

from gemmsmith.cuda.codegen.ampere.atoms import TensorAtom
from gemmsmith.cuda.codegen.scans import CARRY_BYTES, ScanConfig
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.plan.kernels import Buffers, KernelPlan, Scratch
from gemmsmith.cuda.targets import Architecture
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.scans import LONGEST_SHORT, ScanProblem

_CHUNK = 4096


def plan(problem: ScanProblem, architecture: Architecture, buffers: Buffers) -> KernelPlan:
    format, (_, _, _, method, size, _) = problem.source.format, problem.how
    is_narrow = format.name in ("float16", "bfloat16") and problem.target.format.bits <= 32
    atom = TensorAtom(format, format) if is_narrow and method != "simd" else None

    lines, chunk = math.prod(problem.shape[:-1]), _CHUNK
    has_carries = problem.length > chunk and not 0 < size <= chunk
    if 0 < size <= chunk:
        chunk -= chunk % (size * (LONGEST_SHORT if size <= LONGEST_SHORT else 1))
    chunks = -(-(problem.segments * size if size and not has_carries else problem.length) // chunk)
    carry_buffer = (
        buffers.add(Scratch(CARRY_BYTES * (lines + 1), is_zeroed=True)) if has_carries else None
    )
    sizes = Runtime(chunk), Runtime(chunks), carry_buffer
    config = ScanConfig(architecture, problem.for_any_size(), atom, *sizes)
    family = "scan on tensor cores" if atom else "scan by shuffles"
    return KernelPlan(config, family, lines * chunks, WARP)
