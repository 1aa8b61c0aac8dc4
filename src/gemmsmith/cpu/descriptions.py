"""How a plan shows a CPU's kernels: in words, and as source code."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.backend.descriptions import epilogue_of, headline
from gemmsmith.backend.plans import Launch, Printer
from gemmsmith.cpu import kernels
from gemmsmith.cpu.codegen.atoms import WordAtom
from gemmsmith.cpu.launches import LaunchPlan
from gemmsmith.cpu.plan.candidates import Rejection
from gemmsmith.cpu.plan.planner import KernelPlan
from gemmsmith.jit import cache, compiler
from gemmsmith.kernel import parameters


def _source(launch: Launch, form: str) -> str:
    render = compiler.optimised_ir if form == "llvm" else compiler.assembly
    with cache.lock:
        return render(kernels.generate(parameters.lift(launch.kernel.config)[0]))


def _describe(kernel: LaunchPlan) -> tuple[str, Iterator[tuple[str, str]]]:
    if isinstance(kernel, KernelPlan):
        return headline(kernel.choice.problem), _details(kernel)
    from gemmsmith.cpu import loops

    return loops.describe(kernel)


def _details(step: KernelPlan) -> Iterator[tuple[str, str]]:
    choice, config = step.choice, step.config
    (tiling, packs_a, packs_b, *_), blocks = choice.method, config.blocks
    for prologue in step.prologues:
        yield "prologue", f"{headline(prologue)}: {'; '.join(epilogue_of(prologue))}"
    if choice.problem.terms:
        yield "tile", f"{tiling.height} x {tiling.width}: {choice.name}"
        if isinstance(atom := tiling.atom, WordAtom):
            yield "atom", f"{atom.instruction.name}, {atom.a} by {atom.b}"
        yield "blocks", f"{blocks.rows} x {blocks.b_columns}, in segments of {blocks.depth} along K"
        yield "packs", " and ".join(["A"] * any(packs_a) + ["B"] * any(packs_b)) or "nothing"
    registers = " (from registers)" if config.from_registers else ""
    yield "epilogue", "; ".join(epilogue_of(choice.problem)) + registers
    tuned = " (tuned)" if step.is_tuned else ""
    yield "threads", f"{step.threads}, over {config.grid.cells} cells{tuned}"
    yield "scratch", f"{step.scratch_bytes:,} bytes for each thread"
    for other in step.alternatives:
        if isinstance(other, Rejection):
            yield "lost", f"{other.name}: {other.reason}"
        else:
            ratio = other.cycles / choice.cycles
            yield "lost", f"{other.name}: estimated to take {ratio:.2f} times as long"


PRINTER = Printer(("llvm", "asm"), _source, _describe)
