"""Which copy of a resident array is current: the host's, or one that a device keeps.

A device that has run a program keeps its parameters and learner state, and may have changed them.
Whatever reads or writes such an array on the host asks for it through `on_host`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import numpy as np

#: Arrays up to this size, such as rates and random states, live on the host and travel with a call.
MAX_TRAVELLING_BYTES = 256


class Mirror(Protocol):
    """A device's copy of an array."""

    def hand_over(self, array: np.ndarray) -> None:
        """Bring `array` up to date, and expect it to be changed before the next run."""


#: By the array's id. It is empty unless a GPU is in use.
mirrors: dict[int, Mirror] = {}


def on_host(array: np.ndarray) -> np.ndarray:
    """The same array, with its current value. It may be written to."""
    if mirrors and (mirror := mirrors.get(id(array))) is not None:
        mirror.hand_over(array)
    return array


def all_on_host(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """`on_host` for each."""
    return list(map(on_host, arrays))
