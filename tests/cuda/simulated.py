"""A driver with NVIDIA's interface, for a small GPU that is `emulator.py`.

Device memory is host memory, so the backend runs unchanged, down to the bytes of each call.

A stream's work runs as late as it may: only when the host waits for it, or for something that needs
it. A copy reads and writes pinned memory only then. So a wait that is missing gives wrong numbers.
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
    """For a call of a library, or of a stand-in with a `driver`. It goes to the main stream."""

    def call(self, *arguments):
        driver = getattr(self, "driver", self)
        driver.enqueue(driver.streams[0].handle, work(self, *arguments))

    return call


class Stream:
    def __init__(self):
        self.handle, self.waiting, self.issued = None, collections.deque(), 0

    def add(self, job):
        self.waiting.append(job)
        self.issued += 1

    def run(self, count=None):
        """Until that many of all its jobs are done, or all."""
        while self.issued - len(self.waiting) < (self.issued if count is None else count):
            self.waiting.popleft()()


class Event:
    def __init__(self, is_timed):
        self.is_timed, self.time, self.wait = is_timed, None, lambda: None


class Libraries:
    def __init__(self):
        self.calls = collections.Counter()
        self.memory, self.capacity, self.version = {}, 2**32, 13000
        self.fences, self.pinned, self.homes = {}, {}, {}
        self.objects, self.captured, self.contexts = [None], None, []
        #: In milliseconds. Each kernel takes one.
        self.clock = 0
        names = [name for name in dir(self) if re.match("cu[A-Z]", name)]
        self.bindings = types.SimpleNamespace(
            **{name: functools.partial(self.in_driver, name) for name in names}
        )

    @property
    def depth(self):
        return len(self.contexts)

    @property
    def streams(self):
        """Those of the current context. The main one is the first."""
        return self.contexts[-1].streams

    def enqueue(self, handle, job):
        stream = self.objects[int(handle)]
        assert stream in self.streams, "the stream of another context"
        if self.captured is None:
            stream.add(job)
        else:
            assert stream is self.streams[0]
            self.captured.append(job)

    def dispatch(self, name, *arguments):
        self.calls[name] += 1
        if name.startswith(("cuMem", "cuLaunch", "cuStream", "cuGraph", "cuModule", "cuEvent")):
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

    def host(self, address, size):
        blocks = self.pinned.items()
        assert any(x <= address and address + size <= x + len(y) for x, y in blocks), "not pinned"
        return at(address, size, np.uint8)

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

    def cuDeviceGetUuid(self, device):
        return types.SimpleNamespace(bytes=bytes([int(device)] * 16))

    def cuDeviceGetAttribute(self, which, device):
        return ATTRIBUTES[which]

    def cuDeviceTotalMem(self, device):
        return self.capacity

    def cuPointerGetAttribute(self, which, address):
        return next(n for x, n in self.homes.items() if 0 <= address - x < len(self.memory[x]))

    def cuDevicePrimaryCtxRetain(self, device):
        return self.new(bindings.CUcontext, types.SimpleNamespace(number=int(device), streams=[]))

    def cuStreamCreate(self, flags):
        self.streams.append(stream := Stream())
        stream.handle = self.new(bindings.CUstream, stream)
        return stream.handle

    def cuCtxPushCurrent(self, context):
        self.contexts.append(self.objects[int(context)])

    def cuCtxPopCurrent(self):
        self.contexts.pop()

    def cuCtxSynchronize(self):
        for stream in self.streams:
            self.cuStreamSynchronize(stream.handle)

    def cuStreamSynchronize(self, stream):
        assert self.captured is None
        self.objects[int(stream)].run()

    def cuEventCreate(self, flags):
        assert flags in (0, bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self.new(bindings.CUevent, Event(flags == 0))

    def cuEventDestroy(self, event):
        self.objects[event] = None

    def cuEventRecord(self, handle, stream):
        assert self.captured is None
        event, queue = self.objects[int(handle)], self.objects[int(stream)]
        self.enqueue(stream, lambda: setattr(event, "time", self.clock))
        event.time, event.wait = None, functools.partial(queue.run, queue.issued)

    def cuEventRecordWithFlags(self, handle, stream, flags):
        if self.captured is None:
            assert flags == 0
            return self.cuEventRecord(handle, stream)
        assert flags == bindings.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        self.captured.append(self.objects[handle])

    def cuEventElapsedTime(self, *handles):
        start, end = events = [self.objects[x] for x in handles]
        assert all(x.is_timed and x.time is not None for x in events), "not ready"
        return float(end.time - start.time)

    def cuEventSynchronize(self, event):
        assert self.captured is None
        self.objects[int(event)].wait()

    def cuStreamWaitEvent(self, stream, event, flags):
        assert self.captured is None and flags == 0
        self.enqueue(stream, self.objects[int(event)].wait)

    def cuMemAlloc(self, size):
        assert self.captured is None and size
        if size + sum(map(len, self.memory.values())) > self.capacity:
            raise MemoryError
        fenced = np.full(size + 3 * FENCE, 0xFF, np.uint8)  # NaN, or -1
        block = fenced[(start := FENCE + -fenced.ctypes.data % FENCE) :][:size]
        self.memory[block.ctypes.data] = block
        self.homes[block.ctypes.data] = self.contexts[-1].number
        self.fences[block.ctypes.data] = np.lib.stride_tricks.as_strided(
            fenced[start - FENCE :], (2, FENCE), (size + FENCE, 1)
        )
        return bindings.CUdeviceptr(block.ctypes.data)

    def cuMemHostAlloc(self, size, flags):
        assert self.captured is None and size and flags == 0
        block = np.full(size, 0xFF, np.uint8)
        self.pinned[block.ctypes.data] = block
        return block.ctypes.data

    def require_idle(self):
        """The driver need not wait before it frees memory."""
        assert self.captured is None and not any(stream.waiting for stream in self.streams)

    def cuMemFree(self, address):
        self.require_idle()
        del self.memory[address], self.fences[address], self.homes[address]

    def cuMemFreeHost(self, address):
        self.require_idle()
        del self.pinned[address]

    def copy(self, stream, target, source):
        self.enqueue(stream, functools.partial(np.copyto, target, source))

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        assert self.captured is None
        self.calls["bytes up"] += size
        self.copy(stream, self.device(target, size), self.host(source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        assert self.captured is None
        self.calls["bytes down"] += size
        self.copy(stream, self.host(target, size), self.device(source, size))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        assert abs(target - source) >= size
        assert all(
            self.cuPointerGetAttribute(0, x) == self.contexts[-1].number for x in (target, source)
        )
        self.copy(stream, self.device(target, size), self.device(source, size))

    def cuMemsetD8Async(self, target, byte, size, stream):
        self.enqueue(stream, lambda: self.device(target, size).fill(byte))

    def cuModuleLoadData(self, image):
        return self.new(bindings.CUmodule, emulator.load(image.decode()))

    def cuModuleGetFunction(self, module, name):
        return self.new(bindings.CUfunction, self.objects[int(module)][name.decode()])

    def cuLaunchKernel(
        self, handle, blocks, rows, gz, threads, by, bz, shared, stream, pointers, extra
    ):
        entry, count = self.objects[int(handle)]
        assert blocks > 0 and 0 < rows < 2**16 and 8 * count <= 32_764
        assert (gz, threads, by, bz) == (1, emulator.THREADS, 1, 1)
        words = at(at(pointers, 1, np.int64)[0], count, np.int64).copy()

        def run():
            emulator.run(entry, blocks, rows, words)
            self.clock += 1
            for memory in self.fences.values():
                assert (memory == 0xFF).all(), "a kernel wrote outside its allocation"

        self.enqueue(stream, run)

    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    def cuStreamEndCapture(self, stream):
        jobs, self.captured = self.captured, None
        return self.new(bindings.CUgraph, jobs)

    def cuGraphInstantiate(self, graph, flags):
        return self.new(bindings.CUgraphExec, self.objects[int(graph)])

    def cuGraphLaunch(self, graph, stream):
        for job in self.objects[graph]:
            if isinstance(job, Event):
                self.cuEventRecord(self.objects.index(job), stream)
            else:
                self.enqueue(stream, job)

    def cuGraphDestroy(self, graph):
        self.objects[graph] = None

    cuGraphExecDestroy = cuGraphDestroy
