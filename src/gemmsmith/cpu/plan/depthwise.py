"""The tiles of the direct kernels for depthwise convolution and thin groups."""

from __future__ import annotations

from gemmsmith.cpu.codegen.atoms import Atom
from gemmsmith.cpu.codegen.tiles import DepthwiseTiling
from gemmsmith.cpu.targets import Target
from gemmsmith.kernel.patches import MAX_TAPS_COMPILED, Windows
from gemmsmith.kernel.problem import Problem


def depthwise_tiling(problem: Problem, target: Target) -> DepthwiseTiling:
    (a, b, _), atom = problem.terms[0], Atom.widest(target, problem.dtype)
    if b.windows:
        return _along_rows(problem, b.windows, atom)
    assert a.windows
    choose = _weight_gradient if a.windows.is_transposed else _across_channels
    return choose(problem, a.windows, atom, target.registers)


def _along_rows(problem: Problem, windows: Windows, atom: Atom) -> DepthwiseTiling:
    """Channels by pixels. An image with several rows goes in bands of them."""
    *outer, last = (axis.slide for axis in windows.axes)
    if outer and outer[-1].taps <= MAX_TAPS_COMPILED and outer[-1].outputs >= 4:
        channels, band = 4 if problem.columns < 512 else 1, _seven_or_eight(outer[-1].outputs)
        return DepthwiseTiling(atom, (channels,), (atom.lanes,), kernel="along rows", together=band)
    is_narrow = last.outputs <= atom.lanes
    height, vectors = (1, 4) if problem.rows < 3 else (8, 1) if is_narrow else (4, 2)
    return DepthwiseTiling(atom, (height,), (vectors * atom.lanes,), kernel="along rows")


def _across_channels(
    problem: Problem, windows: Windows, atom: Atom, registers: int
) -> DepthwiseTiling:
    """Pixels by channels. Memory is faster where a tile takes more of each pixel."""
    last, is_shuffled = windows.axes[-1].slide, 1 < windows.channels < atom.lanes
    height, vectors = _seven_or_eight(last.outputs), 1
    is_strided = last.stride > 1 and windows.channels == 1
    if problem.columns % (2 * atom.lanes) == 0 and not is_shuffled:
        if is_strided and registers < 32:  # its pixels share few loads
            height, vectors = (4, 2) if problem.columns % (4 * atom.lanes) else (2, 4)
        elif 2 * (height + min(last.taps, MAX_TAPS_COMPILED)) < registers - 6:
            vectors = 2
    # Strided tiles of whole cache lines have so many loads under way that prefetches only queue.
    prefetches = not is_strided or atom.type.bits * atom.lanes < 512
    sizes = (height,), (vectors * atom.lanes,)
    return DepthwiseTiling(atom, *sizes, kernel="across channels", prefetches=prefetches)


def _weight_gradient(
    problem: Problem, windows: Windows, atom: Atom, registers: int
) -> DepthwiseTiling:
    """Taps and the outputs of a group, by channels. A tile has a row of the filter's taps."""
    taps = windows.axes[-1].slide.taps
    room = 3 * registers // 4 // (taps if taps <= MAX_TAPS_COMPILED else 1)
    room = 1 << room.bit_length() - 1
    outputs = min(windows.channels, room)
    sizes = (32 * windows.channels,), (min(room // outputs, 4) * atom.lanes,)
    return DepthwiseTiling(atom, *sizes, kernel="weight gradient", together=outputs)


def _seven_or_eight(size: int) -> int:
    """Whichever wastes less of the last tile."""
    return 7 if -size % 7 < -size % 8 else 8
