"""Running a table: copying the data in, calling the driver, and copying the results out."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.allocation import aligned_empty
from graphkit.backends.buffer import Buffer
from graphkit.backends.compiling import holding_ctrl_c
from graphkit.backends.cpu.runtime import guards, threads
from graphkit.backends.cpu.runtime.driver import PAUSED
from graphkit.backends.cpu.runtime.table import Table
from graphkit.backends.cpu.runtime.trial import Trial
from graphkit.backends.interface import Callback, InterruptedAfterRun, check_error
from graphkit.backends.runtime import Compiled
from graphkit.ir import FLOAT64, INT64, Node

_DriverFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Binding:
    """A table with the addresses of one workspace filled in."""

    def __init__(
        self, table: Table, arena: np.ndarray, scratch: np.ndarray, executable: Compiled
    ) -> None:
        self._table, self._arena, self._scratch = table, arena, scratch
        self._observer = observer = executable.observer
        self._buffers, self._runs = executable.residents, executable.runs_on_host
        self._residents = dict(zip(table.residents, map(Buffer.memory, self._buffers), strict=True))
        self._driver = _DriverFunction(table.driver)
        #: For each buffer that is new in every call, the words that point into it, and how far.
        self._moving: dict[Node, list[tuple[int, int]]] = defaultdict(list)
        self._words = words = self._with_addresses()
        words[[segment.start + 1 for segment in table.segments]] = scratch.ctypes.data
        self._segments = [ctypes.c_void_p(words[start:].ctypes.data) for start, _ in table.segments]
        self._inputs = [self._in_arena(buffer, buffer.shape) for buffer in table.fed]
        self._outputs = [self._in_arena(*output) for output in table.schedule.outputs]
        is_one_call = len(self._segments) == 1 and not table.host_calls
        self._trial = Trial() if table.is_marginal and is_one_call else None
        #: The latest segment and its status. `map` stores that before Python looks for Ctrl-C.
        self._progress = [0, PAUSED]
        self._is_simple = (
            is_one_call
            and not (table.is_parallel or observer)
            and all(view is not None for view in (*self._inputs, *self._outputs))
        )

    def _with_addresses(self) -> np.ndarray:
        table, words, arena = self._table, [*self._table.words], self._arena.ctypes.data
        addresses = {buffer: array.ctypes.data for buffer, array in self._residents.items()}
        addresses |= {buffer: arena + offset for buffer, offset in table.offsets.items()}
        for start, mentions in table.mentions:
            for word, buffer in mentions:
                if buffer in addresses:
                    words[start + word] += addresses[buffer]
                else:
                    self._moving[buffer].append((start + word, words[start + word]))
        return np.array(words, np.int64)

    def run(self, fed: Sequence[np.ndarray], callbacks: Sequence[Callback]) -> list[np.ndarray]:
        """The outputs for these inputs."""
        if not Buffer.are_all_on_host:
            self._fetch()
        try:
            if not self._is_simple:
                return self._run_in_general(fed, callbacks)
            # Small programs spend most of their time in Python, so their path is kept short.
            for position, view in enumerate(self._inputs):
                view[...] = fed[position]
            if status := self._driver(self._segments[0]):
                self._go_on(status, callbacks)
            return list(map(np.ndarray.copy, self._outputs))
        finally:
            self._runs[0] += 1  # only now, or a copy of half its updates would count as fresh

    def _fetch(self) -> None:
        for buffer in self._buffers:
            buffer.read()

    def _run_in_general(
        self, fed: Sequence[np.ndarray], callbacks: Sequence[Callback]
    ) -> list[np.ndarray]:
        table, schedule = self._table, self._table.schedule
        outside = self._exchange_arrays(fed)
        if table.is_parallel:
            threads.ensure_started()
        segments, first = range(len(self._segments)), table.first_updating
        self._progress = progress = [0, PAUSED]
        try:
            if self._observer and first is not None:
                # A timed run returns to Python between its updates, which Ctrl-C must not part.
                self._run_segments(segments[:first], callbacks)
                with holding_ctrl_c():
                    self._run_segments(segments[first:], callbacks)
            else:
                self._run_segments(segments, callbacks)
            pairs = zip(schedule.outputs, self._outputs, strict=True)
            return [outside[buffer] if view is None else view.copy() for (buffer, _), view in pairs]
        except KeyboardInterrupt:
            if first is not None and progress == [segments[-1], 0]:
                raise InterruptedAfterRun from None
            raise

    def _run_segments(self, segments: range, callbacks: Sequence[Callback]) -> None:
        schedule = self._table.schedule
        for segment in segments:
            address, (_, number) = self._segments[segment], self._table.segments[segment]
            began = time.perf_counter()
            self._progress[:] = segment, PAUSED
            self._progress[1:] = map(self._driver, [address])
            self._go_on(self._progress[1], callbacks)
            if trial := self._trial:
                trial.record(time.perf_counter() - began)
                pool = threads.POOL_ADDRESS if trial.uses_threads else threads.NO_POOL_ADDRESS
                self._words[0] = pool
            if self._observer:
                self._observer(schedule, number, time.perf_counter() - began)

    def _exchange_arrays(self, fed: Sequence[np.ndarray]) -> dict[Node, np.ndarray]:
        """Stage the small inputs. Return the large ones, and new arrays for the large outputs."""
        table, outside = self._table, {}
        for buffer, view, array in zip(table.fed, self._inputs, fed, strict=True):
            if view is None:
                array = np.asarray(array, order="C")
                outside[buffer] = array if array.flags.aligned else array.copy()
            else:
                view[...] = array
        for (buffer, shape), view in zip(table.schedule.outputs, self._outputs, strict=True):
            if view is None:
                outside[buffer] = aligned_empty(table.shape(shape), buffer.dtype)
        for buffer, array in outside.items():
            self._point(buffer, array)
        return outside

    def _in_arena(self, buffer: Node, shape: ir.Shape) -> Any:
        """A view of a buffer, or None if it is not in the arena."""
        if buffer not in self._table.offsets:
            return None
        start, known = self._table.offsets[buffer], self._table.shape(shape)
        memory = self._arena[start : start + math.prod(known) * buffer.dtype.itemsize]
        return memory.view(buffer.dtype).reshape(known)

    def _point(self, buffer: Node, array: np.ndarray) -> None:
        address = array.ctypes.data
        for word, offset in self._moving.get(buffer, ()):
            self._words[word] = address + offset

    def _go_on(self, status: int, callbacks: Sequence[Callback]) -> None:
        """Finish what the driver has begun. Python handles signals in its pauses."""
        while status == PAUSED:
            if self._table.host_calls:
                self._call_host(callbacks)
            self._progress[1:] = map(self._driver, [self._scratch.ctypes.data])
            status = self._progress[1]
        if status:
            index, bound = self._scratch.view(FLOAT64)[:2]
            raise check_error(index, int(bound))

    def _call_host(self, callbacks: Sequence[Callback]) -> None:
        """If that is what the driver has paused for."""
        place = int(self._scratch.view(INT64)[2])
        end = place + (self._scratch.ctypes.data - self._words.ctypes.data) // INT64.itemsize
        if call := self._table.host_calls.get(end):
            call.call(callbacks, self._words[end - len(call.buffers) : end].tolist())


class GuardedBinding(Binding):
    """Works on copies of the residents, so that they too lie between guard zones."""

    def __init__(self, table: Table, arena: np.ndarray, *others: Any) -> None:
        super().__init__(table, arena, *others)
        self._zones = guards.Zones(arena, table.offsets, table.sizes)
        self._written = {buffer for step in table.schedule.steps for buffer in step.writes}
        self._copies = {
            buffer: self._in_arena(buffer, array.shape)
            for buffer, array in self._residents.items()
            if buffer in table.offsets
        }

    def run(self, fed: Sequence[np.ndarray], callbacks: Sequence[Callback]) -> list[np.ndarray]:
        self._zones.fill()
        self._fetch()
        for buffer, copy in self._copies.items():
            copy[...] = self._residents[buffer]
        results = super().run(fed, callbacks)
        self._zones.check()
        for buffer in self._written & self._copies.keys():
            self._residents[buffer][...] = self._copies[buffer]
        return results
