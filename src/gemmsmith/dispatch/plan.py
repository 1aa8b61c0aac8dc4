"""What a call runs, in words and as source code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from gemmsmith.cpu import kernels
from gemmsmith.cpu.codegen.atoms import WordAtom
from gemmsmith.cpu.launches import LaunchPlan
from gemmsmith.cpu.plan.candidates import Rejection
from gemmsmith.cpu.plan.planner import KernelPlan
from gemmsmith.cpu.scans.planner import ScanConfig
from gemmsmith.jit import cache, compiler
from gemmsmith.kernel import parameters
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.program import SCANS, Instruction, Reduction
from gemmsmith.kernel.scans import ScanProblem

Described = tuple[str, Iterable[tuple[str, str]]]
"""A kernel's headline, and labelled lines about it."""

_AXES = {"rows": "M", "depth": "K"}


class Plan:
    """The kernels of one call. Print it to see their tiles, threads and rivals.

    `name` includes the target. `workspace_bytes` is all memory beyond the inputs and results.
    """

    __module__ = "gemmsmith"

    def __init__(
        self,
        name: str,
        steps: Sequence[LaunchPlan] = (),
        workspace_bytes: int = 0,
        notes: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.workspace_bytes = workspace_bytes
        self._steps = tuple(steps)
        self._notes = tuple(notes)

    def source(self, form: Literal["llvm", "asm", "ptx"]) -> str:
        """The code of each kernel in turn, as LLVM IR or as assembly."""
        if form not in ("llvm", "asm"):
            raise ValueError(f"{self.name} has no {form!r} form; choose 'llvm' or 'asm'")
        render = compiler.optimised_ir if form == "llvm" else compiler.assembly
        with cache.lock:
            templates = (parameters.lift(step.config)[0] for step in self._steps)
            return "\n".join(render(kernels.generate(template)) for template in templates)

    def __repr__(self) -> str:
        steps = self._described()
        lines = [
            f"{self.name}: {len(steps)} kernel{'s' * (len(steps) != 1)}, "
            f"workspace {self.workspace_bytes:,} bytes",
            *self._notes,
        ]
        for number, (title, details) in enumerate(steps, 1):
            lines.append(f"kernel {number}: {title}")
            lines += [f"  {label:<9}{text}" for label, text in details]
        return "\n".join(lines)

    def _described(self) -> list[Described]:
        return [
            (headline(step.choice.problem), _details(step))
            if isinstance(step, KernelPlan)
            else (headline(step.config.problem), _scan_details(step))
            for step in self._steps
        ]


def _scan_details(step: LaunchPlan) -> Iterator[tuple[str, str]]:
    config: ScanConfig = step.config
    relay = ", whose totals are passed forward" * (config.relay is not None)
    yield "method", config.walk
    yield "chunks", f"of {config.chunk}{relay}"
    yield "threads", f"{step.threads}, over {step.cells} cells"


def headline(problem: Problem | ScanProblem) -> str:
    if isinstance(problem, ScanProblem):
        how, lines = problem.how, problem.size // problem.length
        kind = "segment totals" if how.totals else SCANS[how.exclusive + 2 * how.reverse]
        segments = (
            f"{problem.segments} ragged segments" if problem.ends else f"segments of {how.size}"
        )
        return f"{kind}, {lines} x {problem.length}, in {segments}"
    batch = f"{problem.matrices} of " if problem.matrices > 1 else ""
    size = f"{batch}{problem.rows} x {problem.columns}"
    if not problem.terms:
        return f"{'reduction' if problem.reduces else 'element-wise'}, {size}"
    products = "product" if len(problem.terms) == 1 else f"{len(problem.terms)} products"
    if any(view.windows for view in problem.operands):
        products = f"convolution as {'a ' * (len(problem.terms) == 1)}{products}"
    cut = problem.cut and f", cut along {_AXES[problem.cut.axis]} into {problem.cut.groups} groups"
    serial = f", serial split-K in {problem.slices}" * (problem.slices > 1)
    return f"{products}, {size} x {problem.depth}{cut or ''}{serial}, summed in {problem.dtype}"


def epilogue_of(problem: Problem) -> Iterator[str]:
    for part in (*problem.epilogue.along, *problem.epilogue.after):
        if isinstance(part, Reduction):
            yield f"{part.kind} along rows"
            continue
        names = [_name(step, len(problem.views)) for step in part.instructions]
        if any(names):
            yield ", ".join(filter(None, names))


def _name(step: Instruction, views: int) -> str | None:
    """None for a step that only moves values about inside the kernel."""
    match step.op:
        case "accumulate":
            return f"{step.detail[0]} down columns"
        case "total":
            return f"add {step.detail[1]} split-K slices"
        case "store":
            return "store" if step.detail < views else None
    return None if step.op in ("accumulator", "constant", "load") else step.op


def _details(step: KernelPlan) -> Iterator[tuple[str, str]]:
    choice, config = step.choice, step.config
    (tiling, packs_a, packs_b, *_), blocks = choice.method, config.blocks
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
    for rival in step.rivals:
        if isinstance(rival, Rejection):
            yield "lost", f"{rival.name}: {rival.reason}"
        else:
            ratio = rival.cycles / choice.cycles
            yield "lost", f"{rival.name}: estimated to take {ratio:.2f} times as long"
