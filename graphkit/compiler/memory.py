"""Placing buffers in one arena, so that those whose lives do not overlap share memory."""

import bisect
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from graphkit.ir import Node
from graphkit.ir.sizes import evaluate

ALIGNMENT = 64
_PAGE = 4096
#: The width of a guard zone: four of the widest vectors.
ZONE_BYTES = 4 * ALIGNMENT

_Buffer = TypeVar("_Buffer", bound=Hashable)


class Temporary:
    """A buffer that holds no node's value: partial results, or the arena of a loop."""

    def __init__(self, size: int, places: Mapping[Any, tuple[int, int]] | None = None) -> None:
        self.size = size
        #: For an arena, the offset and the size of each of its buffers.
        self.places = places or {}


def byte_count(buffer: Node | Temporary, sizes: Mapping[str, int]) -> int:
    """How large a buffer is."""
    if isinstance(buffer, Temporary):
        return buffer.size
    return math.prod([evaluate(size, sizes) for size in buffer.shape]) * buffer.dtype.itemsize


def place_buffers(
    uses: Sequence[Iterable[_Buffer]], sizes: Mapping[_Buffer, int]
) -> tuple[dict[_Buffer, int], int]:
    """The byte offset of each buffer in `sizes`, and the size of the arena.

    `uses` lists the buffers that each step touches, in the order in which the steps run.
    """
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[_Buffer, int] = {}
    arena = _Arena()
    for step, touched in enumerate(uses):
        buffers = [buffer for buffer in dict.fromkeys(touched) if buffer in sizes]
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = arena.take(_padded(sizes[buffer]))
        for buffer in buffers:
            if last_use[buffer] == step:
                arena.release(offsets[buffer], _padded(sizes[buffer]))
    return offsets, arena.size


def place_apart(sizes: Mapping[_Buffer, int]) -> tuple[dict[_Buffer, int], int]:
    """As `place_buffers`, but nothing is shared, and each buffer lies between two guard zones."""
    arena = _Arena()
    offsets = {x: arena.take(_padded(n + 2 * ZONE_BYTES)) + ZONE_BYTES for x, n in sizes.items()}
    return offsets, arena.size


def _padded(size: int) -> int:
    # Equal power-of-two sizes would put the streams of one loop into the same cache sets.
    stagger = 5 * ALIGNMENT if size >= _PAGE else 0
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT + stagger


class _Arena:
    """First-fit allocation from a sorted list of gaps."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        for number, (start, stop) in enumerate(self._gaps):
            if stop - start >= size or stop == self.size:
                rest = [(start + size, stop)] if start + size < stop else []
                self._gaps[number : number + 1] = rest
                break
        else:
            start = self.size
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, size: int) -> None:
        stop, gaps = start + size, self._gaps
        first = last = bisect.bisect(gaps, (start, stop))
        if last < len(gaps) and gaps[last][0] == stop:
            stop, last = gaps[last][1], last + 1
        if first and gaps[first - 1][1] == start:
            start, first = gaps[first - 1][0], first - 1
        gaps[first:last] = [(start, stop)]
