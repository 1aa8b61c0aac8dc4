"""Kernels that return at once, on a value that the host could not see without waiting."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.ampere.config import AmpereConfig
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.codegen.states import Output
from gemmsmith.graph.dtypes import FLOAT32, FLOAT64
from gemmsmith.ir import Value, gpu
from gemmsmith.kernel.matrices import is_fixed
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View


def exit_if_idle(config: AmpereConfig | HopperConfig, words: Sequence[Value]) -> None:
    """If its guard is false, or it scales an array in place by one, as ends a loss's gradient."""

    def exit_if_equal(view: View, number: int) -> None:
        if config.architecture.overlaps_launches:
            warps.follow_previous_kernel()
        matrix = view.matrix(Output(config.problem, config.accesses, words, ()).buffer, ())
        value = matrix.read(view.format.carried, 0, 0)
        gpu.instruction("exit", guard=value == ir.constant(number, value.type))

    if config.problem.guard:
        exit_if_equal(config.problem.guard, 0)
    elif (found := _as_scaling(config.problem)) and "by value" not in config.accesses:
        source, factor, target = found
        ends = ((words[x.buffer] + x.offset, *x.strides) for x in (source, target))
        agree = (ir.as_value(x) == y for x, y in zip(*ends, strict=True))
        is_one_number = (ir.as_value(factor.row_stride) == 0) | (config.problem.rows == 1)
        with ir.when(reduce(operator.and_, agree, is_one_number)):
            exit_if_equal(factor, 1)


def _as_scaling(problem: Problem) -> tuple[View, View, View] | None:
    """The source, the factor and the target, if it only multiplies a matrix's rows by numbers."""
    steps, views = problem.epilogue.instructions, problem.views
    ops = [x.op for x in steps if x.op not in ("cast", "round")]
    if ops != ["load", "load", "multiply", "store"] or problem.reduces or len(problem.shape) > 2:
        return None
    if problem.terms or problem.cut or any(len(x.parts) > 1 or x.is_ruler for x in views):
        return None
    source, factor, target = (views[x.detail] for x in steps if x.op in ("load", "store"))
    if is_fixed(source.column_stride, 0):
        source, factor = factor, source
    dtype = steps[-1].dtype
    lossless = {dtype, FLOAT64, FLOAT64 if dtype == FLOAT64 else FLOAT32}
    keeps_bits = all(x.dtype in lossless for x in steps if x.op != "load")
    is_alike = source.format is target.format and factor.format.carried.is_float
    is_scaling = keeps_bits and is_alike and is_fixed(factor.column_stride, 0)
    return (source, factor, target) if is_scaling else None
