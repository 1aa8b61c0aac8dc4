"""From a kernel's config to its PTX, and the numbers that it is launched with."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.ampere.config import AmpereConfig
from gemmsmith.cuda.codegen.chains.config import ChainConfig
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.codegen.scans.config import ScanConfig
from gemmsmith.cuda.codegen.scatters import IndexConfig, index_loop
from gemmsmith.graph.errors import FusionError
from gemmsmith.ir import I64, WORD, Pointer, Value, gpu
from gemmsmith.jit import cache
from gemmsmith.kernel import parameters

KernelConfig = AmpereConfig | ChainConfig | HopperConfig | IndexConfig | ScanConfig

_PARAMETER_BYTES = 4096
"""What every driver takes. Those that know tensor maps take `_MOST_PARAMETER_BYTES`."""
_MOST_PARAMETER_BYTES = 32764


class Template(NamedTuple):
    """A kernel takes its tensor maps, and then a word for each of its buffers and its slots.

    The words are its parameters, unless it `is_listed`. Then it takes a table and its length, and
    may serve many problems. All their maps come first. Then each has a row, with the number of
    blocks up to its last, and its words.
    """

    config: KernelConfig
    maps: int
    buffers: int
    slots: int
    is_listed: bool


def lift(
    config: KernelConfig, maps: int, buffers: int, is_listed: bool = False
) -> tuple[Template, list[int]]:
    general, numbers = parameters.lift(config)
    is_listed |= not maps and (buffers + len(numbers)) * WORD > _PARAMETER_BYTES
    if maps and maps * gpu.RECORD_BYTES + (buffers + len(numbers)) * WORD > _MOST_PARAMETER_BYTES:
        raise FusionError(
            f"cannot fuse {buffers} arrays and {len(numbers)} numbers into one product on a GPU\n"
            "Split the function in two."
        )
    return Template(general, maps, buffers, len(numbers), is_listed), numbers


def ptx(template: Template) -> str:
    text = cache.assembly(template, partial(generate, template))
    if not isinstance(template.config, ChainConfig | HopperConfig):
        return text
    # These fix the registers at entry, without which ptxas ignores `setmaxnreg`.
    limits = f".maxntid {template.config.tiling.threads}\n.minnctapersm 1\n"
    return text.replace(")\n{", f")\n{limits}{{", 1)


def generate(template: Template) -> ir.Module:
    # A process that finds its kernels on disk never waits for these imports.
    from gemmsmith.cuda.codegen.ampere import main_loop as ampere
    from gemmsmith.cuda.codegen.blackwell.cores import Tcgen05Cores
    from gemmsmith.cuda.codegen.chains.main_loop import chain_loop
    from gemmsmith.cuda.codegen.hopper import main_loop as hopper
    from gemmsmith.cuda.codegen.hopper.cores import WgmmaCores
    from gemmsmith.cuda.codegen.hopper.transposition import TransposingCores
    from gemmsmith.cuda.codegen.idling import exit_if_idle
    from gemmsmith.cuda.codegen.scans.main_loop import scan_loop

    module = ir.Module(template.config.architecture.machine)
    count = template.buffers + template.slots
    records = 0 if template.is_listed else template.maps
    with gpu.kernel(module, 2 if template.is_listed else count, records) as given:
        maps, words, cell = given[:records], given[records:], warps.block_number()
        if template.is_listed:
            if template.config.architecture.overlaps_launches:
                warps.follow_previous_kernel()
            cell, maps, words = _from_table(words[0], words[1], template, cell)
        config = parameters.bind(template.config, lambda slot: words[template.buffers + slot.index])
        if isinstance(config, AmpereConfig | HopperConfig):
            exit_if_idle(config, words)
        if isinstance(config, HopperConfig):
            wgmma = TransposingCores if config.shared.sum_bytes else WgmmaCores
            cores = Tcgen05Cores if config.architecture.has_tcgen05 else wgmma
            hopper.main_loop(cores, config, maps, words, cell if template.is_listed else None)
        elif isinstance(config, AmpereConfig):
            ampere.main_loop(config, words, cell)
        elif isinstance(config, ChainConfig):
            chain_loop(config, maps, words)
        elif isinstance(config, IndexConfig):
            index_loop(config, words, cell)
        else:
            scan_loop(config, words, cell)
    return module


def _from_table(
    start: Value, rows: Value, template: Template, block: Value
) -> tuple[Value, list[Value], list[Value]]:
    """A block's number within its own problem, and that problem's maps and words."""
    count, map_bytes = template.buffers + template.slots, template.maps * gpu.RECORD_BYTES
    table = gpu.in_global(start + rows * map_bytes if map_bytes else start)

    def row(number: Value) -> Pointer:
        return table + number * ((1 + count) * WORD)

    number = ir.first_where(rows, lambda i: row(i).load(I64) > block)
    before = ir.select(number == 0, 0, row(ir.greater(number - 1, 0)).load(I64))
    maps = [start + number * map_bytes + x for x in range(0, map_bytes, gpu.RECORD_BYTES)]
    return block - before, maps, [(row(number) + (1 + i) * WORD).load(I64) for i in range(count)]
