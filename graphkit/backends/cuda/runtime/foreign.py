"""Other libraries' arrays in GPU memory, through DLPack or the CUDA array interface."""

import math
from typing import Any, NamedTuple

import numpy as np

from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.runtime import hardware
from graphkit.backends.cuda.runtime.arrays import DeviceArray


class Strided(NamedTuple):
    """An array with gaps, or with its axes in another order. It counts in elements of `span`."""

    span: DeviceArray
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def wrapped(data: Any) -> DeviceArray | Strided | np.ndarray:
    """`data`, once its library has written it. If it is empty or misaligned, it is on the host."""
    driver.start()
    if hasattr(type(data), "__dlpack__"):
        from cuda.core.utils import StridedMemoryView

        # Its library makes the side stream wait for it. So a step that is running need not end.
        with (gpu := hardware.open_gpu(int(data.__dlpack_device__()[1]))).current():
            data = StridedMemoryView.from_dlpack(data, int(gpu.transfers.side_stream))
            driver.call("cuStreamSynchronize", gpu.transfers.side_stream)
        address, dtype, shape = data.ptr, data.dtype, tuple(data.shape)
        strides = data.strides and [stride * dtype.itemsize for stride in data.strides]
        if 0 in shape:
            return np.empty(shape, dtype)
    else:
        interface = data.__cuda_array_interface__
        address, dtype = interface["data"][0], np.dtype(interface["typestr"])
        shape, strides = tuple(interface["shape"]), interface.get("strides")
        if 0 in shape:
            return np.empty(shape, dtype)
        number = driver.call("cuPointerGetAttribute", driver.POINTER_DEVICE, address)
        with (gpu := hardware.open_gpu(number)).current():
            gpu.wait(for_other_libraries=True)
    dense = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    if all(n == 1 or a == b for n, a, b in zip(shape, strides or dense, dense, strict=True)):
        return DeviceArray(gpu, address, shape, dtype, data)
    reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below, span = -sum(x for x in reach if x < 0), sum(map(abs, reach)) + dtype.itemsize
    if any(stride % dtype.itemsize for stride in strides):  # a field of a record
        memory = DeviceArray(gpu, address - below, (span,), np.dtype(np.uint8), data)
        return np.ndarray(shape, dtype, np.asarray(memory), below, strides)
    first, length, *steps = [x // dtype.itemsize for x in (below, span, *strides)]
    return Strided(
        DeviceArray(gpu, address - below, (length,), dtype, data), first, shape, (*steps,)
    )
