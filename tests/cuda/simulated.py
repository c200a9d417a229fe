"""A driver and a cuBLAS with NVIDIA's C interface, for a tiny GPU that is numba's simulator.

Device memory is host memory, so the backend runs unchanged, down to the bytes of each call.
"""

import collections
import ctypes
import functools
import pickle
import traceback
import types

import numpy as np
from numba import cuda
from numba.cuda.simulator.kernel import FakeCUDAKernel

from graphkit.backends.cuda import blas, driver
from graphkit.backends.cuda.source import MATH_FUNCTIONS

THREADS = 4
ATTRIBUTES = {1: THREADS, 16: 1, 75: 9, 76: 0}
FAULT = 700
#: Python's math raises where a GPU gives NaN or infinity.
NUMPY_NAMES = {"pow": "power"} | {x: f"arc{x[1:]}" for x in MATH_FUNCTIONS if x[0] == "a"}
MATH = types.SimpleNamespace(**{x: getattr(np, NUMPY_NAMES.get(x, x)) for x in MATH_FUNCTIONS})


def image_of(kernel, capability, threads):
    """Stands in for PTX."""
    return b".entry kernel " + pickle.dumps(kernel).hex().encode()


def at(address, count, dtype):
    memory = (ctypes.c_char * (int(count) * np.dtype(dtype).itemsize)).from_address(int(address))
    return np.frombuffer(memory, dtype)


def put(place, value, dtype=np.int64):
    at(place, 1, dtype)[0] = value


def on_stream(work):
    """Such a call is recorded during a capture, and otherwise runs at once."""

    def call(self, *arguments):
        job = work(self, *arguments)
        job() if self.captured is None else self.captured.append(job)

    return call


class Libraries:
    def __init__(self):
        self.calls, self.fault = collections.Counter(), None
        self.memory, self.capacity, self.version = {}, 2**30, 13000
        self.objects, self.captured, self.depth = [None], None, 0
        self.library = types.SimpleNamespace()
        for name, parameters in (driver.PROTOTYPES | blas.PROTOTYPES).items():
            function = functools.partial(self.dispatch, name)
            setattr(self.library, name, ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function))

    def dispatch(self, name, *arguments):
        self.calls[name] += 1
        try:
            if name.startswith(("cuMem", "cuLaunch", "cuStream", "cuGraph", "cuModule", "cublas")):
                assert self.depth, f"{name} without a context"
            return getattr(self, name)(*arguments) or 0
        except Exception:
            self.fault = ctypes.create_string_buffer(traceback.format_exc().encode())
            return FAULT

    def new(self, place, thing):
        put(place, len(self.objects))
        self.objects.append(thing)

    def device(self, address, count, dtype=np.uint8):
        end = address + count * np.dtype(dtype).itemsize
        assert any(x <= address and end <= x + len(y) for x, y in self.memory.items()), "stray"
        assert address % np.dtype(dtype).itemsize == 0
        return at(address, count, dtype)

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorString(self, status, place):
        put(place, ctypes.addressof(self.fault) if status == FAULT else 0)

    def cuDriverGetVersion(self, place):
        put(place, self.version, np.int32)

    def cuDeviceGetCount(self, place):
        put(place, 2, np.int32)

    def cuDeviceGet(self, place, number):
        put(place, number, np.int32)

    def cuDeviceGetName(self, place, length, device):
        ctypes.memmove(place, b"Simulator\0", 10)

    def cuDeviceGetAttribute(self, place, which, device):
        put(place, ATTRIBUTES[which], np.int32)

    def cuDeviceTotalMem_v2(self, place, device):
        put(place, self.capacity)

    def cuPointerGetAttribute(self, place, which, address):
        self.device(address, 1)
        put(place, 0, np.int32)

    def cuDevicePrimaryCtxRetain(self, place, argument=None):
        self.new(place, None)

    cuStreamCreate = cublasCreate_v2 = cuDevicePrimaryCtxRetain

    def cuCtxPushCurrent_v2(self, context):
        self.depth += 1

    def cuCtxPopCurrent_v2(self, place):
        self.depth -= 1

    def cuCtxSynchronize(self, *arguments):
        assert self.captured is None

    cuStreamSynchronize = cublasSetStream_v2 = cublasSetWorkspace_v2 = cuCtxSynchronize

    def cuMemAlloc_v2(self, place, size):
        assert self.captured is None and size
        if size + sum(map(len, self.memory.values())) > self.capacity:
            return driver.OUT_OF_MEMORY
        block = np.full(size, 0xFF, np.uint8)  # NaN, or -1
        self.memory[block.ctypes.data] = block
        return put(place, block.ctypes.data)

    def cuMemFree_v2(self, address):
        assert self.captured is None
        del self.memory[address]

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        assert self.captured is None
        self.calls["bytes up"] += size
        self.device(target, size)[:] = at(source, size, np.uint8)

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        assert self.captured is None
        self.calls["bytes down"] += size
        at(target, size, np.uint8)[:] = self.device(source, size)

    @on_stream
    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        return lambda: np.copyto(self.device(target, size), self.device(source, size))

    @on_stream
    def cuMemsetD8Async(self, target, byte, size, stream):
        return lambda: self.device(target, size).fill(byte)

    def cuModuleLoadData(self, place, image):
        self.new(place, pickle.loads(bytes.fromhex(image.split()[-1].decode())))

    def cuModuleGetFunction(self, place, module, name):
        kernel = self.objects[module]
        function = kernel.function(cuda, MATH)

        def quietly(*arguments):
            with np.errstate(all="ignore"):
                function(*arguments)

        # The simulator swaps `cuda` for its own in the globals of the function that it is given.
        twin = types.FunctionType(
            quietly.__code__, function.__globals__, closure=quietly.__closure__
        )
        self.new(place, (kernel, twin))

    @on_stream
    def cuLaunchKernel(
        self, handle, blocks, gy, gz, threads, by, bz, shared, stream, pointers, extra
    ):
        kernel, function = self.objects[handle]
        assert blocks > 0 and 0 < threads <= THREADS and (gy, gz, by, bz) == (1, 1, 1, 1)
        count = 7 * len(kernel.dtypes)
        words = [
            at(x, 1, np.int64).item() for x in at(pointers, count + kernel.number_count, np.int64)
        ]

        def run():
            places = zip(words[4::7], words[5::7], kernel.dtypes, strict=False)
            # The simulator would copy and wrap plain arrays, which is slow.
            arrays = [Flat(self.device(*place)) for place in places]
            FakeCUDAKernel(function, device=False)[blocks, threads](*arrays, *words[count:])

        return run

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.captured = []

    def cuStreamEndCapture(self, stream, place):
        self.new(place, self.captured)
        self.captured = None

    def cuGraphInstantiateWithFlags(self, place, graph, flags):
        self.new(place, self.objects[graph])

    def cuGraphLaunch(self, graph, stream):
        for job in self.objects[graph]:
            job()

    def cuGraphDestroy(self, graph):
        self.objects[graph] = None

    cuGraphExecDestroy = cuGraphDestroy

    @on_stream
    def gemm(self, dtype, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, count = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
        assert (at(alpha, 1, dtype)[0], at(beta, 1, dtype)[0]) == (1, 0)

        def matrices(address, leading, stride, rows, columns, is_transposed):
            if is_transposed:
                return matrices(address, leading, stride, columns, rows, False).swapaxes(1, 2)
            assert leading >= rows
            span = (count - 1) * stride + (columns - 1) * leading + rows
            strides = np.array([stride, 1, leading]) * np.dtype(dtype).itemsize
            return np.ndarray(
                (count, rows, columns), dtype, self.device(address, span, dtype), 0, strides
            )

        def run():
            with np.errstate(all="ignore"):
                product = matrices(*a, m, k, flip_a) @ matrices(*b, k, n, flip_b)
            matrices(*c, m, n, False)[...] = product

        return run

    cublasSgemmStridedBatched = functools.partialmethod(gemm, np.float32)
    cublasDgemmStridedBatched = functools.partialmethod(gemm, np.float64)


class Flat:
    """A kernel's array. An index outside it raises."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return self.array[index]

    def __setitem__(self, index, value):
        self.array[index] = value
