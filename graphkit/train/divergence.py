"""Internal: telling whether a checkpoint would lose good values to NaN or infinity.

A model may hold -inf on purpose, as a mask. So only what the older checkpoint had finite counts, or
for a session's first checkpoint, what was finite when the session began.
"""

from typing import Any

import numpy as np

from graphkit.files import FileName
from graphkit.formats import archive
from graphkit.formats.describing import Listing
from graphkit.graph.data import is_changed_by_steps
from graphkit.graph.nodes import Stored
from graphkit.ir import is_float

#: A part of a checkpoint: "model" or "learners", and a position there.
_Place = tuple[str, int]


def spoiled_value(listing: Listing, document: dict[str, Any], older: FileName) -> str | None:
    """Words for a trained value with more numbers that are not finite than the file has, if any."""
    names: dict[_Place, str] = {
        ("model", position): repr(x)
        for position, x in enumerate(listing.items)
        if isinstance(x, Stored) and _is_trained(x)
    }
    for position, state in enumerate(document["learners"]):
        names["learners", position] = f"the state of {state.get('kind', 'a learner')}"
    counts = {place: _count_at(document, place) for place in names}
    if not (suspects := [place for place in names if counts[place]]):
        return None
    try:
        with archive.read(older, "checkpoint") as old:
            return next((names[x] for x in suspects if counts[x] > _count_at(old, x)), None)
    except ValueError:  # a damaged file is no loss
        return None


def flaws(listing: Listing) -> dict[str, int]:
    """How many numbers are not finite in each parameter and constant, by its uid."""
    stored = [x for x in listing.items if isinstance(x, Stored)]
    return {x.uid: _not_finite(x.buffer.read()) for x in stored if x.buffer is not None}


def spoiled_since(listing: Listing, earlier: dict[str, int]) -> str | None:
    """Words for a trained value that has more `flaws` than it had, if any."""
    now = flaws(listing)
    trained = [x for x in listing.items if isinstance(x, Stored) and _is_trained(x)]
    return next((repr(x) for x in trained if now.get(x.uid, 0) > earlier.get(x.uid, 0)), None)


def _is_trained(value: Stored) -> bool:
    return value.is_parameter or is_changed_by_steps(value.buffer)


def _count_at(document: dict[str, Any], place: _Place) -> int:
    part, position = place
    items = document["learners"] if part == "learners" else document["model"]["entries"]
    return _not_finite(items[position : position + 1])


def _not_finite(value: Any) -> int:
    """How many numbers in its arrays are not finite."""
    if isinstance(value, np.ndarray):
        return int(np.count_nonzero(~np.isfinite(value))) if is_float(value.dtype) else 0
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_not_finite, value)) if isinstance(value, (list, tuple)) else 0
