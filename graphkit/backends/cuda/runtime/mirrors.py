"""A GPU's copies of parameters and learner state."""

from __future__ import annotations

import math

import numpy as np

from graphkit.backends.buffer import Buffer
from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.runtime.hardware import Gpu


class Mirror:
    """The place of one buffer on one GPU. It never moves, so captured graphs stay valid."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu, self._memory, self._version = gpu, gpu.allocate(size), -1
        self.address = self._memory.handle

    @staticmethod
    def of(buffer: Buffer, gpu: Gpu) -> Mirror:
        """The one that all programs share. It goes with the buffer."""
        if gpu not in buffer.mirrors:
            buffer.mirrors[gpu] = Mirror(gpu, math.prod(buffer.shape) * buffer.dtype.itemsize)
        return buffer.mirrors[gpu]

    def catch_up(self, buffer: Buffer) -> None:
        """Take the buffer's values, unless it has them."""
        if self._version != (version := buffer.version):
            self._gpu.upload(self.address, buffer.memory())
            self._version = version

    def mark_changed(self, buffer: Buffer) -> None:
        """Note that this is the newest copy, once the stream's work is done."""
        buffer.changed_on_device(self._download)
        self._version = buffer.version

    def _download(self, array: np.ndarray) -> None:
        driver.require_no_fork(
            f"a parameter or a learner has its newest values on GPU {self._gpu.number}, and they "
            "were not read before the fork"
        )
        with self._gpu.current():
            self._gpu.download(array, self.address)
