"""Timing what a run puts on the stream, with an event after each item."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from graphkit.backends.cuda.kernels.launches import Area
from graphkit.backends.cuda.libraries import driver
from graphkit.backends.cuda.planning.stream import Stream, Turns
from graphkit.backends.cuda.runtime.hardware import Gpu
from graphkit.backends.runtime import Observer
from graphkit.compiler.steps import Schedule


class Timer:
    """The launches are those of a run that is not timed, so one may do several steps."""

    def __init__(self, gpu: Gpu, schedule: Schedule, stream: Stream, observer: Observer) -> None:
        self._gpu, self._schedule, self._observer = gpu, schedule, observer
        self._steps = _steps_of(stream.items, schedule)
        self._events = [gpu.memory.event(0) for _ in range(len(stream.items) + 1)]

    def mark(self, count: int) -> None:
        """Note the time at which that many items are done."""
        self._gpu.record(self._events[count])

    def report(self) -> None:
        """Wait for the run, and give each item's time to the first of its steps."""
        self._gpu.wait()
        seconds, partners = defaultdict[int, float](float), defaultdict[int, set[int]](set)
        for steps, start, end in zip(self._steps, self._events, self._events[1:], strict=False):
            seconds[steps[0]] += driver.call("cuEventElapsedTime", start.handle, end.handle) / 1000
            partners[steps[0]].update(steps[1:])
        for step, total in seconds.items():
            self._observer(self._schedule, step, total, partners[step])


def _steps_of(items: Sequence[Any], schedule: Schedule) -> list[list[int]]:
    """For each item, the steps whose results it writes, or else those that it prepares for."""
    writers: dict[Area, list[int]] = defaultdict(list)
    for number, step in enumerate(schedule.steps):
        for buffer in step.writes:
            writers[buffer].append(number)
    found: list[list[int]] = []
    next_use: dict[Area, list[int]] = {}
    for item in reversed(items):
        if isinstance(item, Turns):
            steps = {k for k, step in enumerate(schedule.steps) if step.work is item.repeat}
        else:
            steps = {k for x in item.writes for k in writers[x]}
            steps = steps or {k for x in item.writes for k in next_use.get(x, ())[:1]}
        found.append(sorted(steps) or (found[-1] if found else [len(schedule.steps) - 1]))
        next_use |= dict.fromkeys(item.buffers, found[-1])
    return found[::-1]
