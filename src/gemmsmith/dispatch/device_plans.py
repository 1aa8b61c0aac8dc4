"""What a call runs on a GPU, in words and as source code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from gemmsmith.cuda.codegen import kernels
from gemmsmith.cuda.codegen.ampere.config import AmpereConfig
from gemmsmith.cuda.codegen.hopper import wgmma
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.plan.calls import CallPlan
from gemmsmith.cuda.plan.kernels import KernelPlan
from gemmsmith.dispatch.plan import Described, Plan, epilogue_of, headline
from gemmsmith.jit import cache, compiler

_Details = Iterator[tuple[str, str]]


class DevicePlan(Plan):
    def __init__(self, function: str, call: CallPlan, notes: Sequence[str] = ()) -> None:
        super().__init__(f"{function} on {call.target.name}", (), call.workspace_bytes, notes)
        self._function, self.call = function, call
        self.kernels = tuple(kernel for kernel, _ in call.kernels)

    def with_note(self, note: str) -> DevicePlan:
        return DevicePlan(self._function, self.call, [note])

    def source(self, form: Literal["llvm", "asm", "ptx"]) -> str:
        """The code of each kernel in turn, as LLVM IR or as PTX. Each is a module of its own."""
        if form not in ("llvm", "ptx"):
            raise ValueError(f"{self.name} has no {form!r} form; choose 'llvm' or 'ptx'")
        templates = [placed.lifted()[0] for placed in self.call.kernels]
        if form == "ptx":
            return "\n".join(map(kernels.ptx, templates))
        with cache.lock:
            return "\n".join(compiler.optimised_ir(kernels.generate(x)) for x in templates)

    def _described(self) -> list[Described]:
        return [(headline(kernel.config.problem), _details(kernel)) for kernel in self.kernels]


def _details(kernel: KernelPlan) -> _Details:
    config = kernel.config
    if isinstance(config, HopperConfig):
        yield from _of_hopper(config, kernel)
    elif isinstance(config, AmpereConfig):
        yield from _of_ampere(config)
    else:
        yield "method", kernel.family
    if isinstance(config, HopperConfig | AmpereConfig):
        yield "epilogue", "; ".join(epilogue_of(config.problem))
        yield "arrays", ", ".join(config.accesses)
    yield "blocks", f"{kernel.blocks}, of {kernel.threads} threads"
    for name, ratio in kernel.rivals:
        yield "lost", f"{name}: estimated to take {ratio:.2f} times as long"


def _of_hopper(config: HopperConfig, kernel: KernelPlan) -> _Details:
    tiling = config.tiling
    remarks = ", operands swapped" * config.is_transposed + " (tuned)" * kernel.is_tuned
    yield "tile", f"{tiling.rows} x {tiling.columns}, {tiling.schedule}{remarks}"
    for atom in dict.fromkeys(map(wgmma.name, config.passes)):
        yield "atom", f"{atom}, over {config.shared.stages} stages filled by TMA"
    fallback = "1 x 1" if kernel.fallback else "none"
    yield "cluster", "{} x {} preferred; fallback {}".format(*tiling.cluster, fallback)
    if depth := config.walk.slice_depth:
        yield "split-K", f"{config.problem.shape[0]} slices of {depth}"


def _of_ampere(config: AmpereConfig) -> _Details:
    tile = config.tile
    each = f"{tile.warp.rows * tile.repeats} x {tile.warp.columns}"
    yield "tile", f"{tile.rows} x {tile.columns}, and {each} for each warp"
    for atom, *loadings in dict.fromkeys(config.terms):
        yield "atom", f"{atom.name}, over {config.stages} stages"
        for side, (_, format, vector, strategy, mechanism) in zip("AB", loadings, strict=True):
            yield f"loads {side}", f"{mechanism}, {strategy}, {vector * format.itemsize} bytes"
