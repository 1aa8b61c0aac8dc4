"""The contract between dispatch and a back end: a request, its plan, and an executable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.backend.plans import Plan
from gemmsmith.backend.requests import Limits, Request
from gemmsmith.backend.support import Support
from gemmsmith.graph.dtypes import DType

Race = Callable[[Sequence[Plan]], int]
"""Times some plans, and gives the position of the winner. The first wins a close race."""


class Executable(ABC):
    """A plan's kernels, compiled and loaded. Any thread may launch it, on any stream."""

    workspace_bytes: int

    @abstractmethod
    def launch(self, buffers: Sequence[Any], workspace: Any, stream: Any) -> Plan:
        """Run the kernels on the inputs and then the results, and give the plan that ran.

        Buffers and the workspace belong to the caller. Each is an address, or on the host an
        array. On a GPU this neither waits for the device nor reads from it.
        """

    def entry_point(self) -> tuple[Callable[..., bool], Any] | None:
        """For a plan of one kernel on the host: a native function, and its first argument."""
        return None


class Backend(ABC):
    """A way to run graphs, bound to one target such as AVX2 or sm_90."""

    support: Support

    takes_addresses = True
    """Whether its executables take a buffer's address in place of the array."""

    saves_products = False
    """Whether a forward pass should keep deep products, or the backward pass repeat them."""

    def panel_width(self, dtype: DType) -> int:
        """The width of the panels of a packed operand, or 0 if its kernels read none."""
        return 0

    @abstractmethod
    def plan(self, request: Request) -> Plan:
        """Schedule the graph and choose each kernel's configuration. Nothing runs."""

    def combine(self, name: str, plans: Sequence[Plan], limits: Limits) -> Plan:
        """One plan for a list of calls, whose kernels share their launches."""
        return Plan.combined(name, plans).within(limits)

    @abstractmethod
    def compile(self, plan: Plan) -> Executable: ...

    def verify(self, plan: Plan, stream: Any) -> bool:
        """Try kernels that are new to this hardware. False if that has to wait for a later call."""
        return True

    def tune(self, request: Request, race: Race) -> None:
        """Race plans that give the same bits, and remember the winner for `plan`."""
        return

    def seconds(self, launch: Callable[[], object], stream: Any) -> float:
        """One sample of the time that a launch takes, for `tune`."""
        raise NotImplementedError
