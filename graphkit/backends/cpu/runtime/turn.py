"""Loops in the driver's table.

A loop is the launches of its body between two of this kernel. It counts the steps, writes the
addresses of the current step's slices into the body's arguments, and tells the driver where to go.
"""

from typing import NamedTuple

from graphkit.backends.cpu.codegen.code import Code, Inside, Kernel, Launch
from graphkit.backends.cpu.runtime.driver import HEADER_WORDS
from graphkit.compiler.memory import Temporary
from graphkit.ir import INT64, Node


class Arena(Temporary):
    """Memory that a loop needs for itself. It holds no partial results of a sum."""


class Moving(NamedTuple):
    """An argument that is at `start` for step 0, and `stride` bytes further for each next."""

    start: Inside
    stride: int


class _Arguments(NamedTuple):
    """After these come triples: a word, counted from the first of these, its start and stride."""

    counter: Temporary
    length: int
    #: The address of a number that the steps must stay below, or 0.
    stop: Node | Arena | int
    direction: int
    is_first: int
    #: Where the driver goes for another turn, and where when there is none; 0 for the next record.
    to_body: int
    to_end: int
    triples: int


_FIXED_WORDS = len(_Arguments._fields)


class Turn(Kernel):
    """Begins a turn, unless all are done."""

    def write(self, code: Code) -> None:
        words = code.parameters[0].pointer(INT64)
        counter, length, stop, direction, is_first, to_body, to_end, triples = [
            (words + k).load() for k in range(_FIXED_WORDS)
        ]
        limit = code.variable(length)
        with code.when(stop.differs_from(0)):
            limit.set(stop.pointer(INT64).load().at_most(length))
        first = (direction > 0).select(0, limit.get() - 1)
        step = is_first.equals(0).select(counter.pointer(INT64).load() + direction, first)
        with code.when((step < 0) | (step >= limit.get())):
            code.leave(to_end)
        counter.pointer(INT64).store(step)
        with code.loop(_FIXED_WORDS, triples * 3 + _FIXED_WORDS, 3) as place:
            word, start, stride = [(words + (place + k)).load() for k in range(3)]
            (words + word).store(start + step * stride)
        code.leave(to_body)


_TURN = Turn()


def repeated(
    body: list[Launch], length: int, is_reversed: bool, stop: Node | Arena | None
) -> list[Launch]:
    """Launches that run `body`, whose arguments may be `Moving`, for each step."""
    moving: list[tuple[int, Moving]] = []
    launches, words = [], 0
    for launch in body:
        if launch.chunks:  # the others get no record in the table
            numbered = enumerate(launch.arguments, words + HEADER_WORDS)
            moving += [(word, x) for word, x in numbered if isinstance(x, Moving)]
            words += HEADER_WORDS + len(launch.arguments)
        arguments = [0 if isinstance(x, Moving) else x for x in launch.arguments]
        launches.append(launch._replace(arguments=arguments, turns=launch.turns * length))
    shared = Arena(8), length, 0 if stop is None else stop, -1 if is_reversed else 1
    own_words = _FIXED_WORDS + 3 * len(moving)

    def turn(body_start: int, route: tuple[int, int, int]) -> Launch:
        triples = [x for word, item in moving for x in (body_start + word, *item)]
        return Launch(_TURN, [*_Arguments(*shared, *route, len(moving)), *triples], 1, len(moving))

    before = turn(own_words, (1, 0, words + 2 * (HEADER_WORDS + own_words)))
    return [before, *launches, turn(-HEADER_WORDS - words, (0, -words, 0))]
