"""A GPU as one of a group, each with a process of its own, that add up their arrays."""

import numpy as np

from graphkit.backends.cuda.libraries import driver, native, nccl
from graphkit.backends.cuda.runtime import hardware
from graphkit.backends.cuda.runtime.arrays import DeviceArray


class Member:
    """Without NCCL it can only tell which GPU it is."""

    dtypes = tuple(nccl.DTYPES)

    def __init__(self, number: int) -> None:
        self._gpu = hardware.open_gpu(number)
        #: Processes may number the GPUs differently, but this is the same for all.
        self.uuid: bytes = driver.call("cuDeviceGetUuid", driver.call("cuDeviceGet", number)).bytes
        try:
            library = native.find("nccl")
        except (OSError, RuntimeError):  # it is there, but cannot be loaded
            library = None
        self.has_nccl = library is not None
        if self.has_nccl:
            self._nccl = nccl.Nccl(library)

    def new_name(self) -> bytes:
        """A name for a group."""
        with self._gpu.current():
            return self._nccl.new_name()

    def join(self, name: bytes, size: int, rank: int) -> None:
        """All members call it together."""
        with self._gpu.current():
            self._nccl.join(name, size, rank)

    def uploaded(self, array: np.ndarray) -> DeviceArray:
        """A copy on its GPU."""
        copy = DeviceArray.empty(self._gpu, array.shape, array.dtype)
        with self._gpu.current():
            self._gpu.upload(copy.address, array)
        return copy

    def summed(self, array: DeviceArray) -> DeviceArray:
        """The sum of all members' arrays. It does not wait for the GPU."""
        gpu, total = self._gpu, DeviceArray.empty(self._gpu, array.shape, array.dtype)
        with gpu.current():
            self._nccl.add_up(array.address, total.address, array.size, array.dtype, gpu.stream)
        return total
