"""The simulator on a few lines of PTX at a time."""

import numpy as np
import pytest

from gemmsmith.cuda.launches import Launch
from gemmsmith.cuda.simulator import Simulator
from gemmsmith.cuda.simulator.parser import SimulationError
from gemmsmith.cuda.targets import TARGETS


def uploaded(simulator, array):
    address = simulator.allocate(array.nbytes, 0)
    simulator.upload(address, array.reshape(-1).view(np.uint8), 0)
    return address


def words_from(body, launch, simulator=None):
    """Runs statements that leave a word in each thread's `%out`. Global memory counts from 0 up."""
    simulator = simulator or Simulator(TARGETS["sm_100"])
    words = np.arange(launch.blocks * launch.threads, dtype="u4")
    ptx = f""".extern .shared .align 1024 .b8 memory[];
    .entry words(.param .u64 result) {{
        ld.param.u64 %all, [result];  mad.lo.u32 %own, %ctaid.x, %ntid.x, %tid.x;
        mad.wide.u32 %own, %own, 4, %all;  shr.u32 %warp, %tid.x, 5;
        {body}
        st.global.u32 [%own], %out;
    }}"""
    simulator.run(ptx, launch, [address := uploaded(simulator, words)])
    return simulator.download(address, words.nbytes, 0).view("u4").tolist()


@pytest.mark.parametrize(
    ("grants", "sizes"),
    [
        (None, [4, 2, 2, 4]),
        ([True], [4, 4, 4]),
        ([False], [2] * 6),
        ([False, True], [2, 2, 4, 2, 2]),
    ],
)
def test_clusters_of_two_sizes_in_one_grid(grants, sizes):
    simulator = Simulator(TARGETS["sm_100"])
    simulator.grants_preferred = grants or simulator.grants_preferred
    launch = Launch(12, 32, cluster_size=2, preferred_cluster_size=4)
    got = words_from("mad.lo.u32 %out, %cluster_nctarank, 10, %cluster_ctarank;", launch, simulator)
    assert got[::32] == [10 * size + rank for size in sizes for rank in range(size)]
    with pytest.raises(SimulationError, match="10 blocks cannot make clusters of 4"):
        words_from("", launch._replace(blocks=10))


def test_a_plain_bulk_copy_to_two_blocks():
    body = """
        setp.eq.u32 %first, %tid.x, 0;  setp.eq.and.u32 %sends, %ctaid.x, 1, %first;
        @%first mbarrier.init.shared.b64 [memory], 2;
        @%first mbarrier.expect_tx.shared.b64 [memory], 128;
        @%first mbarrier.arrive.shared.b64 _, [memory], 2;
        barrier.cluster.arrive;  barrier.cluster.wait;
        @%sends cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
            [memory+16], [%all+64], 128, [memory], 3;
        mbarrier.try_wait.parity.shared.b64 %p, [memory], 0;
        mad.lo.u32 %place, %tid.x, 4, memory;  ld.shared.u32 %out, [%place+16];
    """
    assert words_from(body, Launch(2, 32, 144, 2)) == [*range(16, 48)] * 2


def test_a_named_barrier_orders_only_the_warps_that_come_to_it():
    body = """
        setp.eq.u32 %writes, %warp, 2;  setp.eq.u32 %reads, %warp, 0;
        mad.lo.u32 %place, %laneid, 4, memory;
        @%writes st.shared.u32 [%place], %tid.x;
        @%writes bar.arrive 1, 64;
        @%reads bar.sync 1, 64;
        @%reads ld.shared.u32 %out, [memory+4];
    """
    launch = Launch(1, 96, 128)
    assert words_from(body, launch) == [65] * 32 + [0] * 64
    with pytest.raises(SimulationError, match="race in shared memory"):
        words_from(body.replace("@%reads ld", "ld"), launch)
    with pytest.raises(SimulationError, match="deadlock"):
        words_from(body.replace("1, 64", "1, 96"), launch)


@pytest.mark.parametrize("ending", ["", "cp.async.wait_all;"])
def test_copies_that_arrive_at_an_mbarrier(ending):
    body = f"""
        setp.eq.u32 %first, %tid.x, 0;  setp.eq.u32 %copies, %warp, 0;
        @%first mbarrier.init.shared.b64 [memory], 32;
        bar.sync 0;
        mad.lo.u32 %place, %laneid, 4, memory;
        @%copies cp.async.ca.shared.global [%place+8], [%own+4], 4;
        @%copies cp.async.mbarrier.arrive.noinc.shared::cta.b64 [memory];
        {ending}
        mbarrier.try_wait.parity.shared.b64 %p, [memory], 0;
        ld.shared.u32 %out, [%place+8];
    """
    assert words_from(body, Launch(1, 64, 136)) == [*range(1, 33)] * 2
    with pytest.raises(SimulationError, match="race" if ending else "before its asynchronous copy"):
        words_from(body.replace("[memory], 0", "[memory], 1"), Launch(1, 64, 136))


@pytest.mark.parametrize(
    ("when", "statement", "message"),
    [
        ("before", "mov.b32 %a0, 0;", "no `wgmma.fence`"),
        ("before", "mov.b32 %out, %d0;", "no `wgmma.fence`"),
        ("after", "mov.b32 %a3, 0;", "a fragment of A is written before"),
    ],
)
def test_the_registers_of_a_product_are_left_alone(when, statement, message):
    body = """
        wgmma.fence.sync.aligned;  // before
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
            {%d0, %d1, %d2, %d3}, {%a0, %a1, %a2, %a3}, 0xC000001000000000, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned;  // after
        wgmma.wait_group.sync.aligned 0;
    """
    words_from(body + statement, Launch(1, 128, 256))
    with pytest.raises(SimulationError, match=message):
        words_from(body.replace(f"// {when}", statement), Launch(1, 128, 256))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("rsqrt.approx.f32 %out, %x;", 0.25),
        ("sqrt.approx.f32 %out, %x;", 4),
        ("lg2.approx.ftz.f32 %out, %x;", 4),
        ("div.full.f32 %out, 0f3F800000, %x;", 1 / 16),
    ],
)
def test_an_approximate_function(statement, expected):
    words = words_from(f"mov.b32 %x, 0f41800000; {statement}", Launch(1, 32))
    assert set(np.array(words, "u4").view("f4")) == {expected}


def test_each_thread_takes_its_own_ticket():
    assert words_from("atom.global.add.u32 %out, [%all+4], 2;", Launch(1, 32)) == [*range(1, 65, 2)]
