"""A schedule for known sizes: its launches as a table for the driver, and its buffers placed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.backends.allocation import MEMORY_BYTES, TooLarge
from graphkit.backends.cpu.codegen import cache
from graphkit.backends.cpu.codegen.code import PARALLEL_CYCLES
from graphkit.backends.cpu.runtime import threads
from graphkit.backends.cpu.runtime.driver import FIRST_RECORD, Driver, Worker
from graphkit.backends.cpu.runtime.host_calls import CallHost
from graphkit.backends.cpu.runtime.planning import planner_for
from graphkit.backends.cpu.runtime.records import Records
from graphkit.backends.runtime import Placement
from graphkit.compiler.memory import GrowingLayout, byte_count, overwritable, place_apart
from graphkit.compiler.steps import Schedule, bodies_of

#: Inputs and outputs up to this size are copied through the arena, which is quicker than finding
#: an array's address. Larger ones are used where they are.
_MAX_STAGED_BYTES = 2**15
#: Without a launch this large, moving data between the cores' caches may cost more than they save.
_SURE_GAIN = 8 * PARALLEL_CYCLES


class Segment(NamedTuple):
    """One call of the driver: where its words start, and the last step it covers."""

    start: int
    last_step: int


class TableMaker:
    """The function from sizes to a schedule's table. It takes what it can from the one before."""

    def __init__(
        self, schedule: Schedule, fed_count: int, step_by_step: bool, is_guarded: bool
    ) -> None:
        self.schedule, self.fed_count = schedule, fed_count
        self.step_by_step, self.is_guarded = step_by_step, is_guarded
        steps, residents = schedule.steps, set(schedule.inputs[fed_count:])
        updating = [k for k, step in enumerate(steps) if not residents.isdisjoint(step.writes)]
        #: The number of the first step that overwrites a resident.
        self.first_updating = min(updating, default=len(steps))
        self._planners = [planner_for(step, is_guarded) for step in steps]
        self.layout = GrowingLayout(overwritable(steps))
        self._records: list[Records | None] = [None] * len(steps)

    def __call__(self, sizes: Mapping[str, int]) -> "Table":
        count, records, fresh = threads.thread_count(), list[Records](), list[Records]()
        for number, (step, old) in enumerate(zip(self.schedule.steps, self._records, strict=True)):
            if not (old and old.hold_for(sizes, count)):
                is_updating = number >= self.first_updating
                fresh.append(
                    old := Records(step, self._planners[number], sizes, count, is_updating)
                )
            records.append(old)
        self._records = [*records]
        return Table(self, records, fresh, sizes)


class Table(Placement):
    """The words for the driver. Addresses are still offsets into buffers."""

    def __init__(
        self,
        maker: TableMaker,
        records: list[Records],
        fresh: list[Records],
        sizes: Mapping[str, int],
    ) -> None:
        super().__init__(maker.schedule, maker.fed_count, sizes)
        self.is_guarded = maker.is_guarded
        self._place_buffers(maker, records)
        # Kernels compile sooner together than each step's by themselves.
        routines = [Driver(), Worker(), *[kernel for x in fresh for kernel in x.kernels]]
        self.driver = cache.addresses(routines)[0]
        largest = max([x.largest for x in records], default=0)
        self.is_parallel = largest >= PARALLEL_CYCLES and threads.thread_count() > 1
        self.is_marginal = self.is_parallel and largest < _SURE_GAIN
        self.segments: list[Segment] = []
        #: The first segment that overwrites a resident, if any does.
        self.first_updating: int | None = None
        #: For each step, where its words start, and which of them are offsets into which buffers.
        self.mentions: list[tuple[int, list[tuple[int, Any]]]] = []
        #: The calls of Python, by the word at which their records end.
        self.host_calls: dict[int, CallHost] = {}
        self.words = self._joined(maker, records)

    def too_large(self) -> TooLarge:
        """The error if its buffers do not fit into memory together. It blames the largest."""
        buffers = _written(self.schedule) or self.schedule.inputs
        largest = max(buffers, key=lambda buffer: byte_count(buffer, self.sizes))
        return TooLarge(self.shape(largest.shape), largest.dtype)

    def _place_buffers(self, maker: TableMaker, records: list[Records]) -> None:
        outputs = [buffer for buffer, _ in self.schedule.outputs]
        uses = [self.fed, *[x.buffers for x in records], outputs]
        sizes = {buffer: byte_count(buffer, self.sizes) for buffer in (*self.fed, *outputs)}
        for own in records:
            sizes |= own.buffers
        if self.is_guarded:
            self.offsets, self.arena_bytes = place_apart(sizes)
            return
        large = [buffer for buffer in (*self.fed, *outputs) if sizes[buffer] > _MAX_STAGED_BYTES]
        outside = sum(sizes[buffer] for buffer in set(large).difference(self.fed))
        for buffer in (*self.residents, *large):
            sizes.pop(buffer, None)
        self.offsets, self.arena_bytes = maker.layout.place(uses, sizes)
        if self.arena_bytes + outside > MEMORY_BYTES:
            raise self.too_large()

    def _joined(self, maker: TableMaker, records: list[Records]) -> list[int]:
        table, start = list[int](), 0
        for number, (words, mentions, calls) in enumerate([x.written for x in records]):
            if start == len(table):
                table += [threads.POOL_ADDRESS, 0, FIRST_RECORD]
            if number == maker.first_updating:
                self.first_updating = len(self.segments)
            self.mentions.append((len(table), mentions))
            for end, call in calls.items():
                self.host_calls[len(table) + end] = call
            table += words
            if maker.step_by_step or number == len(records) - 1:
                table.append(0)
                self.segments.append(Segment(start, number))
                start = len(table)
        return table


def _written(schedule: Schedule) -> list[ir.Node]:
    """The buffers that steps write, those in loops included."""
    bodies = [body for step in schedule.steps for body in bodies_of(step)]
    own = [buffer for step in schedule.steps for buffer in step.writes]
    return own + [buffer for body in bodies for buffer in _written(body)]
