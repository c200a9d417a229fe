"""Internal: finding the lengths of the inputs at which a model starts to compute something else."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from graphkit.graph.lower import BATCH, Feed
from graphkit.ir import Size
from graphkit.ir.comparisons import number_for
from graphkit.ir.sizes import symbols_of

#: A change of sign between two of these is then found by bisection.
_GRID = [*range(1, 16), *[2**k for k in range(4, 25)]]


def symbols_in(feed: Feed) -> list[str]:
    """The names of the lengths that the data settles."""
    return sorted(symbols_of(*[size for shape, _ in feed.types for size in shape]))


def sign_of(size: Size, lengths: dict[str, int]) -> bool | None:
    """Whether `size >= 0`, or None if the lengths do not tell."""
    try:
        number = number_for(size, lengths)
    except ZeroDivisionError:
        return None
    return number >= 0 if isinstance(number, int) else None


def around(thresholds: Collection[Size], base: Mapping[str, int]) -> list[dict[str, int]]:
    """Sizes just before, at and just after each point where one of `thresholds` changes sign.

    They differ from `base` in one length, or in all but the batch's, as when inputs must agree.
    """
    groups = dict.fromkeys([*[(name,) for name in base], tuple(x for x in base if x != BATCH)])
    found = []
    for group in filter(None, groups):
        changes = {n for size in thresholds for n in _changes_of_sign(size, base, group)}
        lengths = {max(n + offset, 1) for n in changes for offset in (-2, -1, 0, 1)}
        found += [{**base, **dict.fromkeys(group, length)} for length in sorted(lengths)]
    return found


def _changes_of_sign(size: Size, base: Mapping[str, int], group: Sequence[str]) -> Iterator[int]:
    """The lengths of the symbols in `group` at which `size` has another sign than just before."""

    def sign(length: int) -> bool | None:
        return sign_of(size, {**base, **dict.fromkeys(group, length)})

    for (low, before), (high, after) in itertools.pairwise((n, sign(n)) for n in _GRID):
        if None not in (before, after) and before != after:
            yield bisect.bisect_left(range(high), True, low, key=lambda n: sign(n) == after)
