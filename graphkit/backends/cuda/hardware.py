"""One GPU: its memory, its stream, and the kernels and graphs that are loaded on it."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from typing import Any

import numpy as np

from graphkit.backends.cuda import blas, driver, ptx
from graphkit.backends.cuda.launches import Chip
from graphkit.backends.cuda.source import Kernel

#: The toolkit of the cuda extra writes PTX for this version of CUDA, and for GPUs from Turing on.
_CUDA_VERSION, _OLDEST_CAPABILITY = 13, (7, 5)
_THREADS, _BLOCKS_PER_PROCESSOR = 256, 8


def problem_with(number: int) -> str | None:
    """Why a GPU cannot be used, or None if it can."""
    try:
        cuda = driver.system_driver()
        cuda.call("cuInit", 0)
    except OSError:
        return "NVIDIA's driver (libcuda.so.1) is not installed"
    except (AttributeError, RuntimeError) as error:
        return f"NVIDIA's driver cannot be used: {error}"
    if (version := cuda.get("cuDriverGetVersion", kind=c_int) // 1000) < _CUDA_VERSION:
        return f"the driver is for CUDA {version}, and CUDA {_CUDA_VERSION} is needed"
    if not 0 <= number < (count := cuda.get("cuDeviceGetCount", kind=c_int)):
        return f"the driver finds {count}, numbered from 0"
    if (capability := describe(number)[1:3]) < _OLDEST_CAPABILITY:
        return f"its compute capability is {capability}, and {_OLDEST_CAPABILITY} is needed"
    return None


def _device(number: int) -> int:
    return driver.system_driver().get("cuDeviceGet", number, kind=c_int)


def _attribute(number: int, which: int) -> int:
    return driver.system_driver().get("cuDeviceGetAttribute", which, _device(number), kind=c_int)


def describe(number: int) -> tuple[str, int, int, int, int]:
    """A GPU's name, the two parts of its compute capability, its cores, and its memory in MB."""
    cuda, name = driver.system_driver(), ctypes.create_string_buffer(256)
    cuda.call("cuDeviceGetName", name, len(name), _device(number))
    major, minor = [
        _attribute(number, x) for x in (driver.CAPABILITY_MAJOR, driver.CAPABILITY_MINOR)
    ]
    cores = _attribute(number, driver.MULTIPROCESSOR_COUNT) * (
        64 if (major, minor) <= (8, 0) else 128
    )
    memory = cuda.get("cuDeviceTotalMem_v2", _device(number)) // 2**20
    return name.value.decode(), major, minor, cores, memory


class Owned:
    """Memory or a graph on a GPU, which is released when this object goes."""

    def __init__(self, handle: int) -> None:
        self.handle = handle


class Gpu:
    """All work goes through one stream, inside `with gpu.current()`."""

    def __init__(self, number: int) -> None:
        self.number, self._cuda = number, driver.system_driver()
        self._context = self._cuda.get("cuDevicePrimaryCtxRetain", _device(number))
        self._capability, self._lock = describe(number)[1:3], threading.RLock()
        self._functions: dict[Kernel, int] = {}
        #: The garbage collector may run during a capture, which a release would break.
        self._to_release: list[tuple[str, int]] = []
        with self.current():
            self._stream = self._cuda.get("cuStreamCreate", driver.STREAM_NON_BLOCKING)
            if library := blas.find_library():
                self._workspace = self.allocate(blas.WORKSPACE_BYTES)
                self.blas = blas.Blas(library, self._stream, self._workspace.handle)
        self.chip = Chip(
            threads=min(_THREADS, _attribute(number, driver.MAX_THREADS_PER_BLOCK)),
            blocks=_BLOCKS_PER_PROCESSOR * _attribute(number, driver.MULTIPROCESSOR_COUNT),
            has_blas=library is not None,
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        """This thread has the GPU. Other libraries find their own current context afterwards."""
        with self._lock:
            self._cuda.call("cuCtxPushCurrent_v2", self._context)
            try:
                yield
            finally:
                self._cuda.get("cuCtxPopCurrent_v2")

    def wait(self, for_other_libraries: bool = False) -> None:
        """Until the stream, or all streams, are idle."""
        if for_other_libraries:
            self._cuda.call("cuCtxSynchronize")
        else:
            self._cuda.call("cuStreamSynchronize", self._stream)

    # ---- Memory

    def allocate(self, size: int) -> Owned:
        """Uninitialised memory."""
        while self._to_release:
            self._cuda.call(*self._to_release.pop())
        try:
            return self._owned(self._cuda.get("cuMemAlloc_v2", max(size, 1)), "cuMemFree_v2")
        except MemoryError:
            raise MemoryError(
                f"GPU {self.number} has no room for another {size / 2**20:,.0f} MB. The model is "
                "as it was; try a smaller minibatch."
            ) from None

    def _owned(self, handle: int, release: str) -> Owned:
        weakref.finalize(owned := Owned(handle), self._to_release.append, (release, handle))
        return owned

    def upload(self, target: int, array: np.ndarray) -> None:
        """Copy a contiguous array, which may be changed as soon as this returns."""
        if array.size:
            self._on_stream("cuMemcpyHtoDAsync_v2", target, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, source: int) -> np.ndarray:
        """Fill a contiguous array, once the stream's work is done."""
        if array.size:
            self._on_stream("cuMemcpyDtoHAsync_v2", array.ctypes.data, source, array.nbytes)
        self.wait()
        return array

    def copy(self, target: int, source: int, size: int) -> None:
        """From device memory to device memory."""
        self._on_stream("cuMemcpyDtoDAsync_v2", target, source, size)

    def clear(self, target: int, size: int) -> None:
        """Write zeros."""
        self._on_stream("cuMemsetD8Async", target, 0, size)

    def _on_stream(self, name: str, *arguments: Any) -> None:
        self._cuda.call(name, *arguments, self._stream)

    # ---- Kernels and graphs

    def load(self, kernel: Kernel) -> None:
        """Compile a kernel, unless that has been done."""
        if kernel not in self._functions:
            code = ptx.compiled(kernel, self._capability, self.chip.threads)
            module = self._cuda.get("cuModuleLoadData", code)
            name = ptx.entry_name(code)
            self._functions[kernel] = self._cuda.get("cuModuleGetFunction", module, name)

    def launch(self, kernel: Kernel, blocks: int, threads: int, words: Sequence[int]) -> None:
        """Start a loaded kernel. Each of its parameters is one 64-bit word."""
        values = np.array(words, np.int64)
        pointers = values.ctypes.data + values.itemsize * np.arange(len(values))
        grid = blocks, 1, 1, threads, 1, 1, 0
        function, parameters = self._functions[kernel], pointers.ctypes.data
        self._cuda.call("cuLaunchKernel", function, *grid, self._stream, parameters, None)

    def capture(self, issue: Callable[[], None]) -> Owned:
        """A graph of what `issue` puts on the stream. None of it runs."""
        graph = c_void_p()
        self._cuda.call("cuStreamBeginCapture_v2", self._stream, driver.CAPTURE_RELAXED)
        try:
            issue()
        finally:
            self._cuda.call("cuStreamEndCapture", self._stream, byref(graph))
            self._to_release.append(("cuGraphDestroy", graph.value or 0))
        ready = self._cuda.get("cuGraphInstantiateWithFlags", graph, 0)
        return self._owned(ready, "cuGraphExecDestroy")

    def replay(self, graph: Owned) -> None:
        """Run a captured graph."""
        self._on_stream("cuGraphLaunch", graph.handle)


open_gpu = functools.cache(Gpu)
