"""The form of what a checkpoint holds for a learner, which takes its numbers over as they are."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any


def require_sound(state: Any) -> None:
    """Raise ValueError for a field that would fail in a later step. A user's own are left alone."""
    for mark, fields in _FIELDS.items():
        if isinstance(state, Mapping) and mark in state:
            for key, is_sound in fields.items():
                if not is_sound(state[key]):
                    raise ValueError(f"it has {state[key]!r:.80} for a learner's {key}")
    if isinstance(state, Mapping) and "rate_origin" in state:
        (samples, _, sweeps), origin = state["progress"], state["rate_origin"]
        if origin[0] > samples or origin[1] > sweeps:
            raise ValueError("it has a learning rate that starts after the learner's last step")


def _is_count(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _are_counts(values: Any, length: int) -> bool:
    return len(values) == length and all(map(_is_count, values))


def _are_numbers(values: Any) -> bool:
    return isinstance(values, (list, tuple)) and all(isinstance(x, Real) for x in values)


def _is_schedule(rate: Mapping[str, Any]) -> bool:
    values, ends = rate["values"], rate["ends"]
    sizes = [rate[key] for key in ("epoch_size", "minibatch_size") if rate[key] is not None]
    return (
        _are_numbers(values)
        and _are_counts(ends, len(values) - 1)
        and all(map(_is_count, [*sizes, rate["warmup_samples"], rate["start_factor"]]))
        and (not rate["is_cosine"] or len(values) == 2)
    )


#: The fields of every learner, and those of the built-in ones, each under a key that marks them.
_FIELDS: dict[str, dict[str, Callable[[Any], bool]]] = {
    "rate_origin": {
        "progress": lambda counts: _are_counts(counts, 3),
        "rate_origin": lambda counts: _are_counts(counts, 2),
        "rate": _is_schedule,
    },
    "rule_numbers": {"updates": _is_count, "rule_numbers": _are_numbers},
}
