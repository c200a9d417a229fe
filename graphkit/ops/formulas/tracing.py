"""Tensors from formulas over their indices: tracing the formula, and refusing what is none."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from graphkit import ir
from graphkit.axis import FreeDimension
from graphkit.graph.function import Function
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import (
    UNKNOWN_SHAPE,
    Block,
    Constant,
    Variable,
    as_shape,
    as_variable,
    default_dtype,
    is_symbolic,
    serial_numbers,
    sources_of,
)
from graphkit.graph.operators import Operators
from graphkit.ir import FLOAT64, ShapeError
from graphkit.ops.formulas import grids
from graphkit.ops.formulas.boundaries import BOUNDARIES
from graphkit.ops.formulas.lengths import FreeLength, is_free, numbered, ruler
from graphkit.ops.math import logic
from graphkit.ops.tensor import slicing
from graphkit.ops.tensor.structure import cast

__all__ = ["compute", "shape_of", "sum_over"]


def compute(
    shape: Any,
    formula: Callable[..., Any],
    boundary: str = "error",
    dtype: Any = None,
    name: str = "",
) -> Function:
    """The tensor of `shape` whose element at `[i, j, ...]` is `formula(i, j, ...)`.

        C.compute(n, lambda i: u[i - 1] - 2 * u[i] + u[i + 1], boundary="wrap")

    The formula is called once. It may index tensors, with its indices or with values from data,
    apply elementwise operations, use indices as numbers, and call `sum_over`.

    `boundary` says what an index outside its axis gives: an IndexError ("error"), 0 ("zero"), the
    nearest element ("clamp"), or the axis repeated ("wrap") or mirrored about its end ("reflect").
    The result has the dtype of the tensors, unless `dtype` is given. For free lengths, take the
    shape from `shape_of`.

    >>> u = C.constant([1, 4, 9])
    >>> C.compute(3, lambda i: u[i] - u[i - 1], boundary="zero").eval()
    array([1., 3., 5.], dtype=float32)
    """
    scope = _Scope(_lengths("compute", shape), boundary, None)
    return scope.finish(scope.trace(formula), 0, dtype, name)


def sum_over(
    shape: Any, formula: Callable[..., Any], boundary: str | None = None, name: str = ""
) -> Function:
    """The sum of `formula(k, ...)` over further indices, one for each length in `shape`.

        C.compute((m, n), lambda i, j: C.sum_over(depth, lambda k: a[i, k] * b[k, j]))

    `boundary` is by default that of the formula around it. Outside any, the result is a scalar.
    """
    outer, lengths = _current.get(), _lengths("sum_over", shape)
    if not lengths:
        raise ShapeError("sum_over needs the length of at least one index.")
    if boundary is None:
        boundary = outer.boundary if outer else "error"
    scope = _Scope(lengths, boundary, outer)
    value = scope.trace(formula)
    if outer is None:
        return scope.finish(value, len(lengths), None, name)
    return outer.own(_over_grid(value, scope.grid, len(lengths), name))


def shape_of(x: Any) -> tuple[Any, ...]:
    """`x.shape`, with each free length as a value that `compute` and `sum_over` take.

    It takes `+ - * // %` with integers and indices. Any other operation takes it as a number.

    >>> u = C.input_variable(C.FreeDimension)
    >>> (n,) = C.shape_of(u)
    >>> C.compute(n - 1, lambda i: u[i + 1] - u[i]).eval([[1, 4, 9]])
    array([[3., 5.]], dtype=float32)
    """
    x = as_variable(x)
    if any(length < 0 and length != FreeDimension for length in x.shape):
        raise ShapeError(
            f"shape_of needs known or free lengths, but the shape is {x.shape}. That of a "
            "placeholder is not known yet: give the argument a type."
        )
    dtype = np.dtype(x.dtype) if x.dtype and ir.is_float(np.dtype(x.dtype)) else default_dtype()
    return tuple(
        Index(("length", FreeLength(ruler(x, axis, ir.INT64).output, dtype)), [])
        if length == FreeDimension
        else length
        for axis, length in enumerate(x.shape)
    )


def _lengths(function: str, shape: Any) -> grids.Grid:
    items = shape if isinstance(shape, (tuple, list)) else [shape]
    free = {k: x._expression for k, x in enumerate(items) if isinstance(x, Index) and not x._scopes}
    if any(is_symbolic(x) for k, x in enumerate(items) if k not in free):
        raise TypeError(
            f"{function} needs plain numbers as lengths. For a range that depends on an index, "
            "sum over the longest and mask the terms: C.element_select(k <= i, term, 0)."
        )
    shape = [1 if k in free else x for k, x in enumerate(items)] if free else shape
    if np.array_equal(shape, UNKNOWN_SHAPE) or min(as_shape(shape), default=0) < 0:
        raise ShapeError(
            f"{function} needs known lengths, but got {shape}. For a free length, use "
            "C.shape_of(x) in place of x.shape. The shape of a placeholder is not known yet: write "
            "the lengths as numbers."
        )
    return tuple(free.get(k, length) for k, length in enumerate(as_shape(shape)))


def _fixed(grid: grids.Grid) -> grids.Grid:
    """The grid for a value that depends on no free length."""
    return tuple(length if isinstance(length, int) else 1 for length in grid)


def _with_rulers(**options: Any) -> tuple[list[FreeLength], dict[str, Any]]:
    """The free lengths in some options, and the options as an operation takes them."""
    found: list[FreeLength] = []
    return found, {key: numbered(option, found) for key, option in options.items()}


def _over_grid(value: Any, grid: grids.Grid, summed: int, name: str) -> Function:
    if _fixed(own := grid[:summed] if summed else grid) == own:
        return grids.over_grid(value, _fixed(grid), summed, name)
    found, options = _with_rulers(grid=grid)
    rulers = [x.ruler for x in found]
    return grids.over_free_grid(value, *rulers, **options, summed=summed, name=name)


def is_in_formula() -> bool:
    """Internal: whether a formula is being traced."""
    return _current.get() is not None


def subscript(x: Any, key: Any, as_numpy: bool = False) -> Any:
    """Internal: `x[key]` or `x.np[key]`, which in a formula may have indices."""
    items = key if isinstance(key, tuple) else (key,)
    if not any(map(is_symbolic, items)):
        return slicing.subscript(x, key, as_numpy)
    if not is_in_formula():
        raise TypeError(
            "a variable cannot be a subscript outside C.compute; use C.gather(table, indices)."
        )
    return element(x, items)


def element(x: Any, items: Sequence[Any]) -> Function:
    """Internal: `x[items]` in a formula, where some item is an index or a variable."""
    scope, table = _open_scope(), as_variable(x)
    if scope.depends_on_indices(table):
        raise TypeError("a value in a formula is one number; give all indices at once, as a[i, j].")
    indices: list[grids.Expression | None] = []
    data = []
    for item in items:
        if (expression := _expression_of(item)) is None:
            if not is_symbolic(item):
                raise TypeError(
                    f"a subscript in a formula is an index, an integer or a value, not {item!r}."
                )
            data.append(scope.checked(as_variable(item)))
        indices.append(expression)
    scope.tables.append(table)
    needs_lengths = data or any(is_free(index, scope.grid) for index in indices)
    grid = scope.grid if needs_lengths else _fixed(scope.grid)
    found, options = _with_rulers(indices=indices, grid=grid, boundary=scope.boundary)
    return scope.own(grids.element_at(table, *data, *[x.ruler for x in found], **options))


class _Scope:
    """One call of `compute` or `sum_over`. A sum shares the records of the formula around it."""

    def __init__(self, lengths: grids.Grid, boundary: str, outer: _Scope | None) -> None:
        if boundary not in BOUNDARIES:
            raise ValueError(f"boundary is one of {BOUNDARIES}, not {boundary!r}.")
        self.lengths, self.boundary = lengths, boundary
        self.grid: grids.Grid = lengths + (outer.grid if outer else ())
        #: The scopes whose indices and values may be used here.
        self.visible: list[_Scope] = [self, *(outer.visible if outer else ())]
        self.tables: list[Variable] = outer.tables if outer else []
        #: The values that come straight from indices, and where each was made.
        self._makers: dict[Variable, _Scope] = {}
        #: No node with a lower serial number can depend on an index.
        self._start: int = next(serial_numbers)
        if (around := _current.get()) is not None:
            # To the formula around it, the result of another `compute` is a tensor like any other.
            self._makers = around._makers if outer else dict(around._makers)
            self._start = around._start

    def trace(self, formula: Callable[..., Any]) -> Variable:
        """The value of `formula` on this scope's grid."""
        rank = len(self.grid)
        indices = [Index(("index", k - rank), [self]) for k in range(len(self.lengths))]
        try:
            inspect.signature(formula).bind(*indices)
        except TypeError:
            shown = tuple(n if isinstance(n, int) else FreeDimension for n in self.lengths)
            raise TypeError(
                f"for the lengths {shown}, the formula must be a Python function of "
                f"{len(indices)} indices."
            ) from None
        with self._opened():
            result = formula(*indices)
            if not (is_symbolic(result) or isinstance(result, Real)):
                raise TypeError(f"a formula must return one value, not {type(result).__name__}.")
            if not is_symbolic(result):
                result = Constant(result, dtype=FLOAT64)
            return self.checked(as_variable(result))

    @contextmanager
    def _opened(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def finish(self, value: Variable, summed: int, dtype: Any, name: str) -> Function:
        """The result of a whole formula."""
        if dtype is None and value.is_from_constants and ir.is_float(np.dtype(value.dtype)):
            # Otherwise the indices would make it float64.
            given = [np.dtype(x.dtype) for x in self.tables if x.dtype]
            dtypes = [x for x in given if ir.is_float(x)]
            dtypes = dtypes or [x.dtype for x in _with_rulers(grid=self.grid)[0]]
            dtype = np.result_type(*dtypes) if dtypes else default_dtype()
        converted = value if dtype is None or dtype == value.dtype else cast(value, dtype)
        return _over_grid(converted, self.grid, summed, name)

    def own(self, value: Function) -> Function:
        """Note that `value` lies on this scope's grid."""
        self._makers[value.output] = self
        return value

    def require_visible(self, scopes: Sequence[_Scope]) -> None:
        """Elsewhere, the axis of an index means another index or none."""
        if any(scope not in self.visible for scope in scopes):
            raise _out_of_scope()

    def depends_on_indices(self, value: Variable) -> bool:
        """Whether `value` is computed from an index."""
        return value in self._dependents(value)

    def checked(self, value: Variable) -> Variable:
        """`value`, which must be one number for each point of the grid."""
        dependents = self._dependents(value)
        for variable in dependents:
            node = variable.producer
            if variable in self._makers:
                self.require_visible([self._makers[variable]])
            elif node is not None and not isinstance(node, Block):
                operation = node.operation if isinstance(node, OperationNode) else None
                if operation is None or not operation.is_elementwise or operation.takes_context:
                    raise TypeError(
                        f"{node.label} ({node.origin}) is not elementwise, so a formula cannot "
                        "apply it to indexed values. Apply it to the whole tensor, or use sum_over."
                    )
                operands = [x if x in dependents else _scalar(x) for x in node.inputs]
                if operands != node.inputs:
                    node.replace_inputs(operands)
        return value if value in dependents else _scalar(value)

    def _dependents(self, value: Variable) -> set[Variable]:
        """`value` and what it is computed from, as far as they depend on an index."""

        def sources(x: Variable) -> Sequence[Variable]:
            return () if x in self._makers or x.serial < self._start else sources_of(x)

        found: set[Variable] = set()
        for variable in ir.postorder([value], sources):
            if variable in self._makers or not found.isdisjoint(sources(variable)):
                found.add(variable)
        return found


_current: ContextVar[_Scope | None] = ContextVar("formula", default=None)


def _scalar(x: Variable) -> Variable:
    """A whole tensor would broadcast against the grid. Its shape may not be known until later."""
    return x if x.shape == () else grids.scalar_in_formula(x).output


def _open_scope() -> _Scope:
    if (scope := _current.get()) is None:
        raise _out_of_scope()
    return scope


def _out_of_scope() -> ValueError:
    return ValueError(
        "an index, or a value at one, was used outside the formula that it belongs to. "
        "A formula may nest C.sum_over, but a nested C.compute cannot use its indices."
    )


def _expression_of(item: Any) -> grids.Expression | None:
    if isinstance(item, Index):
        if item._scopes:
            _open_scope().require_visible(item._scopes)
        return item._expression
    return int(item) if isinstance(item, Integral) else None


def _arithmetic(sign: str, on_numbers: Any, is_reflected: bool = False) -> Any:
    def method(self: Index, other: Any) -> Any:
        if (expression := _expression_of(other)) is None:
            return on_numbers(self, other)
        pair = (expression, self._expression) if is_reflected else (self._expression, expression)
        return Index(
            (sign, *pair), self._scopes + (other._scopes if isinstance(other, Index) else [])
        )

    return method


class Index(Operators):
    """Internal: an index of a formula, a free length, or integer arithmetic on some.

    It stays exact under `+ - * // %` with integers. Any other operation takes it as a number.
    """

    def __init__(self, expression: grids.Expression, scopes: list[_Scope]) -> None:
        self._expression, self._scopes = expression, scopes

    @property
    def output(self) -> Variable:
        """The index as a float64 constant, which takes the dtype of whatever it meets.

        What depends on a free length is no constant, so it has the dtype of that length's tensor.
        """
        expression, scope = _expression_of(self), _open_scope() if self._scopes else None
        grid = scope.grid if scope else ()
        if is_free(expression, grid):
            found, options = _with_rulers(expression=expression, grid=grid)
            rulers = [x.ruler for x in found]
            value = grids.free_index_value(*rulers, **options, dtype=found[0].dtype)
        else:
            value = grids.index_value(Constant(0, dtype=FLOAT64), expression, _fixed(grid))
        return (scope.own(value) if scope else value).output

    @property
    def outputs(self) -> tuple[Variable]:
        """The same, as a function lists it."""
        return (self.output,)

    __add__, __radd__ = _arithmetic("+", Operators.__add__), _arithmetic("+", Operators.__radd__)
    __mul__, __rmul__ = _arithmetic("*", Operators.__mul__), _arithmetic("*", Operators.__rmul__)
    __sub__ = _arithmetic("-", Operators.__sub__)
    __rsub__ = _arithmetic("-", Operators.__rsub__, is_reflected=True)

    def __neg__(self) -> Any:
        return 0 - self

    def __floordiv__(self, divisor: int) -> Index:
        if not isinstance(divisor, Integral) or divisor == 0:
            raise TypeError("an index takes // and % only by an integer that is not 0.")
        return Index(("//", self._expression, int(divisor)), self._scopes)

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    def __eq__(self, other: Any) -> Any:
        return logic.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        return logic.not_equal(self, other)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "an index stands for all its values at once, so Python and NumPy cannot use it. Make "
            "a table a C.constant before indexing it, branch with C.element_select, and loop with "
            "C.sum_over."
        )

    __bool__ = __index__ = __float__ = __array__ = __iter__ = _refuse
