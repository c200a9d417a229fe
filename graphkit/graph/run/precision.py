"""The precision in force, and the plans that must hear of a change."""

import weakref
from typing import Any

#: One of `ir.PRECISIONS`.
current = "float32"

# A plan is told of a change, so that no call has to look for one.
_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def watch(plan: Any) -> None:
    """Have `plan.forget_calls()` called after each change."""
    _plans[id(plan)] = plan


def change(precision: str) -> None:
    """Put another precision in force."""
    global current
    if precision != current:
        current = precision
        for reference in _plans.valuerefs():
            if (plan := reference()) is not None:
                plan.forget_calls()
