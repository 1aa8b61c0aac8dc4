"""Every form of tile, forced in turn, with operands and scratch beside unreadable pages."""

import ctypes
import ctypes.util
import itertools
import platform

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu import targets
from gemmsmith.cpu.plan import candidates, forms, planner, tile_sizes
from tests.cpu.memory import fenced
from tests.support import assert_identical, normal, whole_numbers

PACKED, IN_PLACE, DOT = "outer tiles, B packed", "outer tiles, B in place", "dot tiles"
FOLDS = {"outer tiles, K folded by 2": 2, "outer tiles, K folded by 4": 4}
FORMS = [PACKED, IN_PLACE, *FOLDS, DOT]
FLOATS = [np.float32, np.float64]

pytestmark = pytest.mark.usefixtures("fenced_scratch")
each_form = pytest.mark.parametrize("form", FORMS)
each_float = pytest.mark.parametrize("dtype", FLOATS)


@pytest.fixture
def force(monkeypatch):
    """`force(form, function)` fuses a function whose product can take only that form."""

    def forced(form, function=lambda a, b: gs.matmul(a, b, split_k=1)):
        def only(problem, *context):
            found = [c for c in forms.candidates(problem, *context) if c.name == form]
            assert [type(c) for c in found] == [candidates.Candidate], found
            return found

        monkeypatch.setattr(planner, "candidates", only)
        return gs.fuse(function)

    return forced


def lanes_of(dtype):
    return targets.host().vector_bytes // np.dtype(dtype).itemsize


def width_of(form, dtype):
    """The columns in a tile. Folding needs vectors with room for two columns."""
    if lanes_of(dtype) < 2 * FOLDS.get(form, 0):
        pytest.skip("this target's vectors are too short to fold")
    panel = tile_sizes.panel_width(targets.host(), np.dtype(dtype))
    return 4 if form == DOT else panel // FOLDS.get(form, 1)


def operands(form, rows, columns, depth, dtype=np.float32):
    """In the layout that the form reads in place."""
    a, b = whole_numbers(rows, depth, dtype=dtype), whole_numbers(depth, columns, dtype=dtype)
    return a, np.asfortranarray(b) if form == DOT else b


def check(function, *arrays, expected=None, threads=1, sides=("start", "end")):
    expected = arrays[0] @ arrays[1] if expected is None else expected
    for side in sides:
        out = fenced(np.full_like(expected, np.nan), side)
        with gs.Handle(threads=threads):
            function(*(fenced(array, side) for array in arrays), out=out)
        assert_identical(out, expected)


def test_every_form_is_listed_here():
    a = whole_numbers(5, 5)
    lines = str(gs.fuse(lambda a, b: a @ b).plan(a, a)).splitlines()
    lost = [line.split(maxsplit=1)[1].partition(":")[0] for line in lines if " lost " in line]
    chosen = [line.partition(": ")[2] for line in lines if line.split()[0] == "tile"]
    assert {*lost, *chosen} == {form + way for form in FORMS for way in ("", ", transposed")}


@each_form
@each_float
@pytest.mark.sweep(3)
def test_sizes_around_a_tile(each_target, force, form, dtype):
    width, lanes, product = width_of(form, dtype), lanes_of(dtype), force(form)
    shortest = 64 if form in FOLDS else lanes if form == DOT else 2
    depths = itertools.cycle(shortest + extra for extra in (0, 1, 2, 3, 17))
    heights = itertools.cycle([11, 12, 13, 14, 15, 16, 17])
    widths = {2, 3, width - 1, width, width + 1, width + lanes + 1, 2 * width, 3 * width - 1}
    for columns in sorted(n for n in widths if 1 < n <= 3 * width):
        for side in ("start", "end", "end"):
            check(
                product, *operands(form, next(heights), columns, next(depths), dtype), sides=[side]
            )


@each_form
@each_float
@pytest.mark.sweep(3)
def test_several_segments_blocks_and_cells(each_target, small_caches, force, form, dtype):
    width = width_of(form, dtype)
    rows = 47 if form == IN_PLACE else 203
    columns, depth = (3 * width - 1, 8301) if form in FOLDS else (3 * max(width, 32) + 5, 1101)
    a, b = operands(form, rows, columns, depth, dtype)
    product = force(form)
    for threads in (1, 3):
        check(product, a, b, threads=threads, sides=["end"])


@pytest.mark.parametrize("form", [PACKED, IN_PLACE, DOT])
def test_one_row(each_target, force, form):
    wide, product = 8 * lanes_of(np.float32), force(form)
    for columns in (2, 7, 8, 9, wide - 1, wide, wide + 1, 2 * wide - 3):
        check(product, *operands(form, 1, columns, 37), sides=["end"])


@each_form
@pytest.mark.parametrize("heights", [[1], [2], [3], [4, 7, 8], [5, 6]], ids=str)
@pytest.mark.sweep(2)
def test_few_rows(force, form, heights):
    width, product = width_of(form, np.float32), force(form)
    for rows, columns in itertools.product(heights, range(2, 3 * width + 1)):
        check(product, *operands(form, rows, columns, 67))


@pytest.mark.parametrize("vectors", [1, 3, 5])
def test_one_row_by_a_deep_and_narrow_b(each_target, force, vectors):
    widest, product = vectors * lanes_of(np.float32), force(IN_PLACE)
    for columns, depth in ((widest, 64), (widest - 1, 2051)):
        check(product, *operands(IN_PLACE, 1, columns, depth))


@each_form
def test_one_column(force, form):
    width_of(form, np.float32)
    check(force(form), *operands(form, 13, 1, 67))


@pytest.mark.parametrize("form", [PACKED, IN_PLACE])
@pytest.mark.parametrize("depth", [0, 1])
def test_hardly_any_depth(force, form, depth):
    a, b = operands(form, 13, 19, depth)
    check(force(form, lambda a, b: a @ b + 3), a, b, expected=a @ b + 3)


@pytest.mark.parametrize("shape", [(0, 5, 70), (5, 0, 70), (0, 0, 0), (1, 1, 1)])
@each_float
def test_hardly_any_output(shape, dtype):
    check(gs.matmul, *operands(PACKED, *shape, dtype))


@each_form
@each_float
def test_transposed(force, form, dtype):
    width, product = width_of(form, dtype), force(form + ", transposed")
    for rows, columns in ((11, width + 1), (12, 2 * width), (13, 2 * width - 1)):
        a, b = operands(form, rows, columns, 67, dtype)
        check(product, b.T, a.T)


LAYOUTS = {
    "by columns": lambda x: fenced(np.asfortranarray(x)),
    "reversed and spaced": lambda x: fenced(np.repeat(x, 2, axis=1)[:, :-1], "start")[::-1, ::-2],
    "one row": lambda x: np.broadcast_to(fenced(x[:1]), x.shape),
    "one column": lambda x: np.broadcast_to(fenced(x[:, :1].copy()), x.shape),
    "half precision": lambda x: fenced(x.astype(np.float16)),
}


@pytest.mark.parametrize("form", [PACKED, *FOLDS, DOT])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_that_need_packing(small_caches, force, form, layout):
    columns = 2 * width_of(form, np.float32) + 1
    a, b = map(LAYOUTS[layout], operands(PACKED, 13, columns, 69))
    out = fenced(np.full((13, columns), np.nan, a.dtype))
    force(form)(a, b, out=out)
    assert_identical(out, a @ b)


@pytest.mark.parametrize("stored", [np.float32, np.float64])
def test_a_packed_operand_in_several_blocks(each_target, small_caches, stored):
    """Panels of float32 are wider than the tiles of a float64 product."""
    product = gs.fuse(lambda a, b: a @ b)
    a = whole_numbers(13, 300, dtype=np.float64)
    for columns, limit in itertools.product((23, 70, 150, 333), (None, 200_000)):
        b = whole_numbers(300, columns, dtype=stored)
        with gs.Handle(threads=3, workspace_limit=limit):
            assert_identical(product(a, gs.pack(b)), a @ b)


def test_a_packed_operand_summed_in_bytes(each_target):
    a, b = whole_numbers(5, 9, dtype=bool), whole_numbers(9, 150, dtype=np.int8)
    assert_identical(gs.matmul(a, gs.pack(b)), a @ b)


def test_a_long_epilogue_at_the_edges(each_target):
    def layer(a, b, row, column, full):
        return np.where(full > 0, np.maximum(a @ b + row, column), full * row - column)

    fused, width = gs.fuse(layer), width_of(PACKED, np.float32)
    for rows, columns in ((53, 4 * width - 1), (54, 4 * width), (55, 4 * width + 1)):
        extras = whole_numbers(columns), whole_numbers(rows, 1), whole_numbers(rows, columns)
        arrays = *operands(PACKED, rows, columns, 9), *extras
        check(fused, *arrays, expected=layer(*arrays))


def test_an_update_in_place_touches_each_edge_once(each_target):
    """A short strip repeats its last row, which must not be finished twice."""
    update, width = gs.fuse(lambda a, b, c: a @ b + c), width_of(PACKED, np.float32)
    for rows, columns in zip(itertools.cycle(range(49, 56)), range(width + 1, 3 * width + 1)):
        (a, b), c = operands(PACKED, rows, columns, 3), fenced(whole_numbers(rows, columns))
        expected = a @ b + c
        assert_identical(update(a, b, c, out=c), expected)


@pytest.mark.parametrize(
    ("form", "shape", "side"),
    [
        (PACKED, (3001, 41, 75), "a"),
        ("outer tiles, K folded by 2", (3001, 3, 75), "a"),
        (DOT, (3001, 3, 75), "a"),
        (DOT, (2, 3001, 75), "b"),
    ],
)
def test_an_operand_that_is_streamed(each_target, small_caches, force, form, shape, side):
    width_of(form, np.float32)
    arrays, product = operands(form, *shape), force(form)
    ((kernel, _),) = product.plan(*arrays).launches
    assert kernel.config.streamed == side
    check(product, *arrays, threads=3)


@pytest.mark.parametrize("form", [PACKED, IN_PLACE])
@pytest.mark.parametrize("rows", [2, 8, 19])
def test_few_rows_by_a_b_from_memory(small_caches, force, form, rows):
    check(force(form), *operands(form, rows, 1061, 403), threads=3, sides=["end"])


def test_strips_of_dot_tiles_by_a_b_from_memory(small_caches, force):
    arrays, product = operands(DOT, 8, 401, 1100), force(DOT)
    ((kernel, _),) = product.plan(*arrays).launches
    assert kernel.config.looks_ahead
    check(product, *arrays, threads=3, sides=["end"])


def test_members_of_a_list_do_not_share_a_packed_b():
    a, bs = whole_numbers(60, 40), [whole_numbers(40, 20) + i for i in range(3)]
    with gs.Handle(threads=1):
        for found, b in zip(gs.grouped_matmul([a] * 3, bs), bs, strict=True):
            assert_identical(found, a @ b)


def test_blocks_of_rows_share_a_packed_b_but_matrices_do_not(small_caches, force):
    a, b = whole_numbers(3, 40, 500).mT, whole_numbers(3, 40, 19)
    assert_identical(force(PACKED)(a, b), a @ b)


@each_form
def test_nan_stays_in_its_row_and_column(each_target, force, form):
    a, b = operands(form, 13, width_of(form, np.float32) + 1, 67)
    expected = a @ b
    a[4, 0] = a[12, -1] = b[0, 1] = b[-1, -1] = np.nan
    expected[[4, 12]] = expected[:, [1, -1]] = np.nan
    check(force(form), a, b, expected=expected, sides=["end"])


@each_form
def test_padding_does_not_turn_infinity_into_nan(force, form):
    a, b = map(np.ones_like, operands(form, 13, width_of(form, np.float32) + 1, 67))
    expected = a @ b
    a[4, -1] = b[-1, 1] = expected[4] = expected[:, 1] = np.inf
    check(force(form), a, b, expected=expected)


@each_form
def test_rows_far_apart(force, form, tmp_path):
    """Three rows of A and of the result, and for dot tiles three columns of B."""
    width_of(form, np.float32)
    a, b = operands(form, 3, 3, 67)
    file = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(3, 1 << 30))
    (tmp_path / "sparse").unlink()
    far_a, far_b, out = file[:, :67], file[:, 100:167].T, file[:, 200:203]
    far_a[:], far_b[:], out[:] = a, b, np.nan
    force(form)(far_a, b if form == IN_PLACE else far_b, out=out)
    assert_identical(np.array(out), a @ b)


@each_form
def test_threads_and_workspace_do_not_change_the_bits(force, form):
    columns = 3 * width_of(form, np.float32) - 1 if form in FOLDS else 301
    a, b, product = normal(47, 2500), normal(2500, columns), force(form)
    with gs.Handle(threads=1) as handle:
        expected = product(a, b)
    for threads, limit in ((2, None), (7, None), (3, handle.last_operation.workspace_bytes)):
        with gs.Handle(threads=threads, workspace_limit=limit):
            assert_identical(product(a, b), expected)


@each_float
def test_subnormals(each_target, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    a, b = operands(PACKED, 13, 19, 5, dtype)
    assert_identical(gs.matmul(a * tiny, b), (a @ b) * tiny)


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="sets MXCSR"
)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_callers_floating_point_mode_is_ignored_and_kept(threads):
    libm, mode = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    a, b = normal(200, 200) * np.float32(1e-39), normal(200, 200)
    with gs.Handle(threads=threads):
        expected = gs.matmul(a, b)
        libm.fegetenv(mode)
        usual = mode[7]
        odd = mode[7] = usual | 0x8040 | 0x6000  # flush subnormals, round towards zero
        libm.fesetenv(mode)
        try:
            result = gs.matmul(a, b)
        finally:
            libm.fegetenv(mode)
            after, mode[7] = mode[7], usual
            libm.fesetenv(mode)
    assert after >> 6 == odd >> 6  # below are the flags
    assert expected.all()
    assert_identical(result, expected)
