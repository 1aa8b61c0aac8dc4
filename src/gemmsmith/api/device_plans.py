"""What a call runs on a GPU, in words and as source code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from gemmsmith.api.plan import Described, Plan, epilogue_of, headline
from gemmsmith.cuda import kernels
from gemmsmith.cuda.blueprint import WARP_COLUMNS, Blueprint, KernelPlan
from gemmsmith.jit import cache, compiler


class DevicePlan(Plan):
    def __init__(
        self,
        name: str,
        steps: Sequence[KernelPlan],
        workspace_bytes: int,
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(name, (), workspace_bytes, notes)
        self.kernels = tuple(steps)

    def with_note(self, note: str) -> DevicePlan:
        return DevicePlan(self.name, self.kernels, self.workspace_bytes, [note])

    def source(self, form: Literal["llvm", "asm", "ptx"]) -> str:
        """The code of each kernel in turn, as LLVM IR or as PTX. Each is a module of its own."""
        if form not in ("llvm", "ptx"):
            raise ValueError(f"{self.name} has no {form!r} form; choose 'llvm' or 'ptx'")
        templates = [kernels.lift(kernel)[0] for kernel in self.kernels]
        if form == "ptx":
            return "\n".join(map(kernels.ptx, templates))
        with cache.lock:
            return "\n".join(compiler.optimised_ir(kernels.generate(x)) for x in templates)

    def _described(self) -> list[Described]:
        return [(headline(kernel.blueprint.problem), _details(kernel)) for kernel in self.kernels]


def _details(kernel: KernelPlan) -> Iterator[tuple[str, str]]:
    blueprint = kernel.blueprint
    if isinstance(blueprint, Blueprint):
        rows, columns, warp_rows = blueprint.tiles
        warp = f", and {warp_rows} x {WARP_COLUMNS} for each warp" * bool(warp_rows)
        yield "tile", f"{rows} x {columns}{warp}"
        for atom, *loadings in dict.fromkeys(blueprint.terms):
            yield "atom", f"{atom.name}, over {blueprint.stages} stages"
            for side, (_, format, vector, strategy, mechanism) in zip("AB", loadings, strict=True):
                yield f"loads {side}", f"{mechanism}, {strategy}, {vector * format.itemsize} bytes"
        yield "epilogue", "; ".join(epilogue_of(blueprint.problem))
    else:
        yield "method", kernel.family
    yield "blocks", f"{kernel.blocks}, of {kernel.threads} threads"
