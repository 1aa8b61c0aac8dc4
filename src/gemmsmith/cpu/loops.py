"""Scans, chains and scatters, which have loops of their own. Most programs never import them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gemmsmith.backend import chains
from gemmsmith.backend.descriptions import headline
from gemmsmith.cpu import scatters
from gemmsmith.cpu.chains import planner as chain_planner
from gemmsmith.cpu.chains.planner import ChainConfig
from gemmsmith.cpu.launches import LaunchPlan
from gemmsmith.cpu.scans import planner as scan_planner
from gemmsmith.cpu.scans.planner import ScanConfig
from gemmsmith.cpu.targets import Target
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.scatters import IndexProblem


def plan(
    problem: ScanProblem | ChainProblem | IndexProblem,
    target: Target,
    threads: int,
    room: int | None,
) -> LaunchPlan:
    if isinstance(problem, ScanProblem):
        return scan_planner.plan(problem, target, threads)
    if isinstance(problem, ChainProblem):
        return chain_planner.plan(problem, target, threads, room)
    return scatters.plan(problem, target, threads)


def loop_for(template: object) -> Callable[..., None]:
    if isinstance(template, ScanConfig):
        from gemmsmith.cpu.scans.loop import scan_loop

        return scan_loop
    if isinstance(template, ChainConfig):
        from gemmsmith.cpu.chains.loop import chain_loop

        return chain_loop
    return scatters.index_loop


def describe(kernel: LaunchPlan) -> tuple[str, Iterator[tuple[str, str]]]:
    if isinstance(kernel.config, ChainConfig):
        return chains.headline(kernel.config.problem), _chain_details(kernel)
    if isinstance(kernel.config, scatters.IndexConfig):
        return scatters.describe(kernel)
    return headline(kernel.config.problem), _scan_details(kernel)


def _chain_details(step: LaunchPlan) -> Iterator[tuple[str, str]]:
    problem, lanes = step.config.problem, "rows" if step.config.has_rows_in_lanes else "keys"
    yield "tile", f"{problem.tile_rows} x {problem.tile_keys}, with the {lanes} along the vectors"
    yield from chains.details(problem)
    yield "threads", f"{step.threads}, over {step.cells} cells"
    yield "scratch", f"{step.scratch_bytes:,} bytes for each thread"


def _scan_details(step: LaunchPlan) -> Iterator[tuple[str, str]]:
    config: ScanConfig = step.config
    relay = ", whose totals are passed forward" * (config.carry_buffer is not None)
    yield "method", config.method
    yield "chunks", f"of {config.chunk}{relay}"
    yield "threads", f"{step.threads}, over {step.cells} cells"
