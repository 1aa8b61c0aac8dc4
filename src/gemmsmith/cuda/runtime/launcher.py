"""Launches a loaded kernel again and again. All that its addresses do not change is made once."""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

from gemmsmith.cuda.launches import AnyMap, Im2colMap, Launch
from gemmsmith.cuda.runtime import bindings
from gemmsmith.cuda.runtime.bindings import call, checked
from gemmsmith.ir import WORD
from gemmsmith.ir.gpu import RECORD_BYTES

_STAND_IN = 1 << 32
"""A tensor map's address until its first launch."""

_MOST_TURNS = 4


def configured(launch: Launch, overlaps: bool) -> Any:
    """With `overlaps`, the kernel may start while the one before it ends, and must wait itself."""
    driver = bindings.driver()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    attributes = _attributes(driver, launch.cluster_size, launch.preferred_cluster_size, overlaps)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _attributes(driver: Any, cluster: int, preferred: int, overlaps: bool) -> list[Any]:
    attributes, kinds = [], driver.CUlaunchAttributeID
    if cluster > 1 or preferred:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
    if preferred:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION
        shape = attribute.value.preferredClusterDim
        shape.x, shape.y, shape.z = preferred, 1, 1
    if overlaps:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    return attributes


class Parameters:
    """A kernel's, as they were last launched. The driver copies them, so they can then change."""

    def __init__(self, context: Any, function: Any, like: Launch, overlaps: bool) -> None:
        self.fresh = partial(Parameters, context, function, like, overlaps)
        self._driver, self._context, self._function = bindings.driver(), context, function
        self._config, self._lock = configured(like, overlaps), threading.Lock()
        self._launch: Launch | None = None
        self._addresses: Sequence[int] = ()
        self._stream = 0

        self._maps = EncodedMaps(len(like.maps))
        count, self._buffers = like.buffers + len(like.numbers), slice(like.buffers)
        self._words = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self._words)
        self._pointers = array("Q", [*self._maps.places, *range(first, first + count * WORD, WORD)])
        self._start, _ = self._pointers.buffer_info()

    def run(self, launch: Launch, addresses: Sequence[int], stream: int) -> bool:
        """Gives whether they were another launch's."""
        driver = self._driver
        with self._lock:
            if (pushed := driver.cuCtxPushCurrent(self._context))[0]:
                checked("cuCtxPushCurrent", pushed)
            try:
                if is_new := launch is not self._launch:
                    self._resize(launch)
                if addresses != self._addresses:
                    self._point_at(addresses)
                if stream != self._stream:
                    self._config.hStream = self._stream = int(stream)
                done = driver.cuLaunchKernelEx(self._config, self._function, self._start, 0)
            finally:
                driver.cuCtxPopCurrent()
        if done[0]:
            checked("cuLaunchKernelEx", done)
        return is_new

    def _resize(self, launch: Launch) -> None:
        self._launch, self._addresses = None, ()
        self._maps.describe(launch.maps)
        self._words[launch.buffers :] = launch.numbers  # type: ignore[call-overload]
        self._config.gridDimX, self._launch = launch.blocks, launch

    def _point_at(self, addresses: Sequence[int]) -> None:
        self._addresses = ()
        self._maps.point_at(addresses)
        self._words[self._buffers] = self._addresses = addresses  # type: ignore[call-overload]


class GpuLauncher:
    """It starts with parameters that all sizes share, since many sizes are soon left behind.

    If it has to take them back from others a few times, it gets its own.
    """

    __slots__ = ("_launch", "_parameters", "_turns")

    def __init__(self, shared: Parameters, launch: Launch) -> None:
        self._parameters, self._launch, self._turns = shared, launch, 0

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        if self._parameters.run(self._launch, addresses, stream):
            self._turns += 1
            if self._turns == _MOST_TURNS:
                self._parameters = self._parameters.fresh()


class _Record:
    """A tensor map at an aligned `place` of our own."""

    def __init__(self, place: int) -> None:
        self.place, self.handle = place, bindings.driver().CUtensorMap(_ptr=place)
        self.flags = ctypes.c_uint64.from_address(place + WORD)
        self.map: Any = None
        self.address: int | None = None
        self.has_wrong_flag = False


class EncodedMaps:
    """Tensor maps as the driver encodes them, side by side. Their context must be current."""

    def __init__(self, count: int) -> None:
        self._driver = bindings.driver()
        self._memory = (ctypes.c_char * ((count + 1) * RECORD_BYTES))()
        first = -(-ctypes.addressof(self._memory) // RECORD_BYTES) * RECORD_BYTES
        self.places = range(first, first + count * RECORD_BYTES, RECORD_BYTES)
        self._records = list(map(_Record, self.places))

    def __bytes__(self) -> bytes:
        return ctypes.string_at(self.places.start, len(self.places) * RECORD_BYTES)

    def describe(self, maps: Sequence[AnyMap]) -> None:
        for record, map in zip(self._records, maps, strict=True):
            if map != record.map:
                ctypes.memmove(record.place, _encoded(self._driver, map).getPtr(), RECORD_BYTES)
                record.map, record.address = map, None
                record.has_wrong_flag = _gets_wrong_flag(self._driver, map)

    def point_at(self, addresses: Sequence[int]) -> None:
        for record in self._records:
            if (address := addresses[record.map.buffer] + record.map.offset) != record.address:
                if (done := self._driver.cuTensorMapReplaceAddress(record.handle, address))[0]:
                    checked("cuTensorMapReplaceAddress", done)
                if record.has_wrong_flag:
                    record.flags.value &= ~(1 << 21)
                record.address = address


@lru_cache(maxsize=256)
def _encoded(driver: Any, map: AnyMap) -> Any:
    if isinstance(map, Im2colMap):
        corners = list(map.lower), list(map.upper)
        type, *options = _options(driver, map.itemsize, False, map.box[0], 128, (1, *map.steps, 1))
        name, rest = "cuTensorMapEncodeIm2col", (*corners, *map.box, *options)
    else:
        form = map.itemsize, map.rounds, map.box[0], map.promotion, (1, 1, 1)
        type, *options = _options(driver, *form)
        name, rest = "cuTensorMapEncodeTiled", (_narrow(driver, (*map.box, 1)), *options)
    sizes = ([driver.cuuint64_t(x) for x in own] for own in (map.shape, map.strides))
    return call(name, type, len(map.shape), _STAND_IN, *sizes, *rest)


@cache
def _options(
    driver: Any, itemsize: int, rounds: bool, length: int, promotion: int, steps: tuple[int, ...]
) -> tuple[Any, ...]:
    """A map's type of value, and the arguments that follow its box."""
    type = "TFLOAT32" if rounds else f"UINT{8 * itemsize}"
    return (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type}"),
        _narrow(driver, steps),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{itemsize * length}B"),
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@cache
def _narrow(driver: Any, numbers: tuple[int, ...]) -> list[Any]:
    return [driver.cuuint32_t(x) for x in numbers]


def _gets_wrong_flag(driver: Any, map: AnyMap) -> bool:
    """Drivers up to 13.1 may set a bit that is wrong for a small array. CUTLASS clears it too."""
    return _version(driver) <= 13010 and map.nbytes + min(map.offset, 0) < 128 << 10


@cache
def _version(driver: Any) -> int:
    return int(checked("cuDriverGetVersion", driver.cuDriverGetVersion()))
