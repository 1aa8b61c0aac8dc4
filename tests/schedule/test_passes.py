"""Each pass by itself, on a small graph. No kernel is compiled."""

from dataclasses import replace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu.plan.policy import fusion_policy
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import in_order, value_of
from gemmsmith.graph.trace import trace
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import ReductionSplits
from gemmsmith.schedule.complex_planes import lower_complex
from gemmsmith.schedule.fusion.group import FusionRules
from gemmsmith.schedule.fusion.kernels import fuse_into_kernels
from gemmsmith.schedule.implicit_gemm import lower_convolutions
from gemmsmith.schedule.operand_casts import drop_operand_casts
from gemmsmith.schedule.orders import new_results
from gemmsmith.schedule.passes import schedule
from gemmsmith.schedule.slice_pushdown import push_down_slices
from gemmsmith.schedule.split_k import even_slices, split_k
from gemmsmith.schedule.split_precision import split_precision
from gemmsmith.schedule.steps import assign_lifetimes
from tests.support import assert_identical, whole_numbers

A, B = whole_numbers(32, 32), whole_numbers(32, 32, seed=1)
POLICY = fusion_policy(is_uniform=False)


def traced(function, *arrays):
    """The graph, its inputs with their layouts, and layouts for its results."""
    graph = trace(function, arrays, "test")
    inputs = [Layout(i, x.dtype, x.shape, x.strides) for i, x in enumerate(arrays)]
    return graph, dict(zip(graph.inputs, inputs, strict=True)), new_results(graph, inputs)


def roots_of(function, *arrays):
    return trace(function, arrays, "test").results


def find(op, roots):
    return [node for node in in_order(roots) if node.op == op]


def fused(function, *arrays, policy=POLICY):
    graph, inputs, targets = traced(function, *arrays)
    return fuse_into_kernels(graph.results, inputs, targets, len(inputs) + len(targets), policy)


def test_complex_values_become_two_interleaved_planes():
    graph, inputs, targets = traced(lambda a, b: a @ b, A.astype(np.complex64), B)
    roots, inputs, targets = lower_complex(graph.results, inputs, targets)
    assert {node.dtype.name for node in in_order(roots)} == {"float32"}
    assert [(x.buffer, x.offset) for x in inputs.values()] == [(0, 0), (0, 4), (1, 0)]
    assert [(x.buffer, x.offset, x.strides[-1]) for x in targets] == [(2, 0, 8), (2, 4, 8)]


@pytest.mark.parametrize(("dtype", "read_as"), [("float16", "float16"), ("float64", "float32")])
def test_only_a_widening_cast_of_an_operand_is_dropped(dtype, read_as):
    roots = roots_of(lambda a, b: a.astype(np.float32).T @ b, A.astype(dtype), B)
    (product,) = find("matmul", drop_operand_casts(roots))
    assert product.args[0].dtype == read_as


@pytest.mark.parametrize(("algorithm", "products"), [(None, 1), ("tf32x3", 3), ("bf16x9", 9)])
def test_split_precision_makes_a_product_for_each_pair_of_pieces(algorithm, products):
    roots = roots_of(lambda a, b: gs.matmul(a, b, algorithm=algorithm), A, B)
    found = find("matmul", split_precision(roots))
    assert [product.detail.algorithm for product in found] == [None] * products


def test_a_convolution_becomes_a_product_with_a_flat_epilogue():
    x, w = whole_numbers(2, 3, 6, 6), whole_numbers(5, 3, 3, 3)
    graph, inputs, _ = traced(lambda x, w: -gs.conv(x, w), x, w)
    roots = lower_convolutions(graph.results, inputs, POLICY)
    (product,), (negated,) = find("matmul", roots), find("negative", roots)
    assert product.args[1].op == "patches"
    assert negated.shape == product.shape == (2, 1, 5, 16)
    assert roots[0].shape == (2, 5, 4, 4)


def test_a_slice_shrinks_the_product_behind_it():
    roots = push_down_slices(roots_of(lambda a, b: (a @ b + 1)[3:5, ::4], A, B), packed=())
    assert [product.shape for product in find("matmul", roots)] == [(2, 8)]
    assert_identical(evaluate(roots, [A, B])[0], (A @ B + 1)[3:5, ::4])


def test_a_product_that_is_sliced_in_two_ways_is_computed_once():
    roots = push_down_slices(roots_of(lambda a, b: (a @ b)[:2] + (a @ b)[2:4], A, B), packed=())
    assert [product.shape for product in find("matmul", roots)] == [(32, 32)]


def test_k_is_split_where_the_policy_says():
    roots = roots_of(lambda a, b: a @ b, A, B)
    assert split_k(roots, (), lambda *_: [32]) == list(roots)
    (total,) = split_k(roots, (), lambda *_: [5, 32])
    (slices,) = total.args
    assert (total.op, slices.shape) == ("total", (2, 32, 32))
    assert value_of(slices.args[2]).tolist() == [5, 32]


def test_a_deep_product_is_split_unasked_only_if_that_is_allowed():
    (product,) = roots_of(lambda a: a @ a.T, np.empty((32, 8192), np.float32))
    assert even_slices(product, is_packed=False, may_choose=True) == [4096, 8192]
    assert even_slices(product, is_packed=True, may_choose=True) == [8192]
    assert even_slices(product, is_packed=False, may_choose=False) == [8192]


@pytest.mark.parametrize(
    ("limit", "terms"),
    [({}, [2]), ({"max_products": 1}, [1, 1]), ({"max_accumulator_bytes": 4}, [1, 1])],
)
def test_products_share_a_kernel_within_the_limits_of_the_policy(limit, terms):
    kernels, _ = fused(lambda a, b: (a @ b) * (b @ a), A, B, policy=replace(POLICY, **limit))
    assert [len(kernel.terms) for kernel in kernels] == terms


def test_a_reduction_that_the_policy_splits_is_merged_by_a_second_kernel():
    def row_peaks(a, b):
        return (a @ b).max(1)

    splitting = replace(
        POLICY,
        rules=lambda _, columns: FusionRules(finishes_rows=columns <= 8),
        split_reductions=lambda group, _: (group, ReductionSplits(8, 8)),
    )
    assert len(fused(row_peaks, A, B)[0]) == 1
    kernels, temporaries = fused(row_peaks, A, B, policy=splitting)
    assert [len(kernel.terms) for kernel in kernels] == [1, 0]
    assert temporaries[0].shape == (32, 4)


def test_a_temporary_lives_from_its_first_use_to_its_last():
    steps = assign_lifetimes(*fused(lambda a, b: a @ b @ b @ b @ b, A, B), first=3)
    lives = [(len(step.created), len(step.released)) for step in steps.steps]
    assert lives == [(1, 0), (1, 1), (1, 1), (0, 1)]
    assert steps.peak_bytes == 2 * A.nbytes


def test_the_rewrite_of_the_policy_is_applied():
    graph, inputs, targets = traced(lambda a, b: -(a @ b), A, B)
    policy = replace(POLICY, rewrite=lambda roots: roots[0].args)
    (step,) = schedule(graph, list(inputs.values()), targets, policy).steps
    assert [x.op for x in step.work.epilogue.instructions] == ["accumulator", "store"]


@pytest.mark.parametrize(
    ("function", "unpacked"),
    [
        pytest.param(lambda a, b: a @ b, (), id="right operand"),
        pytest.param(lambda a, b: b @ a, (1,), id="left operand"),
        pytest.param(lambda a, b: a @ b + b, (1,), id="epilogue"),
        pytest.param(lambda a, b: a @ b[:, :5], (1,), id="slice"),
    ],
)
def test_a_packed_input_is_unpacked_unless_it_is_only_a_right_operand(function, unpacked):
    graph, inputs, targets = traced(function, A, B)
    a, b = inputs.values()
    packed = replace(b, strides=(64, 4), panel_width=16, panel_stride=32 * 64)
    steps = schedule(graph, [a, packed], targets, POLICY)
    assert steps.unpacked == unpacked
    assert any(view.panel_width for view in steps.steps[0].work.all_views) == (not unpacked)
