"""The precision in force, and the plans that must hear of a change."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

#: What the user has set: one of `ir.PRECISIONS`.
chosen = "float32"
_is_suspended = ContextVar("is_suspended", default=False)

# A plan is told of a change, so that no call has to look for one.
_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def in_force() -> str:
    """The precision for a program that this thread makes ready now."""
    return "float32" if _is_suspended.get() else chosen


def watch(plan: Any) -> None:
    """Have `plan.forget_calls()` called after each change."""
    _plans[id(plan)] = plan


def choose(precision: str) -> None:
    """Put another precision in force."""
    global chosen
    if precision != chosen:
        chosen = precision
        _forget_calls()


@contextmanager
def suspended() -> Iterator[None]:
    """Within it this thread rounds nothing, as a check against exact results needs."""
    token = _is_suspended.set(True)
    try:
        if chosen != "float32":
            _forget_calls()
        yield
    finally:
        _is_suspended.reset(token)
        if chosen != "float32":
            _forget_calls()


def _forget_calls() -> None:
    for reference in _plans.valuerefs():
        if (plan := reference()) is not None:
            plan.forget_calls()
