"""A driver and a cuBLAS with NVIDIA's interfaces, for a tiny GPU that is numba's simulator.

Device memory is host memory, so the backend runs unchanged, down to the bytes of each call.
"""

import collections
import ctypes
import ctypes.util
import functools
import pickle
import re
import traceback
import types

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from numba import cuda
from numba.cuda.simulator.kernel import FakeCUDAKernel

from graphkit.backends.cuda.kernels.source import MATH_FUNCTIONS
from graphkit.backends.cuda.libraries import blas

THREADS = 4
ATTRIBUTES = {1: THREADS, 16: 1, 75: 9, 76: 0}
FAULT, SUCCESS = 700, bindings.CUresult.CUDA_SUCCESS
HAS_DRIVER = ctypes.util.find_library("cuda") is not None
#: Python's math raises where a GPU gives NaN or infinity.
NUMPY_NAMES = {"pow": "power"} | {x: f"arc{x[1:]}" for x in MATH_FUNCTIONS if x[0] == "a"}
MATH = types.SimpleNamespace(**{x: getattr(np, NUMPY_NAMES.get(x, x)) for x in MATH_FUNCTIONS})


def image_of(kernel, capability, threads):
    """Stands in for PTX."""
    return b".entry kernel " + pickle.dumps(kernel).hex().encode()


def at(address, count, dtype):
    memory = (ctypes.c_char * (int(count) * np.dtype(dtype).itemsize)).from_address(int(address))
    return np.frombuffer(memory, dtype)


checked = set()


def require_real_signature(name, arguments):
    """NVIDIA's bindings convert the arguments first, and only then look for a driver."""
    if name not in checked and not HAS_DRIVER:
        checked.add(name)
        with pytest.raises(RuntimeError, match=r"libcuda|\bcuda\b|not found"):
            getattr(bindings, name)(*arguments)


def on_stream(work):
    """Such a call is recorded during a capture, and otherwise runs at once."""

    def call(self, *arguments):
        job = work(self, *arguments)
        job() if self.captured is None else self.captured.append(job)

    return call


class Libraries:
    def __init__(self):
        self.calls = collections.Counter()
        self.memory, self.capacity, self.version = {}, 2**30, 13000
        self.objects, self.captured, self.depth = [None], None, 0
        names = [name for name in dir(self) if re.match("cu[A-Z]", name)]
        self.bindings = types.SimpleNamespace(
            **{name: functools.partial(self.in_driver, name) for name in names}
        )
        self.library = types.SimpleNamespace()
        for name, parameters in blas.PROTOTYPES.items():
            function = functools.partial(self.in_blas, name)
            setattr(self.library, name, ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function))

    def dispatch(self, name, *arguments):
        self.calls[name] += 1
        if name.startswith(("cuMem", "cuLaunch", "cuStream", "cuGraph", "cuModule", "cublas")):
            assert self.depth, f"{name} without a context"
        return getattr(self, name)(*arguments)

    def in_driver(self, name, *arguments):
        require_real_signature(name, arguments)
        try:
            result = self.dispatch(name, *arguments)
        except MemoryError:
            return bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return (SUCCESS,) if result is None else (SUCCESS, result)

    def in_blas(self, name, *arguments):
        try:
            self.dispatch(name, *arguments)
        except Exception:
            traceback.print_exc()
            return FAULT
        return 0

    def new(self, kind, thing=None):
        self.objects.append(thing)
        return kind(len(self.objects) - 1)

    def device(self, address, count, dtype=np.uint8):
        end = address + count * np.dtype(dtype).itemsize
        assert any(x <= address and end <= x + len(y) for x, y in self.memory.items()), "stray"
        assert address % np.dtype(dtype).itemsize == 0
        return at(address, count, dtype)

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorString(self, status):
        return b"a simulated error"

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return 2

    def cuDeviceGet(self, number):
        return bindings.CUdevice(number)

    def cuDeviceGetName(self, length, device):
        return b"Simulator\0".ljust(length)

    def cuDeviceGetAttribute(self, which, device):
        return ATTRIBUTES[which]

    def cuDeviceTotalMem(self, device):
        return self.capacity

    def cuPointerGetAttribute(self, which, address):
        self.device(address, 1)
        return 0

    def cuDevicePrimaryCtxRetain(self, device):
        return self.new(bindings.CUcontext)

    def cuStreamCreate(self, flags):
        return self.new(bindings.CUstream)

    def cublasCreate_v2(self, place):
        at(place, 1, np.int64)[0] = 1

    def cuCtxPushCurrent(self, context):
        self.depth += 1

    def cuCtxPopCurrent(self):
        self.depth -= 1

    def cuCtxSynchronize(self, *arguments):
        assert self.captured is None

    cuStreamSynchronize = cublasSetStream_v2 = cublasSetWorkspace_v2 = cuCtxSynchronize

    def cuMemAlloc(self, size):
        assert self.captured is None and size
        if size + sum(map(len, self.memory.values())) > self.capacity:
            raise MemoryError
        block = np.full(size, 0xFF, np.uint8)  # NaN, or -1
        self.memory[block.ctypes.data] = block
        return bindings.CUdeviceptr(block.ctypes.data)

    def cuMemFree(self, address):
        assert self.captured is None
        del self.memory[address]

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        assert self.captured is None
        self.calls["bytes up"] += size
        self.device(target, size)[:] = at(source, size, np.uint8)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        assert self.captured is None
        self.calls["bytes down"] += size
        at(target, size, np.uint8)[:] = self.device(source, size)

    @on_stream
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        return lambda: np.copyto(self.device(target, size), self.device(source, size))

    @on_stream
    def cuMemsetD8Async(self, target, byte, size, stream):
        return lambda: self.device(target, size).fill(byte)

    def cuModuleLoadData(self, image):
        return self.new(bindings.CUmodule, pickle.loads(bytes.fromhex(image.split()[-1].decode())))

    def cuModuleGetFunction(self, module, name):
        kernel = self.objects[int(module)]
        function = kernel.function(cuda, MATH)

        def quietly(*arguments):
            with np.errstate(all="ignore"):
                function(*arguments)

        # The simulator swaps `cuda` for its own in the globals of the function that it is given.
        twin = types.FunctionType(
            quietly.__code__, function.__globals__, closure=quietly.__closure__
        )
        return self.new(bindings.CUfunction, (kernel, twin))

    @on_stream
    def cuLaunchKernel(
        self, handle, blocks, gy, gz, threads, by, bz, shared, stream, pointers, extra
    ):
        kernel, function = self.objects[int(handle)]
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

    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    def cuStreamEndCapture(self, stream):
        jobs, self.captured = self.captured, None
        return self.new(bindings.CUgraph, jobs)

    def cuGraphInstantiate(self, graph, flags):
        return self.new(bindings.CUgraphExec, self.objects[int(graph)])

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
