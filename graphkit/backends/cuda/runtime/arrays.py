"""`DeviceArray`: an input or a result in the memory of a GPU, and handing it to other libraries."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import types
from typing import Any

import numpy as np

from graphkit.backends.cuda.runtime.hardware import Gpu
from graphkit.backends.cuda.runtime.memory import Owned
from graphkit.ir import is_bfloat16

_DLPACK_CUDA, _DLPACK_BFLOAT = 2, 4
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
#: Where a DLTensor has its device, in each kind of capsule. Its kind of number is 12 bytes on.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    """A contiguous array on a GPU. It has as much of NumPy's interface as graphkit needs.

    The GPU's main stream may still have to write it, so whatever reads it goes through that stream.
    """

    gpu: Gpu
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    #: Keeps the memory alive.
    owner: Any
    #: The memory of a result. Another library's array has none.
    block: Owned | None = None

    @staticmethod
    def empty(gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        """One with memory of its own."""
        with gpu.current():
            block, token = gpu.memory.borrow(math.prod(shape) * dtype.itemsize)
        return DeviceArray(gpu, block.handle, shape, dtype, token, block)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size in memory."""
        return self.size * self.dtype.itemsize

    @property
    def is_shared(self) -> bool:
        """Whether another library may use it on a stream of its own."""
        return self.block is None or self.block.is_shared

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        """The same elements in another shape."""
        return dataclasses.replace(self, shape=shape)

    def settled(self) -> DeviceArray:
        """A result, once any library that it was handed to has finished writing it."""
        if self.is_shared:
            with self.gpu.current():
                self.gpu.wait(for_other_libraries=True)
        return self

    # ---- To the host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self.gpu.current():
            array = self.gpu.download(np.empty(self.shape, self.dtype), self.address)
        return np.asarray(array, dtype)

    def item(self) -> Any:
        """Its only element."""
        return np.asarray(self).item()

    def __float__(self) -> float:
        return float(self.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    # ---- To other libraries. Both ways wait for the GPU, so the taker may use any stream.

    def cuda_array_interface(self) -> dict[str, Any]:
        """Version 3 of it."""
        return self._handed_over() | {"data": (self.address if self.size else 0, False)}

    def dlpack_device(self) -> tuple[int, int]:
        """Its kind of device and the number of that."""
        return _DLPACK_CUDA, self.gpu.number

    def dlpack(self, max_version: tuple[int, int] | None) -> Any:
        """A capsule. NumPy makes it, without looking at the elements, and it is then relabelled."""
        interface = self._handed_over() | ({"typestr": "<u2"} if is_bfloat16(self.dtype) else {})
        holder = types.SimpleNamespace(__array_interface__=interface, array=self)
        options: Any = {"max_version": max_version} if max_version else {}  # not in NumPy 2.0
        capsule = np.asarray(holder).__dlpack__(**options)
        name = _capsule_name(capsule)
        place = _capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name]
        (ctypes.c_int32 * 2).from_address(place)[:] = list(self.dlpack_device())
        if is_bfloat16(self.dtype):
            ctypes.c_uint8.from_address(place + 12).value = _DLPACK_BFLOAT
        return capsule

    def _handed_over(self) -> dict[str, Any]:
        assert self.block is not None
        with self.gpu.current():
            self.gpu.wait()
        self.block.is_shared = True
        data = self.address, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}
