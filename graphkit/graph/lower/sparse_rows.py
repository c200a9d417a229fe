"""Values that hold sparse rows: moving them, and multiplying by them without building them."""

from collections.abc import Callable

from graphkit import ir
from graphkit.ir import Node, Size
from graphkit.ir.sizes import estimate


def is_mostly_sparse(x: Node) -> bool:
    """Whether most columns come from sparse rows. Fewer at most double the work if built."""
    return 2 * _sparse_columns(x) > estimate(x.shape[-1]) if x.rank else False


def _sparse_columns(x: Node) -> int:
    while _restates_rows(x) or _shifts_rows(x):
        x = x.inputs[0]
    if _joins_columns(x):
        return sum(map(_sparse_columns, _columns_of(x)))
    return x.op.width if isinstance(x.op, ir.Sparse) else 0


def _joins_columns(x: Node) -> bool:
    return isinstance(x.op, ir.Concatenate) and x.op.axis == x.rank - 1


def _columns_of(joined: Node) -> list[Node]:
    """The parts in their order, however deep the joins are nested."""
    parts, pending = [], [joined]
    while pending:
        if _joins_columns(x := pending.pop()):
            pending += reversed(x.inputs)
        else:
            parts.append(x)
    return parts


def _restates_rows(x: Node) -> bool:
    is_view = isinstance(x.op, (ir.Broadcast, ir.Reshape, ir.AssumeShape))
    return is_view and x.inputs[0].shape[-1:] == x.shape[-1:]


def _shifts_rows(x: Node) -> bool:
    """Whether it adds one number to each sparse row, as a delay's initial state does."""
    if x.op != ir.Elementwise("add"):
        return False
    rows, shift = x.inputs
    return isinstance(rows.op, ir.Sparse) and shift.shape[-1:] == (1,) and rows.shape == x.shape


def with_rows_moved(x: Node, move: Callable[[Node], Node]) -> Node:
    """`move(x)`, where that picks or repeats whole rows of the last axis. Sparse ones stay so."""
    if isinstance(x.op, ir.Sparse):
        return x.op.moved(x, move)
    if _joins_columns(x) and is_mostly_sparse(x):
        parts = [with_rows_moved(part, move) for part in _columns_of(x)]
        return ir.concatenate(parts, parts[0].rank - 1)
    return move(x)


def looked_up(x: Node, table: Node, start: Size = 0) -> Node:
    """The product of `x` and as many of the table's rows, from `start` on.

    The table is read through gathers alone, so that its gradient touches only the rows in use.
    """
    if isinstance(x.op, ir.Sparse):
        return x.op.times(x, table, start)
    shape = (*x.shape[:-1], *table.shape[1:])
    if _sparse_columns(x) == 0:
        width, columns = x.shape[-1], ir.product(table.shape[1:])
        weights = ir.reshape(_rows_of(table, start, width), (width, columns))
        return ir.reshape(
            ir.matmul(ir.reshape(x, (ir.product(x.shape[:-1]), width)), weights), shape
        )
    if _joins_columns(x):
        products = []
        for part in _columns_of(x):
            products.append(looked_up(part, table, start))
            start += part.shape[-1]
        return sum(products[1:], products[0])
    found = looked_up(x.inputs[0], table, start)
    if _restates_rows(x):
        return type(x.op)(shape)(found)
    shift = ir.reshape(x.inputs[1], x.inputs[1].shape[:-1] + (1,) * (table.rank - 1))
    totals = ir.reduce_sum(_rows_of(table, start, x.shape[-1]), [0])
    return found + shift * ir.reshape(totals, table.shape[1:])


def _rows_of(table: Node, start: Size, count: Size) -> Node:
    if count == table.shape[0]:
        return table
    return ir.Gather(0, 0)(table, ir.Iota(count, ir.INT64)() + ir.size_value(start, ir.INT64))
