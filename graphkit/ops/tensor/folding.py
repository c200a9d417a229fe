"""Internal: combining the updates that go to each row of a table.

The IR can only add at positions, which would spoil -0.0, infinity and NaN. So this finds out which
update each position gets, and gathers it.
"""

from graphkit import ir
from graphkit.ir import BOOL, INT64, Node

_ROWS = ir.Gather(0, 0)


def folded_into_rows(table: Node, targets: Node, updates: Node, combine: str | None) -> Node:
    """A matrix with a row of `updates`, of which there is at least one, for each target.

    The elementwise function `combine` joins them to the table's. Without one, the last wins.
    """
    # Sorting brings the updates of each target together, in their order.
    (count,) = targets.shape
    order, place = ir.TopIndices(count)(targets), ir.Iota(count, INT64)()
    targets, updates = _ROWS(targets, order), _ROWS(updates, order)
    last = ir.size_value(count - 1, INT64)
    is_last = ir.equal(place, last) | ir.not_equal(
        targets, _ROWS(targets, ir.minimum(place + 1, last))
    )
    if combine is not None:
        updates = _fold_runs(combine, _ROWS(table, targets), updates, is_last)
    # Counted from 1, so that 0 is a row without an update.
    winner = ir.ScatterAdd(_ROWS, table.shape[:1])(targets, ir.select(is_last, place + 1, 0))
    return ir.select(
        ir.expand_dims(winner > 0, 1), _ROWS(updates, ir.maximum(winner - 1, 0)), table
    )


def _fold_runs(combine: str, firsts: Node, rows: Node, is_last: Node) -> Node:
    """Running totals of `rows`, which begin anew from `firsts` after each that `is_last`."""
    loop = ir.Loop(rows.shape[0])
    is_first = loop.state(ir.literal(True, BOOL))
    before = loop.state(ir.full(rows.shape[1:], 0, rows.dtype))
    total = ir.elementwise(
        combine, ir.select(is_first, loop.slice(firsts), before), loop.slice(rows)
    )
    loop.update(is_first, loop.slice(is_last))
    loop.update(before, total)
    return loop.finish([total])[0][0]
