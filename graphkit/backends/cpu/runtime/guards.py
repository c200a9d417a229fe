"""Guard zones, which catch a kernel that writes outside a buffer. `GRAPHKIT_GUARD=1` asks for them.

Every buffer then has a place of its own in the arena, with a zone on either side. Before a run the
arena is filled with NaNs, so reading what was never written shows in the results too.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphkit.compiler.memory import ZONE_BYTES, Temporary, byte_count

#: A NaN as a float32, and as the upper half of a float64.
_NAN = 0x7FF80000
#: The NaNs differ from place to place, or a loop that copied one zone to another would get away.
_PAYLOADS = 2**19 - 1


def are_wanted() -> bool:
    """Whether programs are to be loaded with guard zones."""
    setting = os.environ.get("GRAPHKIT_GUARD") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"GRAPHKIT_GUARD must be 0 or 1, not {setting!r}.")
    return setting == "1"


class Zones:
    """The zones of an arena whose buffers were placed by `place_apart`."""

    def __init__(
        self, arena: np.ndarray, offsets: Mapping[Any, int], sizes: Mapping[str, int]
    ) -> None:
        places = {x: (offset, byte_count(x, sizes)) for x, offset in offsets.items()}
        self._arena, self._spans = arena, list(_spans(places, 0))
        self._pattern = (np.arange(len(arena) // 4) % _PAYLOADS + _NAN).astype("u4").view("u1")

    def fill(self) -> None:
        """Overwrite the whole arena."""
        self._arena[...] = self._pattern

    def check(self) -> None:
        """Raise if a zone has changed since `fill`."""
        changed = self._arena != self._pattern
        for buffer, start, stop in self._spans:
            for side, zone in (("before the start", start - ZONE_BYTES), ("past the end", stop)):
                if changed[zone : zone + ZONE_BYTES].any():
                    holds = "partial results" if isinstance(buffer, Temporary) else buffer.type
                    raise RuntimeError(
                        f"a kernel wrote {side} of a buffer of {stop - start} bytes ({holds}). "
                        "This is a fault in graphkit, or in a numba_op."
                    )


def _spans(places: Mapping[Any, tuple[int, int]], base: int) -> Iterator[tuple[Any, int, int]]:
    """Each buffer with its first byte and its end, including those in the arenas of loops."""
    for buffer, (offset, size) in places.items():
        start = base + offset
        if isinstance(buffer, Temporary):
            yield from _spans(buffer.places, start)
        yield buffer, start, start + size
