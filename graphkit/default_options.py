"""Defaults for keyword arguments that apply to a whole block of model code."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

__all__ = [
    "default_options",
    "default_options_for",
    "default_override_or",
    "get_default_override",
    "get_global_option",
    "is_default_override",
    "set_global_option",
]

#: The scopes in force, innermost first.
_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("graphkit_default_options", default=())
_global_options: dict[str, Any] = {}


class default_override_or:
    """The default of an argument that `default_options` can override; otherwise it is `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"default_override_or({self.value!r})"


def default_options(**kwargs: Any) -> AbstractContextManager[None]:
    """`with default_options(init=..., dtype=...):` sets defaults for what is created inside.

    >>> with C.default_options(init_bias=1):
    ...     layer = C.layers.Dense(2)
    >>> layer.b.value
    array([1., 1.], dtype=float32)
    """
    return _Scope(None, kwargs)


def default_options_for(functions: Any, **kwargs: Any) -> AbstractContextManager[None]:
    """Like `default_options`, but only for one layer or a list of them."""
    return _Scope(
        tuple(functions) if isinstance(functions, (list, tuple)) else (functions,), kwargs
    )


class _Scope(NamedTuple):
    """Options for some functions, or for all. A scope can be kept and entered again."""

    functions: tuple[Any, ...] | None
    options: dict[str, Any]

    def __enter__(self) -> None:
        _scopes.set((self, *_scopes.get()))

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[1:])


def is_default_override(value: Any) -> bool:
    """Whether an argument was left at an overridable default."""
    return isinstance(value, default_override_or)


def get_default_override(function_or_class: Any, **kwargs: Any) -> Any:
    """Resolve one argument: what the caller gave, else the innermost option, else its default."""
    if len(kwargs) != 1:
        raise TypeError("get_default_override takes exactly one keyword argument.")
    ((key, value),) = kwargs.items()
    if not is_default_override(value):
        return value
    for functions, options in _scopes.get():
        if key in options and (functions is None or function_or_class in functions):
            return options[key]
    return value.value


def set_global_option(key: str, value: Any) -> None:
    """Set an option for the whole process."""
    _global_options[key] = value


def get_global_option(key: str, default_value: Any) -> Any:
    """An option of the whole process, or `default_value` if it was never set."""
    return _global_options.get(key, default_value)
