"""Copies between the host and one GPU, all through pinned memory.

A large input goes up on a side stream while the step before it still runs. It lands beside the
arena, which that step is using, and the main stream fetches it from there.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.runtime.memory import Memory

#: The GPU copies one piece while the host copies the next.
_PIECE_BYTES = 2**22
#: The bounds of a dock's size. More than it holds is sent in several loads.
_LEAST_BYTES, _MOST_BYTES = 2**12, 2**28
#: Up to this size, a second stream would cost more than it saves.
_MAX_DIRECT_BYTES = 2**16
_UP, _DOWN, _ACROSS = "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"


class Copy(NamedTuple):
    """Some bytes for the GPU's memory, by address."""

    target: int
    source: int
    size: int
    #: Otherwise the source is on this GPU, and belongs to another library.
    is_from_host: bool = True

    def pieces(self) -> Iterator["Copy"]:
        """The same copy, cut up."""
        for start in range(0, self.size, _PIECE_BYTES):
            size = min(_PIECE_BYTES, self.size - start)
            yield Copy(self.target + start, self.source + start, size, self.is_from_host)


class _Dock:
    """Pinned memory, and as much on the GPU. They are in use until the event `done`."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self.size = memory, 0
        self.done = memory.event(driver.EVENT_WITHOUT_TIME)
        self.grow(_LEAST_BYTES)

    def grow(self, size: int) -> None:
        if size > self.size:
            size = 1 << (size - 1).bit_length()
            self.pinned, self.landing = self._memory.pinned(size), self._memory.allocate(size)
            self.size = size

    def wait(self) -> None:
        driver.call("cuEventSynchronize", self.done.handle)


class Transfers:
    """Two docks take turns, which also keeps the host from running far ahead of the GPU."""

    def __init__(self, memory: Memory, stream: Any) -> None:
        self._stream = stream
        self.side_stream = driver.call("cuStreamCreate", driver.STREAM_NON_BLOCKING)
        self._landed = memory.event(driver.EVENT_WITHOUT_TIME)
        self._docks = [_Dock(memory), _Dock(memory)]

    def send(self, copies: Iterable[Copy]) -> None:
        """Put them on the main stream, in order. The sources may be changed when this returns."""
        load: list[Copy] = []
        size = 0
        for piece in [piece for copy in copies for piece in copy.pieces()]:
            if load and size + _room_for(piece) > _MOST_BYTES:
                self._send_load(load)
                load, size = [], 0
            load.append(piece)
            size += _room_for(piece)
        if load:
            self._send_load(load)

    def _send_load(self, load: Sequence[Copy]) -> None:
        *offsets, total = itertools.accumulate(map(_room_for, load), initial=0)
        dock, onward = self._next_dock(), []
        dock.grow(total)
        for (target, source, size, is_from_host), offset in zip(load, offsets, strict=True):
            pinned, landing = dock.pinned.handle + offset, dock.landing.handle + offset
            if is_from_host:
                ctypes.memmove(pinned, source, size)
                if size <= _MAX_DIRECT_BYTES:
                    onward.append((_UP, target, pinned, size))
                    continue
                driver.call(_UP, landing, pinned, size, self.side_stream)
            else:
                driver.call(_ACROSS, landing, source, size, self.side_stream)
            onward.append((_ACROSS, target, landing, size))
        if any(name == _ACROSS for name, *_ in onward):
            driver.call("cuEventRecord", self._landed.handle, self.side_stream)
            driver.call("cuStreamWaitEvent", self._stream, self._landed.handle, 0)
        for arguments in onward:
            driver.call(*arguments, self._stream)
        driver.call("cuEventRecord", dock.done.handle, self._stream)
        if not all(piece.is_from_host for piece in load):
            driver.call("cuEventSynchronize", self._landed.handle)

    def fetch(self, array: np.ndarray, source: int) -> None:
        """Fill a contiguous array, once the main stream's work is done."""
        start, under_way = 0, list[tuple[_Dock, int, int]]()
        while under_way or start < array.nbytes:
            if len(under_way) < len(self._docks) and start < array.nbytes:
                dock, size = self._next_dock(), min(_PIECE_BYTES, array.nbytes - start)
                with contextlib.suppress(MemoryError):  # a step that has been made must not fail
                    dock.grow(size)
                size = min(size, dock.size)
                driver.call(_DOWN, dock.pinned.handle, source + start, size, self._stream)
                driver.call("cuEventRecord", dock.done.handle, self._stream)
                under_way.append((dock, start, size))
                start += size
            else:
                dock, offset, size = under_way.pop(0)
                dock.wait()
                ctypes.memmove(array.ctypes.data + offset, dock.pinned.handle, size)

    def _next_dock(self) -> _Dock:
        self._docks.reverse()
        self._docks[0].wait()
        return self._docks[0]


def _room_for(piece: Copy) -> int:
    return piece.size + -piece.size % 256
