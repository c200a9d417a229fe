"""Python's operators on variables and functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphkit.graph.function import Function

#: The public function behind each operator. `graphkit.ops`, which builds on this package, fills it.
IMPLEMENTATIONS: dict[str, Callable[..., Function]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[..., Function]:
    def method(self: Any, *other: Any) -> Function:
        return (
            IMPLEMENTATIONS[name](*other, self)
            if reflected
            else IMPLEMENTATIONS[name](self, *other)
        )

    return method


class Operators:
    """Arithmetic, ordering and indexing build graphs. `==` keeps its meaning of identity."""

    # Makes NumPy leave `array + variable` to the variable.
    __array_ufunc__ = None

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __matmul__, __rmatmul__ = _operator("@"), _operator("@", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __neg__, __abs__ = _operator("neg"), _operator("abs")
    __getitem__ = _operator("[]")
