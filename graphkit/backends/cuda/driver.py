"""The few calls of NVIDIA's driver that graphkit makes."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

#: Handles, addresses on either side, and places for results are all pointers.
_P = c_void_p
PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, _P],
    "cuDriverGetVersion": [_P],
    "cuDeviceGetCount": [_P],
    "cuDeviceGet": [_P, c_int],
    "cuDeviceGetName": [_P, c_int, c_int],
    "cuDeviceGetAttribute": [_P, c_int, c_int],
    "cuDeviceTotalMem_v2": [_P, c_int],
    "cuDevicePrimaryCtxRetain": [_P, c_int],
    "cuCtxPushCurrent_v2": [_P],
    "cuCtxPopCurrent_v2": [_P],
    "cuCtxSynchronize": [],
    "cuPointerGetAttribute": [_P, c_int, _P],
    "cuStreamCreate": [_P, c_uint],
    "cuStreamSynchronize": [_P],
    "cuMemAlloc_v2": [_P, c_size_t],
    "cuMemFree_v2": [_P],
    "cuMemcpyHtoDAsync_v2": [_P, _P, c_size_t, _P],
    "cuMemcpyDtoHAsync_v2": [_P, _P, c_size_t, _P],
    "cuMemcpyDtoDAsync_v2": [_P, _P, c_size_t, _P],
    "cuMemsetD8Async": [_P, c_ubyte, c_size_t, _P],
    "cuModuleLoadData": [_P, c_char_p],
    "cuModuleGetFunction": [_P, _P, c_char_p],
    "cuLaunchKernel": [_P, *[c_uint] * 7, _P, _P, _P],
    "cuStreamBeginCapture_v2": [_P, c_int],
    "cuStreamEndCapture": [_P, _P],
    "cuGraphInstantiateWithFlags": [_P, _P, c_uint64],
    "cuGraphLaunch": [_P, _P],
    "cuGraphDestroy": [_P],
    "cuGraphExecDestroy": [_P],
}

#: Constants of cuda.h.
MAX_THREADS_PER_BLOCK, MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 1, 16, 75, 76
POINTER_DEVICE_ORDINAL, STREAM_NON_BLOCKING, CAPTURE_RELAXED, OUT_OF_MEMORY = 9, 1, 2, 2


class Driver:
    """A driver library whose failures are exceptions."""

    def __init__(self, library: Any) -> None:
        self._functions = {name: getattr(library, name) for name in PROTOTYPES}
        for name, function in self._functions.items():
            function.argtypes = PROTOTYPES[name]

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function."""
        if status := self._functions[name](*arguments):
            text = c_char_p(b"unknown error")
            self._functions["cuGetErrorString"](status, byref(text))
            kind = MemoryError if status == OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name} failed: {(text.value or b'').decode()} (CUDA error {status})")

    def get(self, name: str, *arguments: Any, kind: Any = c_uint64) -> int:
        """The result that a function writes to its first argument."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value


@functools.cache
def system_driver() -> Driver:
    """The machine's driver. It raises OSError if there is none."""
    return Driver(ctypes.CDLL("libcuda.so.1"))
