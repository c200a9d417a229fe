"""Running a compiled program: the memory that a call borrows, and the calls of the driver."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.cpu import guards, threads
from graphkit.backends.cpu.code import SCRATCH_BYTES
from graphkit.backends.cpu.driver import PAUSED
from graphkit.backends.cpu.layout import Layout
from graphkit.backends.cpu.planning import planner_for
from graphkit.backends.interface import Callback, Run, RunFactory, aligned_empty, check_error
from graphkit.backends.residence import all_on_host, mirrors
from graphkit.compiler.schedule import Schedule, Step, build_schedule
from graphkit.ir import FLOAT64, Node, Program

#: Is told how many seconds each step of a schedule took.
Observer = Callable[[Schedule, int, float], None]

_BYTE = np.dtype(np.uint8)
_DriverFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
#: How many programs, and how many sets of sizes for each, are remembered.
_MAX_PROGRAMS, _MAX_SIZES = 128, 64


def load(
    program: Program, residents: Sequence[np.ndarray], observer: Observer | None = None
) -> RunFactory:
    """The CPU backend. With an observer, the driver returns after every step to have it timed."""
    fed_count = len(program.inputs) - len(residents)
    layout_for = _compile(program, fed_count, observer is not None, guards.are_wanted())
    idle: list[_Workspace] = []

    def for_sizes(sizes: Mapping[str, int]) -> Run:
        known, planned_for = tuple(sizes.items()), threads.requested
        layout = layout_for(known, planned_for)

        def run(fed: Sequence[np.ndarray], callbacks: Sequence[Callback]) -> list[np.ndarray]:
            nonlocal layout, planned_for
            if planned_for != threads.requested:
                layout, planned_for = layout_for(known, threads.requested), threads.requested
            if mirrors:
                all_on_host(residents)
            try:
                workspace = idle.pop()
            except IndexError:  # the first call, or one beside or inside another
                workspace = _Workspace(residents, observer)
            try:
                return (workspace.bindings.get(layout) or workspace.bind(layout)).run(
                    fed, callbacks
                )
            finally:
                idle.append(workspace)

        return run

    return for_sizes


@functools.lru_cache(maxsize=_MAX_PROGRAMS)
def _compile(
    program: Program, fed_count: int, step_by_step: bool, is_guarded: bool
) -> Callable[..., Layout]:
    schedule = build_schedule(program)
    planners = [planner_for(step, is_guarded) for step in schedule.steps]

    @functools.lru_cache(maxsize=_MAX_SIZES)
    def layout_for(sizes: tuple[tuple[str, int], ...], thread_count: int | None) -> Layout:
        """The thread count is only a key: the planners ask for it themselves."""
        return Layout(schedule, planners, fed_count, dict(sizes), step_by_step, is_guarded)

    return layout_for


class _Workspace:
    """The memory of one call. All sizes share its arena, which grows to fit the largest."""

    def __init__(self, residents: Sequence[np.ndarray], observer: Observer | None) -> None:
        self._residents, self._observer = residents, observer
        self._scratch = aligned_empty((SCRATCH_BYTES,), _BYTE)
        self._arena = aligned_empty((0,), _BYTE)
        self.bindings: dict[Layout, _Binding] = {}

    def bind(self, layout: Layout) -> _Binding:
        if layout.arena_bytes > len(self._arena) or len(self.bindings) >= _MAX_SIZES:
            self.bindings.clear()
            try:
                self._arena = aligned_empty((max(layout.arena_bytes, len(self._arena)),), _BYTE)
            except MemoryError:
                raise layout.too_large() from None
        kind = _GuardedBinding if layout.is_guarded else _Binding
        binding = kind(layout, self._arena, self._scratch, self._residents, self._observer)
        self.bindings[layout] = binding
        return binding


class _Binding:
    """A layout with the addresses of one workspace filled in."""

    def __init__(
        self,
        layout: Layout,
        arena: np.ndarray,
        scratch: np.ndarray,
        residents: Sequence[np.ndarray],
        observer: Observer | None,
    ) -> None:
        self._layout, self._arena, self._scratch, self._observer = layout, arena, scratch, observer
        self._residents = dict(zip(layout.residents, residents, strict=True))
        self._driver = _DriverFunction(layout.driver)
        self._table = table = layout.table.copy()
        table[layout.arena_words] += arena.ctypes.data
        table[[segment.start + 1 for segment in layout.segments]] = scratch.ctypes.data
        for buffer, array in self._residents.items():
            self._point(buffer, array)
        self._segments = [
            ctypes.c_void_p(table[start:].ctypes.data) for start, _ in layout.segments
        ]
        self._inputs = [self._in_arena(buffer, buffer.shape) for buffer in layout.fed]
        self._outputs = [self._in_arena(*output) for output in layout.schedule.outputs]
        steps = layout.schedule.steps
        self._is_simple = (
            len(self._segments) == 1
            and not (layout.is_parallel or observer or isinstance(steps[-1].work, ir.HostCall))
            and all(view is not None for view in (*self._inputs, *self._outputs))
        )

    def run(self, fed: Sequence[np.ndarray], callbacks: Sequence[Callback]) -> list[np.ndarray]:
        if not self._is_simple:
            return self._run_in_general(fed, callbacks)
        # Small programs spend most of their time in Python, so their path is kept short.
        for position, view in enumerate(self._inputs):
            view[...] = fed[position]
        if status := self._driver(self._segments[0]):
            self._go_on(status)
        return list(map(np.ndarray.copy, self._outputs))

    def _run_in_general(
        self, fed: Sequence[np.ndarray], callbacks: Sequence[Callback]
    ) -> list[np.ndarray]:
        layout, schedule = self._layout, self._layout.schedule
        outside = self._exchange_arrays(fed)
        if layout.is_parallel:
            threads.ensure_started()
        for address, (_, number) in zip(self._segments, layout.segments, strict=True):
            began, step = time.perf_counter(), schedule.steps[number]
            self._go_on(self._driver(address))
            if isinstance(step.work, ir.HostCall):
                self._call_host(step, callbacks[step.work.callback], outside)
            if self._observer:
                self._observer(schedule, number, time.perf_counter() - began)
        pairs = zip(schedule.outputs, self._outputs, strict=True)
        return [outside[buffer] if view is None else view.copy() for (buffer, _), view in pairs]

    def _exchange_arrays(self, fed: Sequence[np.ndarray]) -> dict[Node, np.ndarray]:
        """Stage the small inputs. Return the large ones, and new arrays for the large outputs."""
        layout, outside = self._layout, {}
        for buffer, view, array in zip(layout.fed, self._inputs, fed, strict=True):
            if view is None:
                array = np.asarray(array, order="C")
                outside[buffer] = array if array.flags.aligned else array.copy()
            else:
                view[...] = array
        for (buffer, shape), view in zip(layout.schedule.outputs, self._outputs, strict=True):
            if view is None:
                outside[buffer] = aligned_empty(layout.shape(shape), buffer.dtype)
        for buffer, array in outside.items():
            self._point(buffer, array)
        return outside

    def _call_host(self, step: Step, callback: Callback, outside: dict[Node, np.ndarray]) -> None:
        def array(buffer: Node) -> np.ndarray:
            if buffer in self._layout.offsets:
                return self._in_arena(buffer, buffer.shape)
            found = outside[buffer] if buffer in outside else self._residents[buffer]
            return found.reshape(self._layout.shape(buffer.shape))

        results = callback(*[array(buffer).copy() for buffer in step.reads])
        for buffer, result in zip(step.writes[1:], results, strict=True):
            array(buffer)[...] = result

    def _in_arena(self, buffer: Node, shape: ir.Shape) -> Any:
        """A view of a buffer, or None if it is not in the arena."""
        if buffer not in self._layout.offsets:
            return None
        start, known = self._layout.offsets[buffer], self._layout.shape(shape)
        memory = self._arena[start : start + math.prod(known) * buffer.dtype.itemsize]
        return memory.view(buffer.dtype).reshape(known)

    def _point(self, buffer: Node, array: np.ndarray) -> None:
        address = array.ctypes.data
        for word, offset in self._layout.mentions.get(buffer, ()):
            self._table[word] = address + offset

    def _go_on(self, status: int) -> None:
        """Finish what the driver has begun. Python handles signals in its pauses."""
        while status == PAUSED:
            status = self._driver(self._scratch.ctypes.data)
        if status:
            index, bound = self._scratch.view(FLOAT64)[:2]
            raise check_error(index, int(bound))


class _GuardedBinding(_Binding):
    """Works on copies of the residents, so that they too lie between guard zones."""

    def __init__(self, layout: Layout, arena: np.ndarray, *others: Any) -> None:
        super().__init__(layout, arena, *others)
        self._zones = guards.Zones(arena, layout.offsets, layout.sizes)
        self._written = {buffer for step in layout.schedule.steps for buffer in step.writes}
        self._copies = {
            buffer: self._in_arena(buffer, array.shape)
            for buffer, array in self._residents.items()
            if buffer in layout.offsets
        }
        for buffer, copy in self._copies.items():
            self._point(buffer, copy)

    def run(self, fed: Sequence[np.ndarray], callbacks: Sequence[Callback]) -> list[np.ndarray]:
        self._zones.fill()
        for buffer, copy in self._copies.items():
            copy[...] = self._residents[buffer]
        results = super().run(fed, callbacks)
        self._zones.check()
        for buffer in self._written & self._copies.keys():
            self._residents[buffer][...] = self._copies[buffer]
        return results
