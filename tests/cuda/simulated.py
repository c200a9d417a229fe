"""A driver with NVIDIA's interface, for a small GPU that is `emulator.py`.

Device memory is host memory, so the backend runs unchanged, down to the bytes of each call.
"""

import collections
import ctypes
import ctypes.util
import functools
import re
import types

import numpy as np
import pytest
from cuda.bindings import driver as bindings

from graphkit.backends.codegen import jit
from tests.cuda import emulator

#: Two processors, and compute capability 9.0.
ATTRIBUTES = {16: 2, 75: 9, 76: 0}
FENCE = 256
SUCCESS = bindings.CUresult.CUDA_SUCCESS
HAS_DRIVER = ctypes.util.find_library("cuda") is not None


def image_of(routines, machine, cores):
    """LLVM's text stands in for PTX."""
    return [(bundle, text.encode()) for bundle, text in jit._bundles(routines, machine)]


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
        self.memory, self.capacity, self.version = {}, 2**32, 13000
        self.fences = {}
        self.objects, self.captured, self.depth = [None], None, 0
        names = [name for name in dir(self) if re.match("cu[A-Z]", name)]
        self.bindings = types.SimpleNamespace(
            **{name: functools.partial(self.in_driver, name) for name in names}
        )

    def dispatch(self, name, *arguments):
        self.calls[name] += 1
        if name.startswith(("cuMem", "cuLaunch", "cuStream", "cuGraph", "cuModule")):
            assert self.depth, f"{name} without a context"
        return getattr(self, name)(*arguments)

    def in_driver(self, name, *arguments):
        require_real_signature(name, arguments)
        try:
            result = self.dispatch(name, *arguments)
        except MemoryError:
            return bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return (SUCCESS,) if result is None else (SUCCESS, result)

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

    def cuCtxPushCurrent(self, context):
        self.depth += 1

    def cuCtxPopCurrent(self):
        self.depth -= 1

    def cuCtxSynchronize(self, *arguments):
        assert self.captured is None

    cuStreamSynchronize = cuCtxSynchronize

    def cuMemAlloc(self, size):
        assert self.captured is None and size
        if size + sum(map(len, self.memory.values())) > self.capacity:
            raise MemoryError
        fenced = np.full(size + 3 * FENCE, 0xFF, np.uint8)  # NaN, or -1
        block = fenced[(start := FENCE + -fenced.ctypes.data % FENCE) :][:size]
        self.memory[block.ctypes.data] = block
        self.fences[block.ctypes.data] = np.lib.stride_tricks.as_strided(
            fenced[start - FENCE :], (2, FENCE), (size + FENCE, 1)
        )
        return bindings.CUdeviceptr(block.ctypes.data)

    def cuMemFree(self, address):
        assert self.captured is None
        del self.memory[address], self.fences[address]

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
        return self.new(bindings.CUmodule, emulator.load(image.decode()))

    def cuModuleGetFunction(self, module, name):
        return self.new(bindings.CUfunction, self.objects[int(module)][name.decode()])

    @on_stream
    def cuLaunchKernel(
        self, handle, blocks, rows, gz, threads, by, bz, shared, stream, pointers, extra
    ):
        entry, count = self.objects[int(handle)]
        assert blocks > 0 and 0 < rows < 2**16 and 8 * count <= 32_764
        assert (gz, threads, by, bz) == (1, emulator.THREADS, 1, 1)
        words = at(at(pointers, 1, np.int64)[0], count, np.int64).copy()

        def run():
            emulator.run(entry, blocks, rows, words)
            for memory in self.fences.values():
                assert (memory == 0xFF).all(), "a kernel wrote outside its allocation"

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
