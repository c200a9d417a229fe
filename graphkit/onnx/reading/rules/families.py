"""Rules that hand a set of attributes on to code that their family shares."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from graphkit.onnx.reading.call import RULES, rule

_Function = TypeVar("_Function", bound=Callable[..., Any])


def family_rule(operator: str, shared: Iterable[str]) -> Callable[[_Function], _Function]:
    """Like `rule`, for a function that also takes the `shared` attributes, as `**keywords`."""

    def register(function: _Function) -> _Function:
        rule(operator)(function)
        own = RULES[operator]
        RULES[operator] = own._replace(attributes=own.attributes.union(shared))
        return function

    return register
