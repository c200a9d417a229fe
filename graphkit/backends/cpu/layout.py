"""A schedule for known sizes: its launches as a table for the driver, and its buffers placed."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.cpu import cache, threads
from graphkit.backends.cpu.code import PARALLEL_CYCLES, Launch, Temporary
from graphkit.backends.cpu.driver import Driver, Worker
from graphkit.backends.cpu.fused import Fused
from graphkit.backends.cpu.machine import host
from graphkit.backends.cpu.matmul import MatMul
from graphkit.backends.cpu.top import Top
from graphkit.compiler.memory import place_buffers
from graphkit.compiler.nest import Nest
from graphkit.compiler.schedule import Product, Schedule, Step
from graphkit.ir import Node
from graphkit.ir.sizes import evaluate

#: Inputs and outputs up to this size are copied through the arena, which is quicker than finding
#: an array's address. Larger ones are used where they are.
_MAX_STAGED_BYTES = 2**15
#: The driver returns to Python after about this much work, so that Ctrl-C is noticed.
_MAX_SEGMENT_CYCLES = 3 * 10**8

Planner = Callable[[Mapping[str, int]], list[Launch]]

_fused = functools.lru_cache(maxsize=1024)(Fused)
_matmul = functools.cache(MatMul)
_top = functools.cache(Top)


def planner_for(step: Step) -> Planner:
    """The function from sizes to a step's launches. Its kernels are the same for all sizes."""
    work, buffers = step.work, (*step.reads, *step.writes)
    if isinstance(work, Nest):
        return functools.partial(_fused(work, host()).launches, buffers)
    if isinstance(work, Product):
        return lambda sizes: [_matmul(buffers[0].dtype, host()).launch(work, buffers, sizes)]
    if isinstance(work, ir.TopIndices):
        return lambda sizes: [_top(buffers[0].dtype).launch(buffers[0], buffers[1], sizes)]
    return lambda sizes: []


class Segment(NamedTuple):
    """One call of the driver: where its words start, and the last step it covers."""

    start: int
    last_step: int


class Layout:
    """Everything about a run that depends on sizes but not on addresses."""

    def __init__(
        self,
        schedule: Schedule,
        planners: list[Planner],
        fed_count: int,
        sizes: Mapping[str, int],
        step_by_step: bool,
    ) -> None:
        self.schedule, self._sizes = schedule, sizes
        self.fed, self.residents = schedule.inputs[:fed_count], schedule.inputs[fed_count:]
        launches = [planner(sizes) for planner in planners]
        self._place_buffers(launches)
        kernels = [launch.kernel for group in launches for launch in group]
        routines = [Driver(), Worker(), *kernels]
        self.driver, _, *addresses = cache.addresses(routines)
        self._addresses = dict(zip(kernels, addresses, strict=True))
        self.is_parallel = False
        self.segments: list[Segment] = []
        #: For each buffer, the words of the table that hold its address.
        self.mentions: dict[Any, list[int]] = defaultdict(list)
        self._words: list[int] = []
        self._write_table(launches, step_by_step)
        self.table = np.array(self._words, np.int64)
        in_arena = [word for buffer in self.offsets for word in self.mentions[buffer]]
        self.arena_words = np.array(in_arena, np.intp)

    def shape(self, shape: ir.Shape) -> tuple[int, ...]:
        """A shape with numbers for its symbols."""
        return tuple([evaluate(size, self._sizes) for size in shape])

    def _bytes(self, buffer: Node | Temporary) -> int:
        if isinstance(buffer, Temporary):
            return buffer.size
        return math.prod(self.shape(buffer.shape)) * buffer.dtype.itemsize

    def _place_buffers(self, launches: list[list[Launch]]) -> None:
        outputs = [buffer for buffer, _ in self.schedule.outputs]
        uses: list[list[Any]] = [list(self.fed)]
        for step, group in zip(self.schedule.steps, launches, strict=True):
            temporaries = [x for item in group for x in item.arguments if isinstance(x, Temporary)]
            uses.append([*step.reads, *step.writes, *temporaries])
        uses.append(outputs)
        sizes = {buffer: self._bytes(buffer) for buffers in uses for buffer in buffers}
        large = [buffer for buffer in (*self.fed, *outputs) if sizes[buffer] > _MAX_STAGED_BYTES]
        for buffer in (*self.residents, *large):
            sizes.pop(buffer, None)
        self.offsets, self.arena_bytes = place_buffers(uses, sizes)

    def _write_table(self, launches: list[list[Launch]], step_by_step: bool) -> None:
        steps, residents = self.schedule.steps, set(self.residents)
        start, cycles, is_updating = 0, 0, False
        for number, (step, group) in enumerate(zip(steps, launches, strict=True)):
            if start == len(self._words):
                self._words += [threads.POOL_ADDRESS, 0]
            for launch in group:
                self._write_record(launch)
                cycles += launch.cycles
            is_updating = is_updating or not residents.isdisjoint(step.writes)
            pauses = cycles > _MAX_SEGMENT_CYCLES and not is_updating
            if pauses or step_by_step or isinstance(step.work, ir.HostCall) or step is steps[-1]:
                self._words.append(0)
                self.segments.append(Segment(start, number))
                start, cycles = len(self._words), 0

    def _write_record(self, launch: Launch) -> None:
        if not launch.chunks:
            return
        is_large = launch.chunks > 1 and launch.cycles >= PARALLEL_CYCLES
        is_parallel = is_large and threads.thread_count() > 1
        self.is_parallel |= is_parallel
        words = self._words
        words += [self._addresses[launch.kernel], launch.chunks, is_parallel, len(launch.arguments)]
        for argument in launch.arguments:
            if isinstance(argument, int):
                words.append(argument)
            else:
                self.mentions[argument].append(len(words))
                words.append(self.offsets.get(argument, 0))
