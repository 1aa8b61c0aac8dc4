"""The simulator's `tcgen05`, on PTX that no generator made. against_cute.py checks its layouts."""

import re
from pathlib import Path

import numpy as np
import pytest

from gemmsmith.cuda.launches import Launch, TensorMap
from gemmsmith.cuda.simulator import Simulator, descriptors
from gemmsmith.cuda.simulator.parser import SimulationError
from gemmsmith.cuda.targets import TARGETS
from tests.cuda.test_simulated_instructions import uploaded, words_from
from tests.support import assert_identical, whole_numbers

PIPELINE = Path(__file__).with_name("tcgen05.ptx").read_text()
FLOAT16 = 1 << 4 | 32 >> 3 << 17 | 128 >> 4 << 24  # 128 x 32, with float32 sums


def pipeline(blocks):
    values = {"blocks": blocks, "mask": 2 * blocks - 1, "warps": 4 * blocks}
    values |= {"bytes": 4096 * blocks + 1024, "instruction": FLOAT16 + (blocks - 1 << 27)}
    return re.sub(r"<([a-z]+)>", lambda found: str(values[found[1]]), PIPELINE)


def run_pipeline(ptx, blocks, groups=1):
    simulator, rows = Simulator(TARGETS["sm_100"]), 128 * blocks
    a, b = whole_numbers(3, rows, 32, dtype="f2"), whole_numbers(32, 32, dtype="f2", seed=1)
    maps = [
        TensorMap(0, 0, (32, rows, 3), (64, 64 * rows), (16, 128)),
        TensorMap(1, 0, (32, 32, 1), (64, 2048), (16, 32 // blocks)),
    ]
    encoded = simulator.encoder(maps)([uploaded(simulator, x) for x in (a, b)])
    product = (a.astype("f4") @ b[14:18].T).reshape(3, blocks, 128, 4).swapaxes(0, 1)
    expected = np.stack([product] * groups)
    result = simulator.allocate(expected.nbytes, 0)
    launch = Launch(blocks * groups, 192, 10308, blocks * groups)
    simulator.run(ptx, launch, [encoded[:128], encoded[128:], result])
    got = simulator.download(result, expected.nbytes, 0).view("f4").reshape(expected.shape)
    assert_identical(got, expected)


@pytest.mark.parametrize(("blocks", "groups"), [(1, 1), (2, 1), (2, 2)])
def test_a_pipeline_with_no_fault(blocks, groups):
    run_pipeline(pipeline(blocks), blocks, groups)


FAULTS = {
    "a read before the product has ended": (
        r"tcgen05.commit\S*\s*\[%v0\+10272\], %mask;",
        "mbarrier.arrive.shared.b64 _, [%v0+10272];",
        "read before a product is known to have ended",
    ),
    "a read with no wait": (r"\{ again.*10272.*", "", "before a (load|product) is known"),
    "a buffer reused with no wait": (r"\{ again.*10288.*", "", "before a load is known|deadlock"),
    "a buffer released before the load has ended": (r"tcgen05.wait.*", "", "written before a load"),
    "a stage refilled with no wait": (r"\{ again.*10256.*", "", "a copy to it|still awaits its"),
    "a stage released by a plain arrival": (
        r"tcgen05.commit\S*\s*\[%x\+10256\], %mask;",
        "mbarrier.arrive.shared.b64 _, [%x+10256];",
        "written while it is being read",
    ),
    "a product before its stage is full": (
        r"\{ again.*10240.*",
        "",
        "before its asynchronous copy",
    ),
    "no deallocation": (r"@%p tcgen05.dealloc.*", "", "without deallocating"),
    "an early deallocation": (r".*// before deallocating", "", "deallocated before a"),
    "a deallocation of half": (r"%sums, 64;", "%sums, 32;", "no allocation of 32 columns"),
    "no fence before a product": (r".*// before a product", "", "written with no `tcgen05.fence"),
    "no fence before a load": (r".*// before a load", "", "read with no `tcgen05.fence"),
    "no fence after a load": (r"tcgen05.fence::before.*", "", "written before a load"),
    "another warp's lanes": (r"%warp, 0x200000", "%warp, 0", "warp 1 cannot reach lanes 0 to 31"),
    "an address for each thread": (r"%warp, 0x200000", "%thread, 0x10000", "different values"),
    "the allocation's address ignored": (r"ld.shared.u32 %sums.*", "", "not all allocated"),
    "too few columns": (r"10304\], 64", "10304], 32", "not all allocated"),
    "an odd number of columns": (r"10304\], 64", "10304], 96", "not a power of two"),
    "no permit": (r"(.*tcgen05.alloc.*)\n(.*)", r"\2\1", "permit was relinquished"),
    "a second, larger allocation": (r"(.*tcgen05.alloc.*)64;", r"\g<1>32; \g<0>", "is larger"),
    "one thread allocates": (r"%warp, 5;(\s*@%p tcgen05.al)", r"%thread, 0;\1", "deadlock"),
    "a whole warp multiplies": (
        r"@!%first bra end;(\s.*@)%p bra load;",
        r"\1!%p bra all; @%first bra load; bra end; all:",
        "several threads",
    ),
    "a reserved bit": (r"0xC0004010", "0xC0000010", "needs 0b001 in bits 46 to 48"),
    "two sizes of group": (r"(permit.cta_group::)\d", r"\g<1>3", "differ in `.cta_group`"),
}


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault(fault, blocks):
    old, new, message = FAULTS[fault]
    spoilt, count = re.subn(old, new, pipeline(blocks))
    assert count
    with pytest.raises(SimulationError, match=message):
        run_pipeline(spoilt, blocks)


@pytest.mark.parametrize(
    ("kind", "blocks", "scales", "bits", "message"),
    [
        *(("f16", 1, 0, FLOAT16 | 1 << bit, "zeros in bits") for bit in (0, 2, 3, 6, 23, 29, 31)),
        ("f16", 1, 0, FLOAT16 | 1 << 7, "one type for A and B"),
        ("f16", 1, 0, FLOAT16 + (1 << 27), "an M among"),
        ("f16", 2, 0, FLOAT16 + (1 << 17), "in steps of 16"),
        ("tf32", 1, 0, FLOAT16, "types among"),
        ("i8", 1, 0, FLOAT16, "accumulators of 32 bits"),
        ("i8", 1, 0, FLOAT16 + (1 << 4) + (1 << 17), "in steps of 16"),
        ("f8f6f4", 2, 0, FLOAT16 + (1 << 16) + (2 << 17), "in steps of 32"),
        ("mxf8f6f4", 1, 1, FLOAT16, "a type of scales"),
        ("mxf4", 1, 2, FLOAT16 | 1 << 23 | 9 << 7, "start at a multiple of 2"),
        ("mxf4", 1, 2, FLOAT16 ^ 16 | 1 << 23 | 9 << 7 | 1 << 15, "zeros in bits"),
        ("mxf4nvf4", 1, 2, FLOAT16 ^ 16 | 9 << 7, "a type of scales"),
    ],
)
def test_a_wrong_instruction_descriptor(kind, blocks, scales, bits, message):
    with pytest.raises(SimulationError, match=message):
        descriptors.instruction(bits, kind, blocks, scales)


@pytest.mark.parametrize(
    ("bits", "size", "message"),
    [
        *((1 << bit, 2, "no reserved bits") for bit in (14, 15, 30, 31, 47, 48, 52, 53, 60)),
        (3 << 61, 2, "a swizzle of"),
        (1 << 61, 2, "atoms of 32 bytes"),
        (2 << 61, 4, "atoms of 32 bytes"),
        (1 << 49, 2, "a base offset of 0"),
    ],
)
def test_a_wrong_matrix_descriptor(bits, size, message):
    with pytest.raises(SimulationError, match=message):
        descriptors.places(1 << 46 | bits, 64, 32, size, is_transposed=True)


def test_a_store_must_end_before_its_cells_are_loaded():
    body = """
        tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [memory], 32;
        ld.shared.u32 %cells, [memory];
        tcgen05.st.sync.aligned.32x32b.x1.b32 [%cells], {%tid.x};
        tcgen05.wait::st.sync.aligned;
        tcgen05.ld.sync.aligned.16x32bx2.x1.b32 {%out}, [%cells+0x100000], 0;
        tcgen05.wait::ld.sync.aligned;
        tcgen05.dealloc.cta_group::1.sync.aligned.b32 %cells, 32;
    """
    assert words_from(body, Launch(1, 32, 4)) == [*range(16, 32)] * 2
    with pytest.raises(SimulationError, match="read before a store is known"):
        words_from(body.replace("wait::st", "wait::ld"), Launch(1, 32, 4))


def test_scales_must_be_in_every_warps_lanes():
    body = f"""
        setp.eq.u32 %first, %tid.x, 0;  setp.eq.u32 %allocates, %warp, 0;
        @%allocates tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [memory+256], 64;
        bar.sync 0;
        ld.shared.u32 %cells, [memory+256];  mad.lo.u32 %lanes, %warp, 0x200000, %cells;
        tcgen05.st.sync.aligned.32x32b.x1.b32 [%lanes+32], {{%warp}};
        tcgen05.wait::st.sync.aligned;  tcgen05.fence::before_thread_sync;
        bar.sync 0;  tcgen05.fence::after_thread_sync;
        @%first tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale.scale_vec::1X [%cells],
            {1 << 46}, {1 << 46}, {FLOAT16 ^ 16 | 1 << 23}, [%cells+32], [%cells+32], 0;
    """
    with pytest.raises(SimulationError, match="have different scales"):
        words_from(body, Launch(1, 128, 260))


def test_a_block_must_outlast_the_commits_to_it():
    body = f"""
        setp.eq.u32 %first, %tid.x, 0;  setp.eq.u32 %leaves, %ctaid.x, 1;
        @%first mbarrier.init.shared.b64 [memory+128], 1;
        barrier.cluster.arrive;  barrier.cluster.wait;
        @%leaves bra meet;
        tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [memory+136], 32;
        ld.shared.u32 %cells, [memory+136];
        @%first tcgen05.cp.cta_group::1.32x128b.warpx4 [%cells], {1 << 46};
        @%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.multicast::cluster.b64
            [memory+128], 3;
    meet:
        barrier.cluster.arrive;  barrier.cluster.wait;
        @%leaves ret;
        barrier.cluster.arrive;  barrier.cluster.wait;
    """
    with pytest.raises(SimulationError, match="a commit may be on its way"):
        words_from(body, Launch(2, 32, 140, 2))
