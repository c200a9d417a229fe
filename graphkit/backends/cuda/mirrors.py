"""A GPU's copies of parameters and learner state."""

from __future__ import annotations

import weakref

import numpy as np

from graphkit.backends import residence
from graphkit.backends.cuda.hardware import Gpu

_known: dict[tuple[Gpu, int], Mirror] = {}


class Mirror:
    """The place of one array on one GPU. It never moves, so captured graphs stay valid."""

    def __init__(self, gpu: Gpu, array: np.ndarray) -> None:
        self._gpu, self._memory, self._is_changed = gpu, gpu.allocate(array.nbytes), False
        self.address = self._memory.handle

    def take_over(self, array: np.ndarray) -> None:
        """Make this the current copy."""
        if residence.mirrors.get(id(array)) is not self:
            self._gpu.upload(self.address, residence.on_host(array))
            residence.mirrors[id(array)] = self

    def mark_changed(self, array: np.ndarray) -> None:
        """Note an update, even if a user's function has read the array during the run."""
        residence.mirrors[id(array)], self._is_changed = self, True

    def hand_over(self, array: np.ndarray) -> None:
        """Make the host's the current copy."""
        with self._gpu.current():
            if self._is_changed:
                self._gpu.download(array, self.address)
            self._is_changed = False
            residence.mirrors.pop(id(array), None)


def mirror_of(array: np.ndarray, gpu: Gpu) -> Mirror:
    """The one that all programs share. It goes with the array."""
    if (key := (gpu, id(array))) not in _known:
        _known[key] = Mirror(gpu, array)
        weakref.finalize(array, _forget, key)
    return _known[key]


def _forget(key: tuple[Gpu, int]) -> None:
    del _known[key]
    residence.mirrors.pop(key[1], None)
