"""The passes that turn a traced graph into a list of kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout
from gemmsmith.schedule.adapters import mark_shared_sums
from gemmsmith.schedule.chains.middles import beneath_views
from gemmsmith.schedule.chains.precision import shorten_runs
from gemmsmith.schedule.columns import cut_columns
from gemmsmith.schedule.complex_pairs import pair_planes
from gemmsmith.schedule.complex_planes import lower_complex
from gemmsmith.schedule.distances import lower_distances
from gemmsmith.schedule.fusion.kernels import fuse_into_kernels
from gemmsmith.schedule.fusion.policy import FusionPolicy
from gemmsmith.schedule.implicit_gemm import lower_convolutions
from gemmsmith.schedule.limits import check_chain_length
from gemmsmith.schedule.operand_casts import drop_operand_casts
from gemmsmith.schedule.packed_inputs import NeedsUnpacking, PackedInputs, check_groups_along_k
from gemmsmith.schedule.prologues import join_prologues
from gemmsmith.schedule.repeats import keep_repeats_apart
from gemmsmith.schedule.scatters import lower_scatters
from gemmsmith.schedule.short_sums import unroll_short_sums
from gemmsmith.schedule.slice_pushdown import push_down_slices
from gemmsmith.schedule.split_k import split_k
from gemmsmith.schedule.split_precision import split_precision
from gemmsmith.schedule.steps import Schedule, Temporary, Work, assign_lifetimes

MOST_BYTES = 64 << 20
"""A call whose temporaries take more is scheduled again, with its products' rows in chunks."""


def schedule(
    graph: Graph, inputs: Sequence[Layout], results: Sequence[Layout], policy: FusionPolicy
) -> Schedule:
    """The kernels that compute a graph, for inputs and results with these layouts.

    Whether a packed input can be read as it is only shows once the kernels are chosen. If it
    cannot, the passes run again with a plain array in its place: see `Schedule.unpacked`.
    """
    check_chain_length(graph.results)
    layouts, unpacked = list(inputs), list[int]()
    while True:
        try:
            return replace(_run_passes(graph, layouts, results, policy), unpacked=tuple(unpacked))
        except NeedsUnpacking as needed:
            node = graph.inputs[needed.buffer]
            layouts[needed.buffer] = Layout.contiguous(needed.buffer, node.dtype, node.shape)
            unpacked.append(needed.buffer)


def _run_passes(
    graph: Graph, inputs: Sequence[Layout], results: Sequence[Layout], policy: FusionPolicy
) -> Schedule:
    first_temporary = len(inputs) + len(results)
    stored = dict(zip(graph.inputs, inputs, strict=True))

    roots = policy.rewrite(graph.results)
    roots, stored, targets = lower_complex(roots, stored, results)
    roots = drop_operand_casts(keep_repeats_apart(roots, PackedInputs(stored)))
    roots = _chained(roots, PackedInputs(stored), policy)

    def scheduled(roots: Sequence[Node]) -> Schedule:
        kernels, temporaries = _lower(policy, roots, stored, targets, first_temporary)
        kernels = join_prologues(kernels, temporaries, first_temporary, policy.is_prologue)
        return assign_lifetimes(kernels, temporaries, first_temporary)

    whole = scheduled(roots)
    if policy.chunk_rows is None or whole.peak_bytes <= MOST_BYTES:
        return whole
    from gemmsmith.schedule.chains.rows import run_rows_in_chunks

    looped = run_rows_in_chunks(roots, PackedInputs(stored), partial(_lower, policy), policy)
    chunked = scheduled(looped) if looped != roots else whole
    return chunked if 3 * chunked.peak_bytes < 2 * whole.peak_bytes else whole


def _chained(roots: list[Node], packed: PackedInputs, policy: FusionPolicy) -> list[Node]:
    """Unless a product has a computed operand, these large passes are not even imported."""
    operands = (arg for x in in_order(roots) if x.op == "matmul" for arg in x.args)
    if all(beneath_views(x).op == "input" for x in operands):
        return roots
    from gemmsmith.schedule.chains.chunks import run_in_chunks
    from gemmsmith.schedule.chains.recognition import fuse_chains

    return run_in_chunks(
        fuse_chains(roots, packed, policy), packed, partial(_lower, policy), policy.has_guards
    )


def _lower(
    policy: FusionPolicy,
    roots: Sequence[Node],
    stored: Mapping[Node, Layout],
    targets: Sequence[Layout],
    first_temporary: int,
) -> tuple[list[Work], list[Temporary]]:
    """The passes that the body of a loop over chunks goes through too."""
    roots = split_precision(roots, policy.splitter)
    roots = lower_convolutions(roots, stored, policy)
    roots = policy.lower_selections(lower_scatters(unroll_short_sums(roots)), stored)
    packed = PackedInputs(stored)
    check_groups_along_k(roots, packed)
    roots = push_down_slices(roots, packed)
    roots, stored = pair_planes(roots, stored, policy.takes_pairs)
    roots = split_k(lower_distances(roots), packed, policy.k_slices)
    roots = mark_shared_sums(shorten_runs(roots, packed))
    roots = cut_columns(roots, packed, policy)
    return fuse_into_kernels(roots, stored, targets, first_temporary, policy)
