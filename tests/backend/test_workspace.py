"""Temporaries share memory only when their lives do not meet."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from gemmsmith.backend.workspace import Allocation, Workspace

ALLOCATIONS = st.builds(
    lambda nbytes, first, steps, is_zeroed: Allocation(
        nbytes, first, first + steps, None, is_zeroed
    ),
    *(st.integers(0, 500), st.integers(0, 6), st.integers(0, 3), st.booleans()),
)


@given(st.lists(ALLOCATIONS, max_size=10))
def test_live_allocations_never_overlap(allocations):
    workspace = Workspace.of(allocations, 64)
    placed = list(zip(workspace.offsets, allocations, strict=True))
    assert all(at % 64 == 0 and at + x.nbytes <= workspace.nbytes for at, x in placed)
    for (at, one), (start, other) in combinations(placed, 2):
        meet = max(one.first, other.first) <= min(one.last, other.last)
        if meet or one.is_zeroed or other.is_zeroed:
            assert min(at + one.nbytes, start + other.nbytes) <= max(at, start)


def test_a_chain_of_growing_temporaries_takes_no_more_than_its_peak():
    chain = [Allocation(64 * size, size, size + 1) for size in range(1, 9)]
    assert Workspace.of(chain, 64).nbytes == 64 * (7 + 8)


def test_joined_workspaces_lie_end_to_end():
    parts = [Workspace.of([Allocation(size)], 64) for size in (10, 100)]
    joined = Workspace.joined([parts[0], Workspace(), parts[1]])
    assert (joined.offsets, joined.nbytes) == ((0, 64), 164)
