"""Internal: compiling a parser's loops. They are kept in numba's own cache."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

from graphkit.backends.compiling import undisturbed


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as native code. A cache that is damaged or cannot be written costs only time."""
    ready: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        types = tuple(map(numba.typeof, arguments))
        if types not in ready:
            with undisturbed():
                ready[types] = _compile(function, types)
        return ready[types](*arguments)

    return call


def _compile(function: Callable[..., Any], types: tuple[Any, ...]) -> Callable[..., Any]:
    try:
        return numba.njit(types, cache=True, nogil=True)(function)
    except Exception:  # numba unpickles its cache unchecked, so any error may come of it
        with suppress(RuntimeError, OSError):
            numba.njit(cache=True)(function).recompile()  # this empties the cache
        return numba.njit(types, nogil=True)(function)
