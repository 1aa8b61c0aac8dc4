"""What a call runs, on any back end: its kernels, their buffers and its workspace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from gemmsmith.backend.requests import Limits, Request
from gemmsmith.backend.workspace import Allocation, Workspace
from gemmsmith.graph.errors import WorkspaceError
from gemmsmith.kernel.layout import Layout
from gemmsmith.schedule.steps import Schedule


class Launch(NamedTuple):
    """A back end's own plan for one kernel, with the call's number for each of its buffers."""

    kernel: Any
    buffers: tuple[int, ...]


class StepPlan(NamedTuple):
    """The kernels for one step of a schedule. Their `scratch` follows the step's own buffers."""

    kernels: Sequence[Any]
    scratch: Sequence[tuple[int, bool]] = ()  # each one's bytes, and whether it must start as zeros


class Printer(NamedTuple):
    """How a back end shows its kernels."""

    forms: tuple[str, ...]
    source: Callable[[Launch, str], str]
    describe: Callable[[Any], tuple[str, Iterable[tuple[str, str]]]]  # a title, and labelled lines


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The kernels of one call. Print it to see their tiles, threads and the candidates that lost.

    `name` includes the target. `workspace_bytes` is all memory beyond the inputs and results.
    """

    __module__ = "gemmsmith"

    function: str
    target: str
    printer: Printer
    schedule: Schedule | None  # a list of calls has none
    arrays: int  # buffers are numbered: the inputs and results, and then the workspace's
    rounds: Sequence[Sequence[Launch]]  # those of one round are independent
    workspace: Workspace = Workspace()  # noqa: RUF009
    copied_bytes: int = 0  # unpacked inputs, and results on their way to `out`
    threads: int = 1  # the most that a launch uses on the host
    thread_bytes: int = 0  # their scratch, which belongs to the stream
    by_value: frozenset[int] = frozenset()  # the inputs whose bits are passed, and no address
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        request: Request,
        target: str,
        printer: Printer,
        schedule: Schedule,
        steps: Sequence[StepPlan],
        alignment: int,
    ) -> Plan:
        arrays = len(request.inputs) + len(request.results)
        last_use = {buffer: i for i, step in enumerate(schedule.steps) for buffer in step.buffers}
        allocations = [Allocation(0)] * schedule.temporaries
        rounds = []
        for i, (step, (kernels, scratch)) in enumerate(zip(schedule.steps, steps, strict=True)):
            for buffer, new in step.created.items():
                allocation = Allocation(new.nbytes, i, last_use[buffer], new.contents)
                allocations[buffer - arrays] = allocation
            first = arrays + len(allocations)
            allocations += [Allocation(size, i, i, None, is_zeroed) for size, is_zeroed in scratch]
            buffers = (*step.buffers, *range(first, arrays + len(allocations)))
            rounds += [(Launch(kernel, buffers),) for kernel in kernels]

        unpacked = [request.inputs[buffer] for buffer in sorted(schedule.unpacked)]
        copies = [*unpacked, *(request.results if request.is_staged else ())]
        notes = [f"first: unpack {_packed(x)}, which is not only a right operand" for x in unpacked]
        if request.is_staged:
            notes.append("last: copy to `out`, which cannot safely be written any sooner")
        return cls(
            request.name,
            target,
            printer,
            schedule,
            arrays,
            rounds,
            Workspace.of(allocations, alignment),
            sum(math.prod(x.shape) * x.dtype.itemsize for x in copies),
            notes=tuple(notes),
        )

    @classmethod
    def combined(cls, function: str, plans: Sequence[Plan]) -> Plan:
        """These plans, advancing in step. Their inputs and results follow one another."""
        arrays = sum(plan.arrays for plan in plans)
        first, later, members = 0, arrays, []
        for plan in plans:
            inner = len(plan.workspace.offsets)
            numbers = [*range(first, first + plan.arrays), *range(later, later + inner)]
            first, later = first + plan.arrays, later + inner
            members.append(
                [Launch(x, tuple([numbers[i] for i in own])) for ((x, own),) in plan.rounds]
            )
        return cls(
            function,
            plans[0].target,
            plans[0].printer,
            None,
            arrays,
            [[launch for launch in launches if launch] for launches in zip_longest(*members)],
            Workspace.joined([plan.workspace for plan in plans]),
            sum(plan.copied_bytes for plan in plans),
            notes=(f"{len(plans)} groups share each launch; equal ones are shown once",),
        )

    @property
    def name(self) -> str:
        return f"{self.function} on {self.target}"

    @property
    def workspace_bytes(self) -> int:
        return self.workspace.nbytes + self.copied_bytes + self.thread_bytes

    @property
    def launches(self) -> list[Launch]:
        """One for each distinct kernel. Checks that run on the host are left out."""
        found = {id(x.kernel): x for launches in self.rounds for x in launches}
        return [launch for launch in found.values() if hasattr(launch.kernel, "config")]

    def within(self, limits: Limits) -> Plan:
        """This plan, if its workspace is within the limit."""
        if limits.workspace is not None and self.workspace_bytes > limits.workspace:
            raise WorkspaceError(
                f"{self.function} needs {self.workspace_bytes} bytes of workspace, "
                f"but the handle's workspace_limit is {limits.workspace}"
            )
        return self

    def with_note(self, note: str) -> Plan:
        return replace(self, notes=(*self.notes, note))

    def source(self, form: Literal["llvm", "asm", "ptx"]) -> str:
        """The code of each kernel in turn: "llvm", and "asm" for a CPU or "ptx" for a GPU."""
        if form not in self.printer.forms:
            choices = " or ".join(map(repr, self.printer.forms))
            raise ValueError(f"{self.name} has no {form!r} form; choose {choices}")
        return "\n".join(self.printer.source(launch, form) for launch in self.launches)

    def __repr__(self) -> str:
        launches = self.launches
        count = f"{len(launches)} kernel{'s' * (len(launches) != 1)}"
        lines = [f"{self.name}: {count}, workspace {self.workspace_bytes:,} bytes", *self.notes]
        for number, (kernel, _) in enumerate(launches, 1):
            title, details = self.printer.describe(kernel)
            lines.append(f"kernel {number}: {title}")
            lines += [f"  {label:<9}{text}" for label, text in details]
        return "\n".join(lines)


def _packed(layout: Layout) -> str:
    return f"Packed(shape={layout.shape}, dtype={layout.dtype})"
