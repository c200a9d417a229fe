"""`Stream`: all that a run puts on the stream, with its buffers placed."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphkit.backends.cuda.kernels.entries import Entry
from graphkit.backends.cuda.kernels.launches import Area, Chip, Launch
from graphkit.backends.cuda.planning.actions import Action, Loop, OnHost, actions_of, placed
from graphkit.backends.cuda.planning.starts import Start, started
from graphkit.compiler.memory import Temporary
from graphkit.compiler.steps import Repeat, Schedule

#: A longer stream of launches would take more memory and time as a graph than it saves.
_MAX_CAPTURED = 50_000


class Turns(NamedTuple):
    """A loop whose turns the host issues. The arena of its body is the first buffer."""

    repeat: Repeat
    length: int
    body: Stream
    buffers: Sequence[Area]


class Stream:
    """Starts, calls of libraries and of the user, and turns. It places what is not `outside`."""

    arena_bytes: int

    def __init__(
        self,
        schedule: Schedule,
        sizes: Mapping[str, int],
        chip: Chip,
        outside: Container[Area],
        actions: Sequence[Action] | None = None,
    ) -> None:
        self.items: list[Any] = []
        actions = actions_of(schedule, sizes, chip) if actions is None else actions
        #: Whether it has a check, such as that of an index.
        self.can_fail = _can_fail(actions)
        for item in started(actions, set(schedule.inputs), chip):
            if isinstance(item, Loop):
                repeat = item.repeat
                body = Stream(
                    repeat.body, sizes, chip, {*repeat.body.inputs, *repeat.sliced}, item.body
                )
                item = Turns(
                    repeat, item.length, body, (Temporary(body.arena_bytes), *item.buffers)
                )
            self.items.append(item)
        self.offsets, self.arena_bytes = placed(self.items, schedule, sizes, outside)

    def everything(self) -> Iterator[Any]:
        """Its items, with those of the bodies in place of turns."""
        for item in self.items:
            yield from item.body.everything() if isinstance(item, Turns) else [item]

    def entries(self) -> list[Entry]:
        """Every one that it starts."""
        return [x.entry for x in self.everything() if isinstance(x, Start)]

    def can_be_captured(self) -> bool:
        """Whether it is always the same launches, with no need for the host between them."""
        return 0 < self.length() <= _MAX_CAPTURED

    def length(self) -> int:
        """How many things it puts on the stream, or more than a graph takes if that can vary."""
        total = 0
        for item in self.items:
            if isinstance(item, Turns) and item.repeat.stop is None:
                total += item.length * item.body.length()
            else:
                total += _MAX_CAPTURED + 1 if isinstance(item, (Turns, OnHost)) else 1
        return total


def _can_fail(actions: Sequence[Action]) -> bool:
    return any(
        _can_fail(x.body) if isinstance(x, Loop) else isinstance(x, Launch) and x.kernel.can_fail
        for x in actions
    )
