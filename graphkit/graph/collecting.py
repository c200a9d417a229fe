"""Freeing dropped models in time.

A node and its outputs refer to each other, so a graph waits for Python's cycle collector. That
counts objects, not bytes, and would let gigabytes of dead parameters pile up.
"""

from __future__ import annotations

import gc

_BYTES_BETWEEN_COLLECTIONS = 2**26
_allocated = 0


def make_room(size: int) -> None:
    """Call this before a graph takes `size` more bytes."""
    global _allocated
    _allocated += size
    if _allocated > _BYTES_BETWEEN_COLLECTIONS and gc.isenabled():
        _allocated = 0
        gc.collect()
