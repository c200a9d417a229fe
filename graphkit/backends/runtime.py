"""What the backends that compile share: remembering schedules, placements and memory.

    program --the compiler--> schedule --sizes--> placement --memory--> binding --data--> results

Each step is kept, so a call like an earlier one takes only the last.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphkit.backends.buffer import Buffer
from graphkit.backends.interface import Backend, Callback, Executable, Run
from graphkit.backends.schedules import MAX_PROGRAMS, schedule_for
from graphkit.compiler.layouts import preferred_orders, with_orders
from graphkit.compiler.planes import batches_that_matter, free_sides
from graphkit.compiler.preparing import Prepared, split_off_preparation
from graphkit.compiler.steps import Schedule
from graphkit.compiler.target import Target
from graphkit.ir import Program, Shape
from graphkit.ir.sizes import estimate, evaluate

#: How many sets of sizes are remembered for each program.
_MAX_SIZES = 1024
#: Below this many samples, or from this height or width, some convolutions have a better form.
_SMALL_BATCH, _LARGE_SIDE = 4, 224

#: Is given a schedule, the number of a step and its seconds. A GPU adds the steps that ran with it.
Observer: TypeAlias = Callable[..., None]


class Placement:
    """Everything about a run that depends on sizes but not on addresses."""

    #: The memory that a run borrows.
    arena_bytes: int

    def __init__(self, schedule: Schedule, fed_count: int, sizes: Mapping[str, int]) -> None:
        self.schedule, self.sizes = schedule, sizes
        self.fed, self.residents = schedule.inputs[:fed_count], schedule.inputs[fed_count:]

    def shape(self, shape: Shape) -> tuple[int, ...]:
        """A shape with numbers for its symbols."""
        return tuple([evaluate(size, self.sizes) for size in shape])


class CompilingBackend(Backend):
    """A device that runs schedules. Backends that are equal share what they have compiled."""

    target: Target

    def load(
        self, program: Program, residents: Sequence[Buffer], observer: Observer | None = None
    ) -> Compiled:
        return Compiled(self, program, residents, observer)

    def setting(self) -> Hashable:
        """What the user can change that a placement depends on."""
        return None

    def placer(self, schedule: Schedule, fed_count: int) -> Callable[[dict[str, int]], Placement]:
        """The function from sizes to the schedule's placement."""
        raise NotImplementedError

    def allocate(self, size: int, placement: Any) -> Any:
        """An arena of `size` bytes, for this placement and any smaller one."""
        raise NotImplementedError

    def bind(self, placement: Any, arena: Any, executable: Compiled) -> Run:
        """Fill in the addresses."""
        raise NotImplementedError


#: From sizes and the backend's setting to a placement.
_Place: TypeAlias = Callable[[tuple[tuple[str, int], ...], Hashable], Placement]


class _Placers(NamedTuple):
    """For each call, and for what is `prepared` only when the weights have changed."""

    main: _Place
    prepared: Prepared | None = None
    first: _Place | None = None


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _placers(
    backend: CompilingBackend, program: Program, fed_count: int, target: Target
) -> _Placers:
    def placer(schedule: Schedule, fed_count: int) -> _Place:
        place = backend.placer(schedule, fed_count)
        return functools.lru_cache(maxsize=_MAX_SIZES)(lambda sizes, setting: place(dict(sizes)))

    schedule = schedule_for(program, target)
    if (prepared := split_off_preparation(schedule, fed_count)) is None:
        return _Placers(placer(schedule, fed_count))
    return _Placers(placer(prepared.rest, fed_count), prepared, placer(prepared.first, 0))


class Compiled(Executable):
    """A program with its schedule. `observer` is told how many seconds each step took."""

    def __init__(
        self,
        backend: CompilingBackend,
        program: Program,
        residents: Sequence[Buffer],
        observer: Observer | None = None,
    ) -> None:
        super().__init__(program, residents)
        self.backend, self.observer = backend, observer
        #: It counts as a change of every buffer that it updates.
        self.runs_on_host = [0]
        for buffer in self.updated:
            buffer.counters.append(self.runs_on_host)
        wishes = preferred_orders(program, backend.target)
        pairs = zip(program.inputs[self.fed_count :], residents, strict=True)
        orders = {node: buffer.settle(wishes.get(node)) for node, buffer in pairs}
        orders = {node: order for node, order in orders.items() if order != tuple(sorted(order))}
        #: The program that is scheduled, which takes each resident as it lies in memory.
        self.arranged = with_orders(program, orders) if orders else program
        self._batches = batches_that_matter(program, backend.target)
        self._sides = free_sides(program, backend.target)
        self._idle: list[_Workspace] = []

    def target_for(self, sizes: Mapping[str, int]) -> Target:
        """What the program is scheduled for when it runs with these sizes."""
        target = self.backend.target
        if any(evaluate(batch, sizes) < _SMALL_BATCH for batch in self._batches):
            target = dataclasses.replace(target, typical_batch=1)
        if any(sizes.get(side, 0) >= _LARGE_SIDE for side in self._sides):
            target = dataclasses.replace(target, typical_side=_LARGE_SIDE)
        return target

    def for_sizes(self, sizes: Mapping[str, int]) -> Run:
        known, setting, idle = tuple(sizes.items()), self.backend.setting, self._idle
        place, prepared, first = _placers(
            self.backend, self.arranged, self.fed_count, self.target_for(sizes)
        )
        placement = place(known, planned_for := setting())

        def run(fed: Sequence[np.ndarray], callbacks: Sequence[Callback]) -> list[np.ndarray]:
            nonlocal placement, planned_for
            if planned_for != setting():
                placement, planned_for = place(known, setting()), setting()
            try:
                workspace = idle.pop()
            except IndexError:  # the first call, or one beside or inside another
                workspace = _Workspace()
            try:
                owner = self if prepared is None else workspace.up_to_date(self, prepared, first)
                bound = workspace.bindings.get(placement) or workspace.bind(placement, owner)
                return bound(fed, callbacks)
            finally:
                idle.append(workspace)

        return run


class _Workspace:
    """The memory of one call. All sizes share its arena, which grows to fit the largest."""

    def __init__(self) -> None:
        self._arena, self._size = None, -1
        self.bindings: dict[Placement, Run] = {}
        self._kept: dict[int, _Kept] = {}

    def up_to_date(self, executable: Compiled, prepared: Prepared, place: Any) -> Compiled:
        """The executable with the buffers that are kept, which hold what its weights now give."""
        if (kept := self._kept.get(id(prepared))) is None:
            kept = self._kept[id(prepared)] = _Kept(executable, prepared, place)
        return kept.up_to_date()

    def bind(self, placement: Placement, executable: Compiled) -> Run:
        if placement.arena_bytes > self._size or len(self.bindings) >= _MAX_SIZES:
            self.bindings.clear()
        if placement.arena_bytes > self._size:
            self._arena, self._size = None, -1  # the old memory goes first
            self._arena = executable.backend.allocate(placement.arena_bytes, placement)
            self._size = placement.arena_bytes
        self.bindings[placement] = executable.backend.bind(placement, self._arena, executable)
        return self.bindings[placement]


class _Kept:
    """What has been computed from the weights alone. Each call that runs at once has its own."""

    def __init__(self, executable: Compiled, prepared: Prepared, place: _Place) -> None:
        self._prepared, backend = prepared, executable.backend
        nodes = prepared.rest.inputs[executable.fed_count :]
        buffers = dict(zip(nodes, executable.residents, strict=False))
        self._sources, self._version = [buffers[x] for x in prepared.sources], -1
        own = [Buffer.empty([*map(estimate, x.shape)], x.dtype) for x in prepared.kept]
        for buffer in own:
            buffer.settle(None)
        self._user = copy.copy(executable)
        self._user.residents, self._user._idle = [*executable.residents, *own], []
        maker = copy.copy(self._user)
        maker.updated, maker.runs_on_host, maker.observer = own, [0], None
        self._workspace = _Workspace()
        self._make = self._workspace.bind(place((), backend.setting()), maker)

    def up_to_date(self) -> Compiled:
        if (version := sum([x.version for x in self._sources])) != self._version:
            self._make([], ())
            self._version = version
        return self._user
