"""Sums over the GPUs of several processes, by NCCL."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from graphkit.backends.cuda.libraries import native
from graphkit.ir import FLOAT32, FLOAT64


class UniqueId(ctypes.Structure):
    """What the processes of a group find each other by."""

    _fields_ = [("internal", ctypes.c_ubyte * 128)]


PROTOTYPES: dict[str, list[Any]] = {
    "ncclGetUniqueId": [c_void_p],
    "ncclCommInitRank": [c_void_p, c_int, UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
}
DTYPES: dict[np.dtype, int] = {FLOAT32: 7, FLOAT64: 8}
_SUM = 0


class Nccl:
    """One process's part in a group. Its GPU must be current in every call."""

    def __init__(self, library: Any) -> None:
        self._call = native.Functions(library, PROTOTYPES, ()).call
        self._communicator = c_void_p()

    def new_name(self) -> bytes:
        """One process makes it, and all join by it."""
        self._call("ncclGetUniqueId", ctypes.byref(name := UniqueId()))
        return bytes(name)

    def join(self, name: bytes, size: int, rank: int) -> None:
        """It waits for the others."""
        place = ctypes.byref(self._communicator)
        self._call("ncclCommInitRank", place, size, UniqueId.from_buffer_copy(name), rank)

    def add_up(self, source: int, target: int, count: int, dtype: np.dtype, stream: int) -> None:
        """Put on a stream the sum of all processes' `source`."""
        options = DTYPES[dtype], _SUM, self._communicator, stream
        self._call("ncclAllReduce", source, target, count, *options)
