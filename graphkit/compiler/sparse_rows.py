"""Making a change to a few rows of a large table cost those rows.

The gradient of a lookup is a `ScatterAdd`: a table of zeros with a few rows set. Take an
elementwise formula of it, such as `table - rate * gradient`. If the formula gives `table` wherever
the gradient is 0, it is computed for the touched rows alone, and those are `Put` back. Rows that
repeat are summed first, so the arithmetic is that of the whole table.
"""

from collections.abc import Container, Sequence

import numpy as np

from graphkit import ir
from graphkit.ir import Node, Program, Size
from graphkit.ir.overwriting import last_equal, numbered
from graphkit.ir.sizes import estimate, symbols_of

#: A table is worth it if it has this many rows for each that is touched, and this many elements.
_ROWS_FOR_EACH, _SMALL_TABLE, _LARGE_TABLE = 4, 2**10, 2**16
#: A pass over the whole of a table this large looks up the touched rows, and clears no gradient.
_UNCACHED_TABLE, _MIN_WIDTH = 2**20, 8
_ZERO, _FALSE = ir.literal(0, ir.FLOAT64), ir.literal(False, ir.BOOL)


def with_sparse_rows(program: Program) -> Program:
    """The same program, rewritten wherever that pays."""
    order = ir.toposort(program.roots)
    #: What each formula of sparse tables is on the rows that they leave out, or None if it is new.
    elsewhere: dict[Node, Node | None] = {}
    needed_whole = set(program.roots)
    for node in order:
        if _is_sparse(node):
            elsewhere[node] = _ZERO
        elif _is_formula(node) and any(_is_inside(x, node) for x in node.inputs if x in elsewhere):
            # A table that is broadcast has rows of its own, which are not among those put back.
            operands = [elsewhere.get(x, x) if _is_inside(x, node) else x for x in node.inputs]
            elsewhere[node] = _on_zeros(node, operands)
        needed_whole.update(x for x in node.inputs if not _is_inside(x, node))
    if not elsewhere:
        return program
    new: dict[Node, Node] = {}
    for node in order:
        new[node] = node.op(*[new[x] for x in node.inputs])
        base = elsewhere.get(node) if node in needed_whole else None
        if base is not None and base.type == node.type and isinstance(base.op, (ir.Input, ir.Put)):
            new[node] = _put_back(node, new[base], elsewhere, new)
        elif isinstance(node.op, ir.ScatterAdd) and node not in needed_whole and _is_vast(node):
            new[node] = _looked_up(new[node])
    return program.with_roots([new[root] for root in program.roots])


def _is_formula(node: Node) -> bool:
    return isinstance(node.op, (ir.Elementwise, ir.Cast))


def _is_inside(operand: Node, user: Node) -> bool:
    return _is_formula(user) and operand.shape == user.shape


def _is_sparse(node: Node, typical: int = 8) -> bool:
    """The guess at the number of positions is low, as a wrong one then costs only a factor."""
    if not isinstance(node.op, ir.ScatterAdd):
        return False
    gather = node.op.gather
    count = sum(ir.product(x.shape[gather.shared :]) for x in node.inputs[::2])
    is_large = estimate(ir.product(node.shape[gather.shared :])) >= (
        _LARGE_TABLE if symbols_of(count) else _SMALL_TABLE
    )
    return is_large and estimate(node.shape[gather.axis]) >= _ROWS_FOR_EACH * estimate(
        count, typical
    )


def _is_vast(node: Node) -> bool:
    width = estimate(ir.product(node.shape[node.op.gather.axis + 1 :]))
    return (
        width >= _MIN_WIDTH and estimate(node.size, 1) >= _UNCACHED_TABLE and _is_sparse(node, 32)
    )


def _on_zeros(node: Node, operands: list[Node | None]) -> Node | None:
    """The formula's value for these operands, if it is one of them, 0 or false."""
    first, last = operands[0], operands[-1]
    are_zero = [x is not None and ir.is_literal(x, 0) for x in operands]
    if isinstance(node.op, ir.Cast):
        if first is not None and isinstance(first.op, ir.Cast):  # as for float16 weights
            (source,) = first.inputs
            is_undone = source.dtype == node.dtype and np.can_cast(source.dtype, first.dtype)
            return source if is_undone else None
        return _ZERO if first is _ZERO else None
    match node.op.name:
        case "negative" | "abs" if are_zero[0]:
            return _ZERO
        case "multiply" if any(are_zero) and all(x is not None and x.size == 1 for x in operands):
            return _ZERO
        case "add" | "subtract" if are_zero[1]:
            return first
        case "add" if are_zero[0]:
            return last
        case "not_equal" if all(are_zero):
            return _FALSE
        case "select" if first is _FALSE:
            return last
    return None


def _put_back(formula: Node, base: Node, sparse: Container[Node], new: dict[Node, Node]) -> Node:
    """`base` with the formula's value on the touched rows, unless those lie along two axes."""

    def operands(node: Node) -> Sequence[Node]:
        return node.inputs if _is_formula(node) and node.shape == formula.shape else ()

    parts = ir.postorder([formula], operands)
    tables = [x for x in parts if x in sparse and x.shape == formula.shape and not _is_formula(x)]
    if len({x.op.gather for x in tables}) > 1:
        return new[formula]
    scatters = [x.op(*[new[y] for y in x.inputs]) for x in tables]
    touched = _Touched(scatters)
    rows = {x: touched.rows_of(y) for x, y in zip(tables, scatters, strict=True)}
    for node in [x for x in parts if x not in rows]:
        if operands(node):
            rows[node] = node.op(*[rows[x] for x in node.inputs])
        elif node.size == 1:
            rows[node] = new[node]
        else:
            whole = ir.broadcast(new[node], formula.shape)
            rows[node] = touched.gather(whole, touched.positions)
    return ir.Put(touched.gather)(base, touched.positions, rows[formula])


def _looked_up(scatter: Node) -> Node:
    """The whole table, as a lookup of each row among the touched ones and a row of zeros."""
    touched = _Touched([scatter])
    *samples, count = touched.positions.shape
    untouched = ir.broadcast(ir.size_value(count, ir.INT64), (*samples, touched.length))
    places = numbered(untouched, touched.positions)
    own = places.op.gather(places, touched.positions)
    return touched.gather(touched.sums(scatter, own, count + 1), places)


class _Touched:
    """The positions that some scatters into tables of one shape name, in one list."""

    def __init__(self, scatters: Sequence[Node]) -> None:
        self.gather = gather = scatters[0].op.gather
        self.length = scatters[0].shape[gather.axis]
        self._indices = list(dict.fromkeys(x for y in scatters for x in y.inputs[::2]))
        flat = [
            ir.reshape(x, (*x.shape[: gather.shared], ir.product(x.shape[gather.shared :])))
            for x in self._indices
        ]
        self._starts = ir.Concatenate(gather.shared).starts(*flat)
        dtype = np.result_type(*[x.dtype for x in flat])
        self.positions = ir.concatenate([ir.cast(x, dtype) for x in flat], gather.shared)

    def rows_of(self, scatter: Node) -> Node:
        """A scatter's table at each of the positions."""
        own = last_equal(self.positions, self.length)
        return self.gather(self.sums(scatter, own, self.positions.shape[-1]), own)

    def sums(self, scatter: Node, places: Node, count: Size) -> Node:
        """The same scatter into only `count` rows, given a place among them for each position."""
        operands, shared = list(scatter.inputs), self.gather.shared
        for k, indices in list(enumerate(operands))[::2]:
            start = self._starts[self._indices.index(indices)]
            part = ir.narrow(places, shared, start, ir.product(indices.shape[shared:]))
            operands[k] = ir.reshape(part, indices.shape)
        shape = ir.with_axis(scatter.shape, self.gather.axis, count)
        return ir.ScatterAdd(self.gather, shape)(*operands)
