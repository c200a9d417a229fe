"""A launch whose chunks are whole tables, such as a loop for each share of the samples.

Threads that each take their own samples through every step of a loop never wait for each other,
and never read each other's caches.
"""

from typing import Any

from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch
from graphkit.backends.cpu.runtime.driver import record_of, walk_alone
from graphkit.backends.cpu.runtime.turn import Arena
from graphkit.ir import INT64

#: How a share has ended: its status, then the two words that describe a failure.
_OUTCOME_WORDS = 3


class Walk(Kernel):
    """Its arguments are records, which it runs."""

    def write(self, code: Code) -> None:
        records, _, scratch = code.parameters
        walk_alone(code, records.pointer(INT64), scratch)
        code.leave(0)


class Shares(Kernel):
    """Its arguments: the outcomes, `Walk`, where each chunk's records start, and those records.

    It never fails. The driver would run it again, on states that have changed since.
    """

    def write(self, code: Code) -> None:
        table, chunk, scratch = code.parameters
        words = table.pointer(INT64)
        outcome = words.load().pointer(INT64) + chunk * _OUTCOME_WORDS
        records = words + (words + 2 + chunk).load()
        outcome.store(code.call_address((words + 1).load(), records.address(), chunk, scratch))
        for k in range(1, _OUTCOME_WORDS):
            (outcome + k).store((scratch.pointer(INT64) + (k - 1)).load())
        code.leave(0)


class FirstFailure(Kernel):
    """Fails as the share of its chunk's number has. Its argument is the outcomes."""

    def write(self, code: Code) -> None:
        table, chunk, scratch = code.parameters
        outcome = table.pointer(INT64).load().pointer(INT64) + chunk * _OUTCOME_WORDS
        for k in range(1, _OUTCOME_WORDS):
            (scratch.pointer(INT64) + (k - 1)).store((outcome + k).load())
        code.leave(outcome.load())


_WALK, _SHARES, _FIRST_FAILURE = Walk(), Shares(), FirstFailure()


def side_by_side(shares: list[list[Launch]], cycles: int) -> list[Launch]:
    """One launch for several independent lists of them, and one that reports any failure."""
    outcomes = Arena(len(shares) * _OUTCOME_WORDS * INT64.itemsize)
    starts: list[int] = []
    words: list[Any] = []
    for launches in shares:
        starts.append(2 + len(shares) + len(words))
        words += [word for launch in launches for word in record_of(launch)]
        words.append(0)
    return [
        Launch(_SHARES, [outcomes, _WALK, *starts, *words], len(shares), cycles),
        Launch(_FIRST_FAILURE, [outcomes], len(shares), len(shares)),
    ]
