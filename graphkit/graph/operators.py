"""Python's operators on variables and functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit.graph import upward
from graphkit.ir import is_number


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *other: Any) -> Any:
        operands = (*other, self) if reflected else (self, *other)
        return upward.operators[name](*operands)

    return method


class _NumPySubscripts:
    """What `x.np` is."""

    # Or Python would iterate by subscripts, which on a free axis never end.
    __iter__ = None

    def __init__(self, x: Any) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Any:
        return upward.operators["[]"](self._x, key, as_numpy=True)


class Operators:
    """They build graphs. Only `==` and `!=` between two variables ask whether they are one."""

    # Makes NumPy leave `array + variable` to the variable.
    __array_ufunc__ = None

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __matmul__, __rmatmul__ = _operator("@"), _operator("@", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", reflected=True)
    __invert__ = _operator("~")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __neg__, __abs__ = _operator("neg"), _operator("abs")
    __getitem__ = _operator("[]")
    __hash__ = object.__hash__

    @property
    def np(self) -> _NumPySubscripts:
        """Subscripts as in NumPy: an integer drops its axis, where in `x[...]` it keeps it.

        >>> p = C.input_variable((5, 3))
        >>> p[:, 0].shape, p.np[:, 0].shape, p.np[None, ..., ::2].shape
        ((5, 1), (5,), (1, 5, 2))
        """
        return _NumPySubscripts(self)

    def __eq__(self, other: Any) -> Any:
        return upward.operators["=="](self, other) if self._compares(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        if self._compares(other):
            return upward.operators["!="](self, other)
        return object.__ne__(self, other)

    def _compares(self, other: Any) -> bool:
        return _is_numeric(other)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_numeric, value))
    is_numpy = isinstance(value, (np.ndarray, np.generic))
    return is_number(value.dtype) if is_numpy else isinstance(value, (int, float))
