"""NVIDIA's driver as cuda-bindings documents it, on top of the simulator.

Each call is held to the real function's signature and to the results that its docstring lists.
"""

import ctypes
import re
from functools import wraps

import numpy as np
from cuda.bindings import driver as real

from gemmsmith.cuda.launches import Launch
from gemmsmith.cuda.simulator import Simulator, im2col, tma
from gemmsmith.cuda.targets import TARGETS

CAPABILITIES = [(8, 6), (12, 0), (9, 0)]
PROCESSORS = 6


def documented(needs_context=True):
    def decorate(method):
        manual = getattr(real, method.__name__).__doc__
        parameters = [x for x in re.match(r"\w+\((.*)\)", manual)[1].split(",") if x]
        results = re.findall(r"^\w+ : ", manual[manual.index("Returns\n") :], re.MULTILINE)
        assert method.__code__.co_argcount == 1 + len(parameters), method.__name__

        @wraps(method)
        def call(self, *arguments):
            assert self.contexts or not needs_context, f"{method.__name__} has no current context"
            self.calls.append((method.__name__, *arguments))
            if method.__name__ in self.failures:
                return self.failures[method.__name__], *[None] * len(results)
            returned = method(self, *arguments)
            assert (returned is not None) == len(results), method.__name__
            return (real.CUresult.CUDA_SUCCESS, returned)[: 1 + len(results)]

        return call

    return decorate


def host_bytes(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class FakeDriver:
    def __getattr__(self, name):
        """Its types and enumerations are the real ones."""
        assert name.startswith(("CU", "cuuint")), name
        return getattr(real, name)

    def __init__(self):
        self.simulator = Simulator(TARGETS["sm_80"])
        self.contexts, self.calls, self.failures, self.owners = [], [], {}, {}
        self.launched, self.capturing = [], set()
        self.tamper = lambda ptx: ptx

    def called(self, name):
        return [arguments for called, *arguments in self.calls if called == name]

    def array(self, values, ordinal=0, stream=None):
        """Another library's array, with `__cuda_array_interface__`."""
        values = np.ascontiguousarray(values)
        address = self.simulator.allocate(values.nbytes, 0)
        self.simulator.upload(address, values.reshape(-1).view(np.uint8), 0)
        self.owners[address >> 40] = ordinal
        return Foreign(self.simulator, address, values, stream)

    @documented(needs_context=False)
    def cuDeviceGetCount(self):
        return len(CAPABILITIES)

    @documented(needs_context=False)
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    @documented(needs_context=False)
    def cuDeviceGetAttribute(self, attribute, device):
        values = (*CAPABILITIES[int(device)], PROCESSORS)
        return values[["MAJOR", "MINOR", "COUNT"].index(attribute.name[-5:])]

    @documented(needs_context=False)
    def cuDriverGetVersion(self):
        return 13000

    @documented(needs_context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(100 + int(device))

    @documented(needs_context=False)
    def cuPointerGetAttribute(self, attribute, address):
        assert attribute == real.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return self.owners[address >> 40]

    @documented(needs_context=False)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context) - 100)

    @documented()
    def cuCtxPopCurrent(self):
        return real.CUcontext(100 + self.contexts.pop())

    @documented()
    def cuMemAllocAsync(self, size, stream):
        address = self.simulator.allocate(size, stream)
        self.owners[address >> 40] = self.contexts[-1]
        return real.CUdeviceptr(address)

    @documented()
    def cuMemFreeAsync(self, address, stream):
        self.simulator.free(address, stream)

    @documented()
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.simulator.upload(target, host_bytes(source, size), stream)

    @documented()
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        host_bytes(target, size)[:] = self.simulator.download(source, size, stream)

    @documented()
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.simulator.copy(target, source, size, stream)

    @documented()
    def cuMemsetD8Async(self, address, value, size, stream):
        self.simulator.upload(address, np.full(size, value, np.uint8), stream)

    @documented()
    def cuStreamIsCapturing(self, stream):
        return real.CUstreamCaptureStatus(int(stream in self.capturing))

    @documented()
    def cuStreamSynchronize(self, stream):
        pass

    @documented()
    def cuEventCreate(self, flags):
        return real.CUevent(len(self.calls))

    @documented()
    def cuEventRecord(self, event, stream):
        pass

    @documented()
    def cuStreamWaitEvent(self, stream, event, flags):
        pass

    @documented()
    def cuEventDestroy(self, event):
        pass

    @documented()
    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        major, minor = CAPABILITIES[self.contexts[-1]]
        assert int(re.search(rb"\.target sm_(\d+)", image)[1]) <= 10 * major + minor
        return self.contexts[-1], self.tamper(image[:-1].decode()), {"shared bytes": 48 << 10}

    @documented()
    def cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in module[1]
        return module

    @documented()
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        function[2]["shared bytes"] = value

    @documented()
    def cuOccupancyMaxActiveClusters(self, function, config):
        return PROCESSORS // cluster_size(config)

    @documented()
    def cuTensorMapEncodeTiled(self, type, rank, at, shape, strides, box, steps, _, swizzle, a, b):
        shape, strides, box = (tuple(map(int, x)) for x in (shape, strides, box))
        size = int(type.name[-2:].lstrip("T")) // 8
        assert swizzle.name.endswith(f"_{size * box[0]}B")
        made = real.CUtensorMap()
        ctypes.memmove(
            made.getPtr(),
            tma.encoded(at, shape, strides, box[:2], size, "TFLOAT" in type.name),
            128,
        )
        return made

    @documented()
    def cuTensorMapEncodeIm2col(
        self,
        type,
        rank,
        at,
        shape,
        strides,
        lower,
        upper,
        channels,
        pixels,
        steps,
        _,
        swizzle,
        a,
        b,
    ):
        shape, strides, steps = (tuple(map(int, x)) for x in (shape, strides, steps))
        size = int(type.name[-2:]) // 8
        assert rank == len(shape) == len(steps) and swizzle.name.endswith(f"_{size * channels}B")
        made, box = real.CUtensorMap(), (channels, pixels)
        record = im2col.encoded(at, shape, strides, box, lower, upper, steps[1:-1], size)
        ctypes.memmove(made.getPtr(), record, 128)
        return made

    @documented()
    def cuTensorMapReplaceAddress(self, map, address):
        assert map.getPtr() % 64 == address % 16 == 0
        ctypes.c_uint64.from_address(map.getPtr()).value = address

    @documented()
    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        assert (gy, gz, by, bz) == (1, 1, 1, 1)
        self._launch(function, Launch(gx, bx, shared), stream, parameters)

    @documented()
    def cuLaunchKernelEx(self, config, function, parameters, extra):
        sizes = config.gridDimX, config.blockDimX, config.sharedMemBytes, cluster_size(config)
        preferred = cluster_size(config, "PREFERRED_CLUSTER_DIMENSION", "preferredClusterDim", 0)
        self.launched.append((function[1], int(config.hStream)))
        self._launch(
            function,
            Launch(*sizes, preferred_cluster_size=preferred),
            int(config.hStream),
            parameters,
        )

    def _launch(self, function, launch, stream, parameters):
        ordinal, ptx, limits = function
        assert ordinal == self.contexts[-1] and launch.shared_bytes <= limits["shared bytes"]
        sizes = re.findall(r"\.param .*_param_\d+(?:\[(\d+)\])?,?$", ptx, re.MULTILINE)
        pointers = (ctypes.c_void_p * len(sizes)).from_address(parameters)
        values = [
            ctypes.string_at(at, int(size)) if size else ctypes.c_int64.from_address(at).value
            for at, size in zip(pointers, sizes, strict=True)
        ]
        self.simulator.run(ptx, launch, values)


def cluster_size(config, name="ATTRIBUTE_CLUSTER_DIMENSION", field="clusterDim", default=1):
    shapes = [getattr(x.value, field) for x in config.attrs if x.id.name.endswith(name)]
    return shapes[0].x if shapes else default


class Foreign:
    def __init__(self, simulator, address, like, stream):
        self._simulator, self._like = simulator, like
        fields = {"shape": like.shape, "typestr": like.dtype.str, "data": (address, False)}
        self.__cuda_array_interface__ = {"version": 3, "stream": stream, **fields}

    def get(self):
        address = self.__cuda_array_interface__["data"][0]
        data = self._simulator.download(address, self._like.nbytes, 0)
        return data.view(self._like.dtype).reshape(self._like.shape)
