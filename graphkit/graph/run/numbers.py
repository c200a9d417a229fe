"""Which symbols to replace by numbers, where a program does not hold for the sizes at hand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Numbers(NamedTuple):
    """The sizes that a lowering has as numbers."""

    fed: tuple[tuple[str, int], ...] = ()
    measured: tuple[tuple[str, int], ...] = ()
    #: Whether they are only those of empty axes, so that the lowering serves many calls.
    are_few: bool = True

    def more(self, fed: Mapping[str, int], sizes: Mapping[str, int]) -> Iterator[Numbers]:
        """What to try next. After those that are `fed`, `sizes` has what has been measured.

        A number can change what is measured later, and so what a later symbol stands for. That is
        why measured sizes are added one at a time, in their order.
        """
        measured = list(sizes.items())[len(fed) :]
        if self.are_few:
            if (empty := tuple(x for x in fed.items() if x[1] == 0)) != self.fed:
                yield Numbers(empty)
            later = measured[self.settled(fed, sizes) :]
            if least := [x for x in later if x[1] <= 1]:  # a count may be measured plus 1
                yield self._replace(measured=(*self.measured, least[0]))
            yield Numbers(tuple(fed.items()), (), are_few=False)
        elif len(measured) > len(self.measured):
            yield self._replace(measured=tuple(measured[: len(self.measured) + 1]))

    def settled(self, fed: Mapping[str, int], sizes: Mapping[str, int]) -> int:
        """How many of the measured sizes mean the same in a lowering with these numbers."""
        return list(sizes).index(self.measured[-1][0]) + 1 - len(fed) if self.measured else 0
