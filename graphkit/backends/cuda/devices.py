"""Finding GPUs, and arrays that are on them. Importing this imports nothing of CUDA."""

import functools
import importlib.util
from typing import Any, NamedTuple

import numpy as np

from graphkit.backends.interface import Backend
from graphkit.backends.resources import rank_on_this_machine

#: kDLCUDA and kDLCUDAManaged.
_DLPACK_GPU_KINDS = (2, 13)


class GPUProperties(NamedTuple):
    """What CNTK tells of a GPU. `total_memory` is in MB."""

    device_id: int
    name: str
    version_major: int
    version_minor: int
    cuda_cores: int
    total_memory: int


def holds(data: Any) -> bool:
    """Whether `data` is a result, or another library's array, in the memory of a GPU."""
    if hasattr(type(data), "__dlpack_device__"):
        return data.__dlpack_device__()[0] in _DLPACK_GPU_KINDS
    return hasattr(data, "__cuda_array_interface__")


def wrapped(data: Any) -> Any:
    """Such an array in a form that every backend takes, and that NumPy can copy to the host."""
    from graphkit.backends.cuda import converting
    from graphkit.backends.cuda.runtime import arrays, foreign

    if isinstance(result := getattr(data, "_on_device", None), arrays.DeviceArray):
        return result.settled()
    array = foreign.wrapped(data)
    if isinstance(array, foreign.Strided):
        return converting.contiguous(backend(array.span.gpu.number), array)
    return array


def cast(array: Any, dtype: np.dtype) -> Any:
    """What `wrapped` gave, in another dtype. Nothing checks that its numbers fit."""
    from graphkit.backends.cuda import converting

    if array.dtype == dtype:
        return array
    return converting.cast(backend(array.gpu.number), array, dtype)


def require_gpu(number: int) -> None:
    """Raise a ValueError that says what is missing, unless this GPU can be used."""
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise ValueError(
            f"there is no GPU {number} without graphkit's cuda extra. In a clone, run "
            "pip install '.[cuda]', or use C.cpu()."
        )
    from graphkit.backends.cuda.runtime import hardware

    if problem := hardware.problem_with(number):
        raise ValueError(f"there is no GPU {number}: {problem}. Use C.cpu().")


def gpu_count() -> int:
    """How many GPUs can be used."""
    count = 0
    try:
        while True:
            require_gpu(count)
            count += 1
    except ValueError:
        return count


def own_gpu() -> int:
    """The number of this process's GPU. The ranks on a machine take those that they see in turn."""
    rank = rank_on_this_machine()
    return rank and rank % max(1, gpu_count())


def properties(number: int) -> GPUProperties:
    """Those of a GPU that can be used."""
    from graphkit.backends.cuda.runtime import hardware

    return GPUProperties(number, *hardware.describe(number))


@functools.cache
def backend(number: int) -> Backend:
    """The backend that runs on a GPU."""
    require_gpu(number)
    from graphkit.backends.cuda.backend import CudaBackend
    from graphkit.backends.cuda.runtime import hardware

    return CudaBackend(hardware.open_gpu(number))
