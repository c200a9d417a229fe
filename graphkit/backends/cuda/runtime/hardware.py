"""One GPU: its memory, its stream, and the kernels and graphs that are loaded on it."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphkit import system
from graphkit.backends.codegen.library import Library
from graphkit.backends.cuda.kernels.entries import Entry
from graphkit.backends.cuda.kernels.launches import Chip
from graphkit.backends.cuda.kernels.machine import machine_for
from graphkit.backends.cuda.kernels.thread import THREADS
from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.libraries.handles import Handles
from graphkit.backends.cuda.runtime.memory import Memory, Owned
from graphkit.backends.cuda.runtime.transfers import Copy, Transfers

#: The libraries of the cuda extra are for this version of CUDA, and for GPUs from Turing on.
_CUDA_VERSION, _OLDEST_CAPABILITY = 13, (7, 5)


def problem_with(number: int) -> str | None:
    """Why a GPU cannot be used, or None if it can."""
    if driver.is_forked:
        return driver.AFTER_A_FORK
    try:
        driver.start()
    except (OSError, RuntimeError) as error:
        return (
            f"NVIDIA's driver ({system.CUDA_DRIVER}) is not installed, or cannot be used: {error}"
        )
    if (version := driver.call("cuDriverGetVersion") // 1000) < _CUDA_VERSION:
        return f"the driver is for CUDA {version}, and CUDA {_CUDA_VERSION} is needed"
    if not 0 <= number < (count := driver.call("cuDeviceGetCount")):
        return f"the driver finds {count}, numbered from 0"
    if (capability := describe(number)[1:3]) < _OLDEST_CAPABILITY:
        return f"its compute capability is {capability}, and {_OLDEST_CAPABILITY} is needed"
    return None


def _attribute(number: int, name: str) -> int:
    which = getattr(driver.ATTRIBUTE, f"CU_DEVICE_ATTRIBUTE_{name}")
    return driver.call("cuDeviceGetAttribute", which, driver.call("cuDeviceGet", number))


def describe(number: int) -> tuple[str, int, int, int, int]:
    """A GPU's name, the two parts of its compute capability, its cores, and its memory in MB."""
    device = driver.call("cuDeviceGet", number)
    name = driver.call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
    major, minor = [_attribute(number, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR")]
    cores = _attribute(number, "MULTIPROCESSOR_COUNT") * (64 if (major, minor) <= (8, 0) else 128)
    return name, major, minor, cores, driver.call("cuDeviceTotalMem", device) // 2**20


def _load_module(ptx: bytes) -> Callable[[str], Any]:
    module = driver.call("cuModuleLoadData", ptx)
    return lambda name: driver.call("cuModuleGetFunction", module, name.encode())


class Gpu:
    """All work goes through its main stream, inside `with gpu.current()`, and runs later."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._context = driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", number))
        self._lock = threading.RLock()
        self.library = Library(machine_for(describe(number)[1:3]), _load_module)
        self.memory, self._is_capturing = Memory(number), False
        with self.current():
            self._stream = driver.call("cuStreamCreate", driver.STREAM_NON_BLOCKING)
            self.transfers = Transfers(self.memory, self._stream)
            self.handles = Handles(self.stream, self.allocate)
        self.chip = Chip(_attribute(number, "MULTIPROCESSOR_COUNT"), self.handles.names)

    @property
    def stream(self) -> int:
        """The main stream, for a library."""
        return int(self._stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        """This thread has the GPU. Other libraries find their own current context afterwards."""
        driver.require_no_fork()  # before the lock, which a thread of the parent may have held
        with self._lock:
            driver.call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                driver.call("cuCtxPopCurrent")

    def wait(self, for_other_libraries: bool = False) -> None:
        """Until the stream, or all streams, are idle."""
        if for_other_libraries:
            driver.call("cuCtxSynchronize")
        else:
            driver.call("cuStreamSynchronize", self._stream)

    # ---- Memory

    def allocate(self, size: int) -> Owned:
        """Uninitialised memory."""
        return self.memory.allocate(size)

    def upload(self, target: int, array: np.ndarray) -> None:
        """Copy a contiguous array, which may be changed as soon as this returns."""
        for piece in Copy(target, array.ctypes.data, array.nbytes).pieces():
            self.transfers.send([piece])  # one at a time, which keeps the pinned memory small

    def download(self, array: np.ndarray, source: int) -> np.ndarray:
        """Fill a contiguous array, once the stream's work is done."""
        self.transfers.fetch(array, source)
        return array

    def copy(self, target: int, source: int, size: int) -> None:
        """From device memory to device memory."""
        if size:
            self._on_stream("cuMemcpyDtoDAsync", target, source, size)

    def clear(self, target: int, size: int) -> None:
        """Write zeros."""
        self._on_stream("cuMemsetD8Async", target, 0, size)

    def _on_stream(self, name: str, *arguments: Any) -> None:
        driver.call(name, *arguments, self._stream)

    # ---- Kernels and graphs

    def launch(self, entry: Entry, blocks: int, rows: int, words: Sequence[int]) -> None:
        """Start an entry that the library has provided."""
        memory = np.zeros(1 + entry.word_count, np.int64)
        memory[: 1 + len(words)] = (
            memory[1:].ctypes.data,
            *words,
        )  # a list of one parameter, then that
        function, grid = self.library.entries[entry.name], (blocks, rows, 1, THREADS, 1, 1, 0)
        driver.call("cuLaunchKernel", function, *grid, self._stream, memory.ctypes.data, 0)

    def record(self, event: Owned) -> None:
        """Have the stream note the time. A graph does so in each replay."""
        flags = driver.RECORD_IN_GRAPH if self._is_capturing else 0
        driver.call("cuEventRecordWithFlags", event.handle, self._stream, flags)

    def capture(self, issue: Callable[[], None]) -> Owned:
        """A graph of what `issue` puts on the stream. None of it runs."""
        driver.call("cuStreamBeginCapture", self._stream, driver.CAPTURE_RELAXED)
        try:
            self._is_capturing = True
            issue()
        finally:
            self._is_capturing = False
            graph = driver.call("cuStreamEndCapture", self._stream)
            recorded = self.memory.owned(graph, "cuGraphDestroy")
        ready = driver.call("cuGraphInstantiate", recorded.handle, 0)
        return self.memory.owned(ready, "cuGraphExecDestroy")

    def replay(self, graph: Owned) -> None:
        """Run a captured graph."""
        self._on_stream("cuGraphLaunch", graph.handle)


open_gpu = functools.cache(Gpu)
