"""Other libraries' arrays in GPU memory, through the CUDA array interface or DLPack."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.runtime import hardware


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    """A contiguous array on a GPU. It has as much of NumPy's interface as feeding needs."""

    gpu: hardware.Gpu
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    #: Keeps the memory alive.
    owner: Any

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size in memory."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        """The same elements in another shape."""
        return dataclasses.replace(self, shape=shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self.gpu.current():
            array = self.gpu.download(np.empty(self.shape, self.dtype), self.address)
        return np.asarray(array, dtype)


def wrapped(data: Any) -> DeviceArray | np.ndarray:
    """`data`, once its library has written it. If it has gaps or is empty, a copy on the host."""
    if (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
        address, dtype = interface["data"][0], np.dtype(interface["typestr"])
        shape, strides = tuple(interface["shape"]), interface.get("strides")
    else:
        from cuda.core.utils import StridedMemoryView

        data = StridedMemoryView.from_dlpack(data, -1)
        address, dtype, shape = data.ptr, data.dtype, tuple(data.shape)
        strides = data.strides and [stride * dtype.itemsize for stride in data.strides]
    if 0 in shape:
        return np.empty(shape, dtype)
    driver.start()
    gpu = hardware.open_gpu(driver.call("cuPointerGetAttribute", driver.POINTER_DEVICE, address))
    with gpu.current():
        gpu.wait(for_other_libraries=True)
    dense = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    if all(n == 1 or a == b for n, a, b in zip(shape, strides or dense, dense, strict=True)):
        return DeviceArray(gpu, address, shape, dtype, data)
    reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below, span = -sum(x for x in reach if x < 0), sum(map(abs, reach)) + dtype.itemsize
    memory = np.asarray(DeviceArray(gpu, address - below, (span,), np.dtype(np.uint8), data))
    return np.ndarray(shape, dtype, memory, below, strides)
