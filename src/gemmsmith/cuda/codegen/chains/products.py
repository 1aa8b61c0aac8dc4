"""A consumer's products: the first ones from shared memory, and the second from its registers."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.cuda.codegen.chains.config import LONGEST, ChainConfig
from gemmsmith.cuda.codegen.chains.rings import Rings
from gemmsmith.cuda.codegen.hopper import wgmma
from gemmsmith.cuda.codegen.hopper.rings import Ring
from gemmsmith.cuda.codegen.hopper.wgmma import Slab
from gemmsmith.ir import U32, Value, Variable, gpu

_END_OF_BLOCK = """{
.reg .pred p; setp.lt.u32 p, $0, 4; @p bra end_${:uid}; trap; end_${:uid}: }"""


def pin(slabs: Sequence[Slab]) -> None:
    """LLVM computes these registers before this point, and reads them only after it."""
    for slab in slabs:
        gpu.update("", "", slab)


class FirstProducts:
    """`slabs` has one step of each. A stream that a second product reads is released by that."""

    def __init__(self, config: ChainConfig, rings: Rings, consumer: Value) -> None:
        self._config, self._consumer, self._rows = config, consumer, rings.rows
        self._rings = {link.stream: rings.stream(link.stream) for link in config.firsts}
        self.slabs = [wgmma.new_slab(link.product) for link in config.firsts]

    def await_rows(self) -> None:
        self._address = _filled(self._rows)

    def start(self, key: Value) -> None:
        """No key moves the As. If ptxas knew that, it would keep their descriptors, and spill."""
        address = self._address + ir.select(key < LONGEST, 0, key)
        stages = {number: _filled(ring) for number, ring in self._rings.items()}
        wgmma.fence()
        for (product, stream), slab in zip(self._config.firsts, self.slabs, strict=True):
            a = wgmma.descriptor(product.a, address + self._consumer * product.a.nbytes)
            address += self._config.tiling.consumers * product.a.nbytes
            b = wgmma.descriptor(product.bs[0], stages[stream])
            for k in range(0, product.steps * product.atom.step, product.atom.step):
                own = wgmma.advanced(a, product.a, k), wgmma.advanced(b, product.bs[0], k)
                wgmma.multiply(product, slab, *own, adds=k > 0)
        wgmma.commit()

    def finish(self, is_last: Value, pending: int = 0) -> None:
        """So many `pending` groups, which started later, may go on."""
        wgmma.wait((), pending)
        pin(self.slabs)
        for number in self._rings.keys() - {link.stream for link in self._config.seconds}:
            self._rings[number].release_previous()
        with ir.when(is_last):
            self._rows.release_previous()


class SecondProducts:
    """`sums` has each one's accumulators."""

    def __init__(self, config: ChainConfig, rings: Rings, consumer: Value) -> None:
        self._config, self._consumer = config, consumer
        self._rings = {link.stream: rings.stream(link.stream) for link in config.seconds}
        zero, words = ir.constant(0, U32), range(config.tiling.keys // 4)
        self._weights = [[Variable(zero) for _ in words] for _ in range(config.problem.tiles)]
        self.sums: list[Slab] = []

    def clear(self) -> None:
        self.sums = [wgmma.new_slab(link.product) for link in self._config.seconds]

    def take(self, tiles: Sequence[Slab]) -> None:
        """Round the middle's tiles. An accumulator's pairs, in order, are the fragments of an A.

        No second product may be under way.
        """
        format = self._config.seconds[0].product.atom.a
        for weights, tile in zip(self._weights, tiles, strict=True):
            for word, low, high in zip(weights, tile[::2], tile[1::2], strict=True):
                word.value = format.encode(ir.join([low.value, high.value])).view(U32)
        pin([*self._weights, *self.sums])

    def start(self) -> None:
        config = self._config
        stages = {number: _filled(ring) for number, ring in self._rings.items()}
        wgmma.fence()
        work = zip(config.seconds, config.problem.seconds, self.sums, strict=True)
        for (product, stream), second, slab in work:
            b = wgmma.descriptor(product.bs[0], stages[stream])
            for k in range(0, config.tiling.keys, product.atom.step):
                a = [word.value for word in self._weights[second.tile][k // 4 : k // 4 + 4]]
                wgmma.multiply(product, slab, a, wgmma.advanced(b, product.bs[0], k), adds=True)
        wgmma.commit()

    def finish(self, after: Sequence[Slab] = ()) -> None:
        """Wait for them, but only `after` these registers have been computed.

        ptxas moves a wait to the top of its basic block, so a branch that is never taken ends that.
        """
        if after:
            pin(after)
            gpu.assembly(_END_OF_BLOCK, (), [self._consumer])
        wgmma.wait([*self.sums, *after])
        for ring in self._rings.values():
            ring.release_previous()


def _filled(ring: Ring) -> Value:
    with ring.filled_stage() as address:
        return address
