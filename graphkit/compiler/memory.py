"""Placing buffers in one arena, so that those whose lives do not overlap share memory."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from graphkit.compiler.nest import Address, Nest
from graphkit.compiler.steps import Step
from graphkit.ir import Node, product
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
    return evaluate(buffer.size, sizes) * buffer.dtype.itemsize


def overwritable(steps: Sequence[Step]) -> dict[Node, list[Node]]:
    """For results of nests, the operands that they could overwrite element by element.

    A result that does is written to lines that are in the cache already.
    """
    found: dict[Node, list[Node]] = {}
    for nest, reads, writes in steps:
        # A nest that fails is run again to find its first error, which needs its operands whole.
        if not isinstance(nest, Nest) or nest.can_fail:
            continue
        buffers, addresses = (*reads, *writes), defaultdict(set)
        for address in nest.addresses():
            addresses[buffers[address.buffer]].add(address._replace(buffer=0))
        for write in nest.writes:
            result = buffers[write.address.buffer]
            if write.combine is None and result.size == product(nest.extents):
                found[result] = [
                    x
                    for x in reads
                    if addresses[x] == addresses[result] == {Address(0, write.address.offset)}
                    and (x.size, x.dtype.itemsize) == (result.size, result.dtype.itemsize)
                    and x not in writes
                ]
    return found


def place_buffers(
    uses: Sequence[Iterable[_Buffer]],
    sizes: Mapping[_Buffer, int],
    operands: Mapping[Any, Sequence[Any]] | None = None,
) -> tuple[dict[_Buffer, int], int]:
    """The byte offset of each buffer in `sizes`, and the size of the arena.

    `uses` lists the buffers that each step touches, in the order in which the steps run.
    `operands` are the `overwritable` ones.
    """
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[_Buffer, int] = {}
    arena, operands = _Arena(), operands or {}
    for step, touched in enumerate(uses):
        buffers = [buffer for buffer in dict.fromkeys(touched) if buffer in sizes]
        ending = [buffer for buffer in buffers if last_use[buffer] == step]
        for buffer in [x for x in buffers if x not in offsets]:
            spent = next((x for x in operands.get(buffer, ()) if x in ending), None)
            if spent is None:
                offsets[buffer] = arena.take(_padded(sizes[buffer]))
            else:
                offsets[buffer] = offsets[spent]
                ending.remove(spent)
        for buffer in ending:
            arena.release(offsets[buffer], _padded(sizes[buffer]))
    return offsets, arena.size


class GrowingLayout:
    """`place_buffers` for one set of sizes after another.

    A buffer that has grown a little gets room to grow more, so the next sizes need no new offsets.
    """

    def __init__(self, operands: Mapping[Any, Sequence[Any]]) -> None:
        self._operands = operands
        #: What the last offsets were found for, the room of each buffer, those, and the total.
        self._last: tuple[Any, list[int], list[int], int] = None, [], [], 0

    def place(
        self, uses: Sequence[Collection[Any]], sizes: Mapping[Any, int]
    ) -> tuple[dict[Any, int], int]:
        """As `place_buffers`. Only the temporaries of the steps may differ between calls."""
        kind = [*map(len, uses)], [None if isinstance(x, Temporary) else x for x in sizes]
        last_kind, rooms, offsets, total = self._last
        pairs = [*zip(sizes.values(), rooms if kind == last_kind else sizes.values(), strict=True)]
        if kind != last_kind or not all(size <= room <= _roomy(size) for size, room in pairs):
            rooms = [_room_for(size, room) for size, room in pairs]
            placed, total = place_buffers(
                uses, dict(zip(sizes, rooms, strict=True)), self._operands
            )
            self._last = kind, rooms, (offsets := [placed[x] for x in sizes]), total
        return dict(zip(sizes, offsets, strict=True)), total


def _room_for(size: int, before: int) -> int:
    is_creeping = size != before and size <= _roomy(before) and before <= _roomy(size)
    return _roomy(size) if is_creeping else size


def _roomy(size: int) -> int:
    return size + size // 8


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
