"""From a plan to its PTX, and the words that it is launched with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda import warps
from gemmsmith.cuda.blueprint import Blueprint, KernelPlan, ScanBlueprint
from gemmsmith.cuda.main_loop import main_loop
from gemmsmith.cuda.scans import scan_loop
from gemmsmith.ir import I64, WORD, Int, Pointer, Value, gpu
from gemmsmith.jit import cache
from gemmsmith.kernel import parameters

_MOST_PARAMETERS = 4096 // WORD


class Template(NamedTuple):
    """A kernel's words are its buffers' addresses, and then the numbers for its slots.

    They are its parameters, unless it `is_listed`. Then it serves many problems, and takes a table
    and its length. Each row has the number of blocks up to that problem's last, and its words.
    """

    blueprint: Blueprint | ScanBlueprint
    buffers: int
    slots: int
    is_listed: bool


def lift(plan: KernelPlan, is_listed: bool = False) -> tuple[Template, list[int]]:
    blueprint, numbers = parameters.lift(plan.blueprint)
    buffers = plan.buffers + bool(plan.zeroed_bytes)
    is_listed = is_listed or buffers + len(numbers) > _MOST_PARAMETERS
    return Template(blueprint, buffers, len(numbers), is_listed), numbers


def ptx(template: Template) -> str:
    return cache.assembly(template, partial(generate, template))


def generate(template: Template) -> ir.Module:
    module = ir.Module(template.blueprint.target.machine)
    count = template.buffers + template.slots
    with gpu.kernel(module, 2 if template.is_listed else count) as words:
        cell = warps.block_number()
        if template.is_listed:
            cell, words = _from_table(gpu.in_global(words[0]), words[1], count, cell)
        plan = parameters.bind(
            template.blueprint, lambda slot: words[template.buffers + slot.index]
        )
        if isinstance(plan, Blueprint):
            main_loop(plan, _buffers(words), cell)
        else:
            scan_loop(plan, _buffers(words), cell)
    return module


def _buffers(words: Sequence[Value]) -> Callable[[Int], Pointer]:
    def buffer(number: Int) -> Pointer:
        assert isinstance(number, int)
        return gpu.in_global(words[number])

    return buffer


def _from_table(table: Pointer, rows: Value, count: int, block: Value) -> tuple[Value, list[Value]]:
    """A block's number within its own problem, and that problem's words."""

    def row(number: Value) -> Pointer:
        return table + number * ((1 + count) * WORD)

    number = ir.first_where(rows, lambda i: row(i).load(I64) > block)
    before = ir.select(number == 0, 0, row(ir.greater(number - 1, 0)).load(I64))
    return block - before, [(row(number) + (1 + i) * WORD).load(I64) for i in range(count)]
