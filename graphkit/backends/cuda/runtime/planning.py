"""From a schedule to what the GPU is asked to do, for known sizes."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from graphkit import ir
from graphkit.backends.cuda.kernels.launches import CULPRIT, FAILED, Area, Chip, Clear, Launch
from graphkit.backends.cuda.kernels.nests import nest_launches
from graphkit.backends.cuda.kernels.products import product_launches
from graphkit.backends.cuda.kernels.source import Kernel
from graphkit.backends.cuda.kernels.top import top_launch
from graphkit.backends.cuda.libraries.blas import Gemm
from graphkit.compiler.memory import Temporary, byte_count, place_buffers
from graphkit.compiler.nest import Nest
from graphkit.compiler.steps import Product, Repeat, Schedule, Step
from graphkit.ir.sizes import evaluate

#: A longer stream of launches would take more memory and time as a graph than it saves.
_MAX_CAPTURED = 50_000


class Loop(NamedTuple):
    """`length` turns of a body. Its arena is the first buffer."""

    work: Repeat
    length: int
    body: Actions
    buffers: Sequence[Area]


class OnHost(NamedTuple):
    """A user's function, for which the GPU waits."""

    step: Step
    buffers: Sequence[Area]


Action: TypeAlias = Launch | Clear | Gemm | Loop | OnHost


class Actions:
    """A schedule's actions, with the buffers that are not `outside` placed in an arena."""

    def __init__(
        self, schedule: Schedule, sizes: Mapping[str, int], chip: Chip, outside: Container[Area]
    ) -> None:
        self.actions = [x for step in schedule.steps for x in _actions(step, sizes, chip)]
        outputs = [buffer for buffer, _ in schedule.outputs]
        uses: list[Sequence[Area]] = [
            schedule.inputs,
            *[x.buffers for x in self.actions],
            outputs,
        ]
        used = {buffer for buffers in uses for buffer in buffers}
        self.byte_counts = {buffer: byte_count(buffer, sizes) for buffer in used}
        own = {
            buffer: count
            for buffer, count in self.byte_counts.items()
            if buffer not in outside and buffer not in (FAILED, CULPRIT)
        }
        self.offsets, self.arena_bytes = place_buffers(uses, own)

    def kernels(self) -> Iterator[Kernel]:
        """Every kernel that it launches."""
        for action in self.actions:
            if isinstance(action, Launch):
                yield action.kernel
            elif isinstance(action, Loop):
                yield from action.body.kernels()

    def can_be_captured(self) -> bool:
        """Whether it is always the same launches, with no need for the host between them."""
        return 0 < self._length() <= _MAX_CAPTURED

    def _length(self) -> int:
        total = 0
        for action in self.actions:
            if isinstance(action, Loop) and action.work.stop is None:
                total += action.length * action.body._length()
            else:
                total += _MAX_CAPTURED + 1 if isinstance(action, (Loop, OnHost)) else 1
        return total


def _actions(step: Step, sizes: Mapping[str, int], chip: Chip) -> Sequence[Action]:
    work, buffers = step.work, (*step.reads, *step.writes)
    if isinstance(work, Nest):
        return nest_launches(work, buffers, sizes, chip)
    if isinstance(work, Product):
        return product_launches(work, buffers, sizes, chip)
    if isinstance(work, ir.TopIndices):
        return [top_launch(buffers[0], buffers[1], sizes, chip)]
    if isinstance(work, Repeat):
        body = Actions(work.body, sizes, chip, work.fixed | work.sliced)
        arena = Temporary(body.arena_bytes)
        return [Loop(work, evaluate(work.length, sizes), body, (arena, *buffers))]
    return [OnHost(step, buffers)]
