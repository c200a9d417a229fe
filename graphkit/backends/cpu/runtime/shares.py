"""A launch whose chunks are whole tables, such as a loop for each share of the samples.

Threads that each take their own samples through every step of a loop never wait for each other,
and never read each other's caches.
"""

from typing import Any

from graphkit.backends.cpu.codegen.code import Code, Kernel, Launch
from graphkit.backends.cpu.runtime.driver import record_of, walk_alone
from graphkit.ir import INT64


class Shares(Kernel):
    """Its arguments are the word at which each chunk's records start, then those records."""

    def write(self, code: Code) -> None:
        table, chunk, scratch = code.parameters
        words = table.pointer(INT64)
        walk_alone(code, words + (words + chunk).load(), scratch)
        code.leave(0)


_SHARES = Shares()


def side_by_side(shares: list[list[Launch]], cycles: int) -> Launch:
    """One launch for several independent lists of them. None may fail."""
    starts: list[int] = []
    words: list[Any] = []
    for launches in shares:
        starts.append(len(shares) + len(words))
        words += [word for launch in launches for word in record_of(launch)]
        words.append(0)
    return Launch(_SHARES, [*starts, *words], len(shares), cycles)
