"""Internal: the operations that a formula of `compute` is traced into.

A formula is computed for all values of its indices at once. Each index has an axis of a `grid`, and
a value has length 1 on the axes of the indices that it does not depend on. So elementwise ops need
only broadcast. A sum puts the axes of its indices in front, where no other value is moved by them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphkit import ir
from graphkit.graph.lower import Indices, Tensor, align
from graphkit.graph.nodes import Takes, working_dtype
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, Node, ShapeError, Size
from graphkit.ops.formulas.affine import Affine, view_at
from graphkit.ops.formulas.boundaries import brought_inside, extended
from graphkit.ops.formulas.lengths import is_free, measured
from graphkit.ops.tensor.indexing import exact_position, take_at, to_index

#: An integer, `("index", axis)` with an axis counted from the end, `("length", k)` for a
#: free length, or `(operator, left, right)`.
Expression: TypeAlias = int | tuple[Any, ...]
#: The length of each index: as an attribute an expression, and in a definition a size.
Grid: TypeAlias = tuple[Any, ...]

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
#: Past this many times the elements that are there or are read, a margin is not worth building.
_MAX_MARGIN = 16
_CURE = (
    'Choose a boundary rule, such as boundary="zero" or "wrap", or shift the index and compute a '
    "smaller shape."
)


def _evaluate(
    expression: Expression,
    indices: Sequence[Any],
    divide: Callable[..., Any] = operator.floordiv,
    length: Callable[[Size], Any] = lambda size: size,
) -> Any:
    if isinstance(expression, int):
        return expression
    kind, *operands = expression
    if kind == "index":
        return indices[operands[0]]
    if kind == "length":
        return length(operands[0])
    apply = divide if kind == "//" else _OPERATORS[kind]
    return apply(*[_evaluate(operand, indices, divide, length) for operand in operands])


def _sizes(grid: Grid, rulers: Sequence[Tensor]) -> Grid:
    """As for a `range`, a negative length is 0."""
    sizes = [_evaluate(measured(length, rulers), ()) for length in grid]
    return tuple(max(size, 0) if isinstance(size, int) else size for size in sizes)


def _on_grid(expression: Expression, grid: Grid) -> Node:
    """Its values in float64, where they are exact."""
    if isinstance(expression, int):
        return ir.literal(expression, FLOAT64)
    indices = [ir.positions(grid, axis, FLOAT64) for axis in range(len(grid))]
    return _evaluate(
        expression, indices, lambda x, y: ir.floor(x / y), lambda n: ir.size_value(n, FLOAT64)
    )


def _as_affine(expression: Expression, grid: Grid) -> Affine | None:
    names = {axis: f"index{axis}" for axis, length in enumerate(grid) if length not in (0, 1)}
    symbols = [ir.symbol(names[axis]) if axis in names else 0 for axis in range(len(grid))]
    value = _evaluate(expression, symbols)
    steps: dict[int, Any] = {k: ir.sizes.coefficient(value, name) for k, name in names.items()}
    start = value - sum(step * symbols[k] for k, step in steps.items())
    if not all(isinstance(number, int) for number in (start, *steps.values())):
        return None
    return Affine(start, {k: step for k, step in steps.items() if step}, grid)


@operation("FormulaIndex/index_value")
def index_value(zero: Tensor, expression: Expression, grid: Grid) -> Tensor:
    """An expression in the indices, as numbers. Being a constant, `zero` makes them one too."""
    return Tensor(ir.cast(_on_grid(expression, grid), zero.node.dtype))


@operation("FormulaIndex/free_index_value")
def free_index_value(
    *rulers: Indices, expression: Expression, grid: Grid, dtype: np.dtype
) -> Tensor:
    """The same, where a length is free."""
    values = _on_grid(measured(expression, rulers), _sizes(grid, rulers))
    return Tensor(ir.cast(values, working_dtype(dtype)))


@operation("FormulaElement/element_at", takes=Takes.ANYTHING)
def element_at(
    table: Tensor, *given: Indices, indices: tuple[Any, ...], grid: Grid, boundary: str
) -> Tensor:
    """The first operand at an expression for each axis. For None, the next operand is the index.

    Any further operands are rulers.
    """
    data, rulers = list(given), given[indices.count(None) :]
    indices, grid = tuple(measured(x, rulers) for x in indices), _sizes(grid, rulers)
    if len(indices) != table.rank:
        raise ShapeError(
            f"was given {len(indices)} indices for {table.rank} axes.\n"
            "In a formula, give one index for each axis. The batch axis takes none."
        )
    if 0 in grid:
        return table.holding(ir.full((*table.dynamic_shape, *grid), 0, table.node.dtype))
    resolved: list[Affine | Tensor] = []
    for axis, expression in zip(table.static_axes, indices, strict=True):
        if expression is None:
            index: Affine | Tensor = _from_data(data.pop(0), table.node.shape[axis], len(grid))
        elif is_free(expression, grid):
            taken = {k for x in resolved if isinstance(x, Affine) for k in x.steps}
            index = _from_free_expression(table.node.shape[axis], expression, grid, boundary, taken)
        else:
            node, index = _from_expression(table.node, axis, expression, grid, boundary)
            table = table.holding(node)
        resolved.append(index)
    table, affine = _gather_irregular(table, resolved, grid, boundary)
    return table.holding(view_at(table.node, affine, grid))


def _from_data(index: Tensor, length: Size, rank: int) -> Tensor:
    position = exact_position(index.node, length)
    position = position if ir.is_float(position.dtype) else ir.cast(position, FLOAT64)
    return _with_rank(index.holding(position), rank)


def _from_expression(
    x: Node, axis: int, expression: Expression, grid: Grid, boundary: str
) -> tuple[Node, Affine | Tensor]:
    """The index on an axis, and `x` made to hold all of it if it is affine."""
    length = x.shape[axis]
    if isinstance(expression, int):  # as in any subscript
        if isinstance(length, int) and not -length <= expression < length:
            raise ir.index_error(expression, length)
        start = expression + length if expression < 0 else expression
        return ir.narrow(x, axis, start, 1), Affine(0, {}, grid)
    index = _as_affine(expression, grid)
    if boundary == "error" or length == 0:
        if index is None:
            fixed = [n if isinstance(n, int) else 1 for n in grid]  # it has no other indices
            values = np.asarray(_evaluate(expression, np.indices(fixed, sparse=True)))
            _require_inside(values.min(), values.max(), length)
        else:
            _require_inside(index.lowest, index.lowest + index.span - 1, length)
            return x, index
    elif index is not None and isinstance(length, int):
        # The same margin at both ends lets `u[i - 1]` and `u[i + 1]` share one extension.
        margin = max(0, -index.lowest, index.lowest + index.span - length)
        if margin <= _MAX_MARGIN * max(length, *map(ir.sizes.estimate, grid)):
            return extended(x, axis, margin, boundary), index._replace(start=index.start + margin)
    return x, Tensor(_on_grid(expression, grid))


def _from_free_expression(
    length: Size, expression: Expression, grid: Grid, boundary: str, taken: set[int]
) -> Affine | Tensor:
    """A view for one index that no earlier axis has `taken`, if it stays inside. Else a gather."""
    index = _as_affine(expression, grid)
    if index is not None and len(index.steps) == 1 and taken.isdisjoint(index.steps):
        ((k, step),) = index.steps.items()
        spare = length - index.start - step * (grid[k] - 1) - 1
        is_inside = index.start >= 0 and isinstance(spare, int) and spare >= 0
        if step > 0 and boundary == "error" and not is_inside:
            if index.start < 0 or isinstance(spare, int):
                raise IndexError(
                    "an index of the formula runs outside an axis of free length. " + _CURE
                )
            is_inside = True  # a slice assumes so, and otherwise it is checked again with numbers
        if step > 0 and is_inside:
            return index
    positions = _on_grid(expression, grid)
    if boundary == "error":  # it does not count from the end, as an index from data would
        positions = ir.select(positions < 0, positions - ir.size_value(length, FLOAT64), positions)
    return Tensor(positions)


def _require_inside(lowest: int, highest: int, length: Size) -> None:
    if lowest < 0 or (isinstance(length, int) and highest >= length):
        axis = f"an axis of length {length}" if isinstance(length, int) else "an axis"
        raise IndexError(
            f"an index of the formula runs from {lowest} to {highest}, which is out of range for "
            f"{axis}. {_CURE}"
        )


def _gather_irregular(
    table: Tensor, indices: list[Affine | Tensor], grid: Grid, boundary: str
) -> tuple[Tensor, list[Affine]]:
    """Look up the indices that are not affine. What remains is an affine read of the result."""
    looked_up = {k: index for k, index in enumerate(indices) if isinstance(index, Tensor)}
    affine = {k: index for k, index in enumerate(indices) if isinstance(index, Affine)}
    if not looked_up:
        return table, list(affine.values())
    varying = {k for index in looked_up.values() for k, n in enumerate(index.shape) if n != 1}
    for k in [k for k, index in affine.items() if varying & index.steps.keys()]:
        # Or `a[i, label[i]]` would be the diagonal of a gather of every label from every row.
        start, steps, _ = affine.pop(k)
        terms = [ir.positions(grid, axis, FLOAT64) * step for axis, step in steps.items()]
        looked_up[k] = Tensor(sum(terms, ir.literal(start, FLOAT64)))
    order = [*range(len(table.axes)), *[table.static_axes[k] for k in (*looked_up, *affine)]]
    rows = _rows_at(table.holding(ir.transpose(table.node, order)), [*looked_up.values()], boundary)
    own = [Affine(0, {k: 1} if rows.shape[k] != 1 else {}, grid) for k in range(len(grid))]
    return rows, [*own, *affine.values()]


def _rows_at(table: Tensor, coordinates: list[Tensor], boundary: str) -> Tensor:
    """`table[*coordinates]`, for floats that may be out of range."""
    checked, masks = [], []
    for coordinate, length in zip(coordinates, table.shape, strict=False):
        position = coordinate.node
        if boundary != "error":
            whole = ir.sign(position) * ir.floor(ir.absolute(position))
            position = brought_inside(whole, length, boundary)
            masks.append(coordinate.holding(ir.equal(position, whole)))
        checked.append(coordinate.holding(to_index(position, length)))
    rows, row = take_at(table, checked), (1,) * (table.rank - len(coordinates))
    for mask in masks if boundary == "zero" else ():
        (is_inside, values), _ = align(mask.reshaped((*mask.shape, *row)), rows)
        rows = rows.holding(ir.select(is_inside, values, 0))
    return rows


def _with_rank(value: Tensor, rank: int) -> Tensor:
    """A subscript such as `w[0, 0]` keeps its axes, so a value may have more than its grid."""
    return value.reshaped(value.with_rank(rank).shape[max(value.rank - rank, 0) :])


@operation("FormulaScalar/scalar_in_formula", takes=Takes.ANYTHING)
def scalar_in_formula(x: Tensor) -> Tensor:
    """`x`, which has no index, and so must be one number."""
    if any(length != 1 for length in x.shape):
        raise ShapeError(
            "has several elements, where a formula needs one number.\nIndex it, as in w[i]."
        )
    return x


@operation(
    "FormulaResult/over_grid", guess=lambda value, grid, summed: grid[summed:], takes=Takes.NUMBERS
)
def over_grid(value: Tensor, grid: Grid, summed: int) -> Tensor:
    """A formula's value on its grid, summed over the first `summed` axes.

    After a sum, the other axes keep length 1 where the value does not depend on them.
    """
    return _over_grid(value, grid, summed)


@operation("FormulaResult/over_free_grid", takes=Takes.NUMBERS)
def over_free_grid(value: Tensor, *rulers: Indices, grid: Grid, summed: int) -> Tensor:
    """The same, where a length is free."""
    return _over_grid(value, _sizes(grid, rulers), summed)


def _over_grid(value: Tensor, grid: Grid, summed: int) -> Tensor:
    value = _with_rank(value, len(grid))
    shape = (*grid[:summed], *value.shape[summed:]) if summed else grid
    filled = ir.broadcast(value.node, (*value.dynamic_shape, *shape))
    total = ir.reduce_sum(filled, value.static_axes[:summed])
    return value.holding(total).reshaped(shape[summed:])
