"""Loops in the driver's table.

A loop is the launches of its body between two of this kernel. It counts the turns, writes the
addresses of the current step's slices into the body's arguments, and sends the driver back.
"""

from __future__ import annotations

from typing import NamedTuple

from graphkit.backends.cpu.code import Code, Inside, Kernel, Launch, Temporary
from graphkit.backends.cpu.driver import HEADER_WORDS
from graphkit.ir import INT64

#: Before the triples of word, address and stride: the counter, turns, way back and triple count.
_FIXED_WORDS = 4


class Moving(NamedTuple):
    """An argument that is at `start` in the first turn, and `stride` bytes further in each next."""

    start: Inside
    stride: int


class Turn(Kernel):
    """Begins a turn, unless all are done. The way back is 0 for the launch before the loop."""

    def write(self, code: Code) -> None:
        arguments = code.parameters[0].pointer(INT64)
        counter, turns, back, count = [(arguments + k).load() for k in range(_FIXED_WORDS)]
        turn = back.equals(0).select(0, counter.pointer(INT64).load() + 1)
        with code.when(turn >= turns):
            code.leave(0)
        counter.pointer(INT64).store(turn)
        with code.loop(0, count) as number:
            word, start, stride = [
                (arguments + (number * 3 + _FIXED_WORDS + k)).load() for k in range(3)
            ]
            (arguments + word).store(start + turn * stride)
        code.leave(-back)


_TURN = Turn()


def repeated(body: list[Launch], turns: int) -> list[Launch]:
    """Launches that run `body`, whose arguments may be `Moving`, at least once."""
    moving: list[tuple[int, Moving]] = []
    launches, words = [], 0
    for launch in body:
        if launch.chunks:  # the others get no record in the table
            numbered = enumerate(launch.arguments, words + HEADER_WORDS)
            moving += [(word, x) for word, x in numbered if isinstance(x, Moving)]
            words += HEADER_WORDS + len(launch.arguments)
        arguments = [0 if isinstance(x, Moving) else x for x in launch.arguments]
        launches.append(launch._replace(arguments=arguments))
    counter = Temporary(8)

    def turn(to_body: int, back: int, cycles: int) -> Launch:
        triples = [x for word, item in moving for x in (to_body + word, *item)]
        return Launch(_TURN, [counter, turns, back, len(moving), *triples], 1, cycles)

    later_cycles = (turns - 1) * sum(launch.cycles for launch in body)
    before = turn(_FIXED_WORDS + 3 * len(moving), 0, 0)
    return [before, *launches, turn(-HEADER_WORDS - words, words, later_cycles)]
