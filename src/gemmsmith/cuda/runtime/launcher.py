"""Launches a loaded kernel again and again. All that its addresses do not change is made once."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from gemmsmith.cuda.launches import AnyMap, Im2colMap, Launch, TensorMap
from gemmsmith.cuda.runtime import bindings
from gemmsmith.cuda.runtime.bindings import call, checked
from gemmsmith.ir import WORD
from gemmsmith.ir.gpu import RECORD_BYTES

_STAND_IN = 1 << 32
"""A tensor map's address until its first launch."""


def configured(launch: Launch, overlaps: bool) -> Any:
    """With `overlaps`, the kernel may start while the one before it ends, and must wait itself."""
    driver, attributes = bindings.driver(), []
    config, kinds = driver.CUlaunchConfig(), driver.CUlaunchAttributeID
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    if launch.cluster_size > 1 or launch.preferred_cluster_size:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = launch.cluster_size, 1, 1
    if launch.preferred_cluster_size:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION
        shape = attribute.value.preferredClusterDim
        shape.x, shape.y, shape.z = launch.preferred_cluster_size, 1, 1
    if overlaps:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class GpuLauncher:
    """The driver copies the parameters at each launch, so one set of them serves every launch."""

    def __init__(self, context: Any, function: Any, launch: Launch, overlaps: bool) -> None:
        self._driver, self._context, self._function = bindings.driver(), context, function
        self._config, self._lock = configured(launch, overlaps), threading.Lock()
        self._addresses: Sequence[int] = ()
        self._stream = 0

        self._maps = EncodedMaps(launch.maps)
        places = list(self._maps.places)
        count, self._buffers = launch.buffers + len(launch.numbers), slice(launch.buffers)
        self._words = (ctypes.c_uint64 * count)(*[0] * launch.buffers, *launch.numbers)
        places += [ctypes.addressof(self._words) + i * WORD for i in range(count)]
        self._pointers = (ctypes.c_void_p * len(places))(*places)
        self._parameters = ctypes.addressof(self._pointers)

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
        self._maps.point_at(addresses)
        self._words[self._buffers] = self._addresses = addresses  # type: ignore[call-overload]


class EncodedMaps:
    """Tensor maps as the driver encodes them, side by side. Their context must be current."""

    def __init__(self, maps: Sequence[AnyMap]) -> None:
        self._records = ctypes.create_string_buffer((len(maps) + 1) * RECORD_BYTES)
        first = -(-ctypes.addressof(self._records) // RECORD_BYTES) * RECORD_BYTES
        self.places = range(first, first + len(maps) * RECORD_BYTES, RECORD_BYTES)
        self._maps = [
            (_encoded(map, place), map.buffer, map.offset, _flags(map, place))
            for map, place in zip(maps, self.places, strict=True)
        ]
        self._replace_address = bindings.driver().cuTensorMapReplaceAddress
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


def _encoded(map: AnyMap, place: int) -> Any:
    """At an aligned place of our own."""
    driver = bindings.driver()
    box: list[Any]
    if isinstance(map, Im2colMap):
        name, itemsize, promotion, steps = "Im2col", 2, 128, (1, *map.steps, 1)
        box = [list(map.lower), list(map.upper), *map.box]
    else:
        name, itemsize, promotion, steps = "Tiled", map.itemsize, map.promotion, (1, 1, 1)
        box = [[driver.cuuint32_t(size) for size in (*map.box, 1)]]
    type = "TFLOAT32" if isinstance(map, TensorMap) and map.rounds else f"UINT{8 * itemsize}"
    encoded = call(
        f"cuTensorMapEncode{name}",
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type}"),
        len(map.shape),
        _STAND_IN,
        [driver.cuuint64_t(size) for size in map.shape],
        [driver.cuuint64_t(stride) for stride in map.strides],
        *box,
        [driver.cuuint32_t(step) for step in steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{itemsize * map.box[0]}B"),
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    ctypes.memmove(place, encoded.getPtr(), RECORD_BYTES)
    return driver.CUtensorMap(_ptr=place)


def _flags(map: AnyMap, place: int) -> ctypes.c_uint64 | None:
    """Drivers up to 13.1 may set a bit that is wrong for a small array. CUTLASS clears it too."""
    is_affected = (
        map.nbytes + min(map.offset, 0) < 128 << 10 and call("cuDriverGetVersion") <= 13010
    )
    return ctypes.c_uint64.from_address(place + WORD) if is_affected else None
