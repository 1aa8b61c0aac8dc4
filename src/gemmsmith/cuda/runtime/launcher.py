"""Launches a loaded kernel again and again. All that its addresses do not change is made once."""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from gemmsmith.cuda.launches import AnyMap, Im2colMap, Launch
from gemmsmith.cuda.runtime import bindings
from gemmsmith.cuda.runtime.bindings import call, checked
from gemmsmith.ir import WORD
from gemmsmith.ir.gpu import RECORD_BYTES

_STAND_IN = 1 << 32
"""A tensor map's address until its first launch."""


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


@cache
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


class GpuLauncher:
    """The driver copies the parameters at each launch, so one set of them serves every launch."""

    def __init__(self, context: Any, function: Any, launch: Launch, overlaps: bool) -> None:
        self._driver, self._context, self._function = bindings.driver(), context, function
        self._config, self._lock = configured(launch, overlaps), threading.Lock()
        self._addresses: Sequence[int] = ()
        self._stream = 0

        self._maps = EncodedMaps(launch.maps) if launch.maps else None
        count, self._buffers = launch.buffers + len(launch.numbers), slice(launch.buffers)
        self._words = (ctypes.c_uint64 * count)()
        self._words[launch.buffers :] = launch.numbers  # type: ignore[call-overload]
        first, maps = ctypes.addressof(self._words), self._maps.places if self._maps else ()
        self._pointers = array("Q", [*maps, *range(first, first + count * WORD, WORD)])
        self._parameters, _ = self._pointers.buffer_info()

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        driver = self._driver
        with self._lock:
            if (pushed := driver.cuCtxPushCurrent(self._context))[0]:
                checked("cuCtxPushCurrent", pushed)
            try:
                if addresses != self._addresses:
                    self._point_at(addresses)
                if stream != self._stream:
                    self._config.hStream = self._stream = int(stream)
                done = driver.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
            finally:
                driver.cuCtxPopCurrent()
        if done[0]:
            checked("cuLaunchKernelEx", done)

    def _point_at(self, addresses: Sequence[int]) -> None:
        self._addresses = ()
        if self._maps:
            self._maps.point_at(addresses)
        self._words[self._buffers] = self._addresses = addresses  # type: ignore[call-overload]


class EncodedMaps:
    """Tensor maps as the driver encodes them, side by side. Their context must be current."""

    def __init__(self, maps: Sequence[AnyMap]) -> None:
        driver = bindings.driver()
        self._records = (ctypes.c_char * ((len(maps) + 1) * RECORD_BYTES))()
        first = -(-ctypes.addressof(self._records) // RECORD_BYTES) * RECORD_BYTES
        self.places = range(first, first + len(maps) * RECORD_BYTES, RECORD_BYTES)
        self._maps = [
            (_placed(driver, map, place), map.buffer, map.offset, _flags(driver, map, place))
            for map, place in zip(maps, self.places, strict=True)
        ]
        self._replace_address = driver.cuTensorMapReplaceAddress
        self._addresses: Sequence[int] = ()

    def __bytes__(self) -> bytes:
        return ctypes.string_at(self.places.start, len(self.places) * RECORD_BYTES)

    def point_at(self, addresses: Sequence[int]) -> None:
        earlier, self._addresses = self._addresses, ()
        for map, buffer, offset, flags in self._maps:
            if not earlier or addresses[buffer] != earlier[buffer]:
                if (done := self._replace_address(map, addresses[buffer] + offset))[0]:
                    checked("cuTensorMapReplaceAddress", done)
                if flags is not None:
                    flags.value &= ~(1 << 21)
        self._addresses = addresses


def _placed(driver: Any, map: AnyMap, place: int) -> Any:
    """At an aligned place of our own."""
    ctypes.memmove(place, _encoded(driver, map).getPtr(), RECORD_BYTES)
    return driver.CUtensorMap(_ptr=place)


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


def _flags(driver: Any, map: AnyMap, place: int) -> ctypes.c_uint64 | None:
    """Drivers up to 13.1 may set a bit that is wrong for a small array. CUTLASS clears it too."""
    is_affected = _version(driver) <= 13010 and map.nbytes + min(map.offset, 0) < 128 << 10
    return ctypes.c_uint64.from_address(place + WORD) if is_affected else None


@cache
def _version(driver: Any) -> int:
    return int(checked("cuDriverGetVersion", driver.cuDriverGetVersion()))
