"""How a plan shows a GPU's kernels: in words, and as source code."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.backend import chains
from gemmsmith.backend.descriptions import epilogue_of, headline
from gemmsmith.backend.plans import Launch, Printer
from gemmsmith.cuda.codegen import kernels
from gemmsmith.cuda.codegen.ampere.config import AmpereConfig
from gemmsmith.cuda.codegen.chains.config import ChainConfig
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.codegen.scans.config import ScanConfig
from gemmsmith.cuda.codegen.scatters import IndexConfig
from gemmsmith.cuda.plan.hopper import family
from gemmsmith.cuda.plan.kernels import KernelPlan
from gemmsmith.jit import cache, compiler

_Details = Iterator[tuple[str, str]]


def _source(launch: Launch, form: str) -> str:
    template, _ = kernels.lift(launch.kernel.config, len(launch.kernel.maps), len(launch.buffers))
    if form == "ptx":
        return kernels.ptx(template)
    with cache.lock:
        return compiler.optimised_ir(kernels.generate(template))


def _describe(kernel: KernelPlan) -> tuple[str, _Details]:
    if isinstance(kernel.config, ChainConfig):
        return chains.headline(kernel.config.problem), _details(kernel)
    if isinstance(kernel.config, IndexConfig):
        return kernel.config.problem.headline, _details(kernel)
    return headline(kernel.config.problem), _details(kernel)


def _details(kernel: KernelPlan) -> _Details:
    config = kernel.config
    if isinstance(config, HopperConfig):
        yield from _of_hopper(config, kernel)
    elif isinstance(config, ChainConfig):
        yield from _of_chain(config)
    elif isinstance(config, AmpereConfig):
        yield from _of_ampere(config)
    elif isinstance(config, IndexConfig):
        yield "step", config.step
    else:
        yield "method", kernel.family
        yield from _of_scan(config)
    if isinstance(config, HopperConfig | AmpereConfig):
        yield "epilogue", "; ".join(epilogue_of(config.problem))
        yield "arrays", ", ".join(config.accesses)
    yield "blocks", f"{kernel.blocks}, of {kernel.threads} threads"
    for name, ratio in kernel.alternatives:
        yield "lost", f"{name}: estimated to take {ratio:.2f} times as long"


def _of_hopper(config: HopperConfig, kernel: KernelPlan) -> _Details:
    tiling = config.tiling
    remarks = ", operands swapped" * config.is_transposed + " (tuned)" * kernel.is_tuned
    remarks = ", sums transposed" * bool(config.shared.sum_bytes) + remarks
    yield "tile", f"{tiling.rows} x {tiling.columns}, {tiling.schedule}{remarks}"
    for atom in dict.fromkeys(family(config, product) for product in config.passes):
        yield "atom", f"{atom}, over {config.shared.stages} stages filled by TMA"
    fallback = f"{tiling.blocks} x 1" if kernel.fallback or config.may_split_cluster else "none"
    yield "cluster", "{} x {} preferred; fallback {}".format(*tiling.cluster, fallback)
    if run := config.order.run_columns:
        yield "runs", f"of {run} columns{', with staggered consumers' * config.is_staggered}"
    if depth := config.order.slice_depth:
        yield "split-K", f"{config.problem.shape[0]} slices of {depth}"


def _of_chain(config: ChainConfig) -> _Details:
    manner = "overlapped" if config.tiling.overlaps else "in order"
    yield "tile", f"{config.problem.tile_rows} rows x {config.tiling.keys} keys, {manner}"
    products = (link.product for link in (*config.firsts, *config.seconds))
    for atom in dict.fromkeys(x.atom.opcode(x.columns) for x in products):
        yield "atom", atom
    stages = " and ".join(str(count) for _, count in config.shared.rings[:-1])
    yield "stages", f"{stages}, filled by TMA"
    yield from chains.details(config.problem)


def _of_ampere(config: AmpereConfig) -> _Details:
    tile = config.tile
    each = f"{tile.warp.rows * tile.repeats} x {tile.warp.columns}"
    yield "tile", f"{tile.rows} x {tile.columns}, and {each} for each warp"
    for atom, *loadings, _ in dict.fromkeys(config.terms):
        yield "atom", f"{atom.name}, over {config.stages} stages"
        for side, (_, format, vector, strategy, mechanism) in zip("AB", loadings, strict=True):
            yield f"loads {side}", f"{mechanism}, {strategy}, {vector * format.itemsize} bytes"


def _of_scan(config: ScanConfig) -> _Details:
    if config.repairers is not None:
        return
    tile, repeats = config.tile, config.walk.repeats
    yield "tile", f"{tile.lines} x {tile.span}, in runs of {tile.run}; {repeats or 1} to a block"
    for name, access in [*(("loads", x) for x in config.loads), ("stores", config.stores)]:
        direction = "across" if access.is_across else "along"
        yield name, f"{'vectors' if access.is_vector else 'scalars'}, {direction} the lines"
    if config.state_buffer is not None:
        yield "carries", f"by look-back over {config.walk.chunks} chunks"


PRINTER = Printer(("llvm", "ptx"), _source, _describe)
