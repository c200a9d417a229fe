"""A schedule for known sizes: its launches as a table for the driver, and its buffers placed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.allocation import MEMORY_BYTES, TooLarge
from graphkit.backends.cpu.codegen import cache
from graphkit.backends.cpu.codegen.code import PARALLEL_CYCLES, Inside, Kernel, Launch
from graphkit.backends.cpu.runtime import threads
from graphkit.backends.cpu.runtime.driver import FIRST_RECORD, Driver, Worker, record_of
from graphkit.backends.cpu.runtime.host_calls import CallHost
from graphkit.backends.cpu.runtime.loops import Planner, buffers_used
from graphkit.backends.runtime import Placement
from graphkit.compiler.memory import byte_count, place_apart, place_buffers
from graphkit.compiler.steps import Repeat, Schedule

#: Inputs and outputs up to this size are copied through the arena, which is quicker than finding
#: an array's address. Larger ones are used where they are.
_MAX_STAGED_BYTES = 2**15
#: What it takes to start a kernel, however little it does.
_LAUNCH_CYCLES = 20
#: Without a launch this large, moving data between the cores' caches may cost more than they save.
_SURE_GAIN = 8 * PARALLEL_CYCLES


class Segment(NamedTuple):
    """One call of the driver: where its words start, and the last step it covers."""

    start: int
    last_step: int


class Table(Placement):
    """The words for the driver. Addresses in the arena are still offsets."""

    def __init__(
        self,
        schedule: Schedule,
        planners: list[Planner],
        overwritable: Mapping[ir.Node, list[ir.Node]],
        fed_count: int,
        sizes: Mapping[str, int],
        step_by_step: bool,
        is_guarded: bool,
    ) -> None:
        super().__init__(schedule, fed_count, sizes)
        self.is_guarded = is_guarded
        launches = [planner(sizes) for planner in planners]
        self._place_buffers(launches, overwritable)
        words = [x for group in launches for item in group for x in (item.kernel, *item.arguments)]
        kernels = [word for word in words if isinstance(word, Kernel)]
        routines = [Driver(), Worker(), *kernels]
        self.driver, _, *addresses = cache.addresses(routines)
        self._addresses = dict(zip(kernels, addresses, strict=True))
        largest = max([x.cycles for group in launches for x in group if x.chunks > 1], default=0)
        self.is_parallel = largest >= PARALLEL_CYCLES and threads.thread_count() > 1
        self.is_marginal = self.is_parallel and largest < _SURE_GAIN
        self.segments: list[Segment] = []
        #: The first segment that overwrites a resident, if any does.
        self.first_updating: int | None = None
        #: For each buffer, the words of the table that point into it, and how far.
        self.mentions: dict[Any, list[tuple[int, int]]] = defaultdict(list)
        #: The calls of Python, by the word at which their records end.
        self.host_calls: dict[int, CallHost] = {}
        self._words: list[int] = []
        self._write_table(launches, step_by_step)
        self.words = np.array(self._words, np.int64)
        in_arena = [word for buffer in self.offsets for word, _ in self.mentions[buffer]]
        self.arena_words = np.array(in_arena, np.intp)

    def too_large(self) -> TooLarge:
        """The error if its buffers do not fit into memory together. It blames the largest."""
        buffers = _written(self.schedule) or self.schedule.inputs
        largest = max(buffers, key=lambda buffer: byte_count(buffer, self.sizes))
        return TooLarge(self.shape(largest.shape), largest.dtype)

    def _place_buffers(self, launches: list[list[Launch]], overwritable: Mapping[Any, Any]) -> None:
        outputs = [buffer for buffer, _ in self.schedule.outputs]
        uses = [list(self.fed), *buffers_used(self.schedule.steps, launches), outputs]
        used = {buffer for buffers in uses for buffer in buffers}
        sizes = {buffer: byte_count(buffer, self.sizes) for buffer in used}
        if self.is_guarded:
            self.offsets, self.arena_bytes = place_apart(sizes)
            return
        large = [buffer for buffer in (*self.fed, *outputs) if sizes[buffer] > _MAX_STAGED_BYTES]
        outside = sum(sizes[buffer] for buffer in set(large).difference(self.fed))
        for buffer in (*self.residents, *large):
            sizes.pop(buffer, None)
        self.offsets, self.arena_bytes = place_buffers(uses, sizes, overwritable)
        if self.arena_bytes + outside > MEMORY_BYTES:
            raise self.too_large()

    def _write_table(self, launches: list[list[Launch]], step_by_step: bool) -> None:
        steps, residents = self.schedule.steps, set(self.residents)
        start, is_updating = 0, False
        for number, (step, group) in enumerate(zip(steps, launches, strict=True)):
            if start == len(self._words):
                self._words += [threads.POOL_ADDRESS, 0, FIRST_RECORD]
            if not (is_updating or residents.isdisjoint(step.writes)):
                is_updating, self.first_updating = True, len(self.segments)
            for launch in group:
                # Updates count as no work, so that Ctrl-C finds all of them made or none.
                cycles = min(launch.cycles, 2**62) + _LAUNCH_CYCLES
                self._write_record(launch, 0 if is_updating else cycles)
                if isinstance(launch.kernel, CallHost):
                    assert not is_updating, "whatever can fail comes before the updates"
                    self.host_calls[len(self._words)] = launch.kernel
            if step_by_step or step is steps[-1]:
                self._words.append(0)
                self.segments.append(Segment(start, number))
                start = len(self._words)

    def _write_record(self, launch: Launch, cycles: int) -> None:
        is_large = launch.chunks > 1 and launch.cycles >= PARALLEL_CYCLES
        words = self._words
        for argument in record_of(launch, is_large and self.is_parallel, cycles):
            if isinstance(argument, int):
                words.append(argument)
            elif isinstance(argument, Kernel):
                words.append(self._addresses[argument])
            else:
                buffer, offset = argument if isinstance(argument, Inside) else (argument, 0)
                self.mentions[buffer].append((len(words), offset))
                words.append(self.offsets.get(buffer, 0) + offset)


def _written(schedule: Schedule) -> list[ir.Node]:
    """The buffers that steps write, those in loops included."""
    bodies = [step.work.body for step in schedule.steps if isinstance(step.work, Repeat)]
    own = [buffer for step in schedule.steps for buffer in step.writes]
    return own + [buffer for body in bodies for buffer in _written(body)]
