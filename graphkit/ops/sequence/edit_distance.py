"""The edit distance between sequences of classes.

The table of the distances between prefixes is filled one antidiagonal at a time, as its cells do
not depend on each other. Entry i of diagonal d compares i tokens of `a` with d - i tokens of `b`.
"""

from collections.abc import Sequence
from typing import Any

from graphkit import ir
from graphkit.graph.lower import Context, Steps, Tensor, settle_by_broadcasting, take_steps, turn_of
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, INT64, Node, ShapeError
from graphkit.ops.composites import first_extreme
from graphkit.ops.sequence.steps import last_column, repeated_positions, running


@operation("EditDistanceError/edit_distance_error", settle=settle_by_broadcasting)
def edit_distance_error(
    input_a: Tensor,
    input_b: Tensor,
    subPen: float = 1,
    delPen: float = 1,
    insPen: float = 1,
    squashInputs: bool = False,
    tokensToIgnore: Any = (),
    *,
    context: Context,
) -> Tensor:
    """The edits that turn `input_a` into `input_b`, where a step stands for its largest element.

    The penalties choose the edits, and each edit then counts as 1. `squashInputs` merges runs of
    one token, and after that `tokensToIgnore` are dropped. The result is one number for the
    minibatch: the edits per remaining token of `input_b`, times the number of its steps.
    """
    if input_a.rank != 1 or input_a.shape != input_b.shape or not (input_a.axes and input_b.axes):
        raise ShapeError("needs two batches of vectors of one length.")
    input_a, input_b = map(_as_sequence, (input_a, input_b))
    a, b = [_tokens(x, squashInputs, tokensToIgnore) for x in (input_a, input_b)]
    edits = ir.reduce_sum(_count_edits(a, b, subPen, delPen, insPen), [0])
    steps = context.lowering.sample_count = input_b.sample_count
    error = edits * ir.cast(steps, FLOAT64) / ir.cast(b.sample_count, FLOAT64)
    return Tensor(ir.reshape(ir.select(edits > 0, error, 0), ()))


def _as_sequence(x: Tensor) -> Tensor:
    if x.is_sequence:
        return x
    one_step = Steps("sample", ir.full(x.dynamic_shape, 1, INT64))
    return Tensor(ir.expand_dims(x.node, 1), (*x.axes, one_step))


def _tokens(x: Tensor, squashes: bool, ignored: Sequence[int]) -> Tensor:
    """The int64 classes that are compared. A sequence may be left with none."""
    classes = ir.reshape(first_extreme("maximum", x.node, 2), x.dynamic_shape)
    last = x.whole_steps.column - 1
    if not squashes and not ignored:
        return x.holding(classes)
    is_kept = x.positions <= last
    if squashes:
        is_kept &= ir.not_equal(classes, _one_earlier(classes)) | (x.positions < 1)
    for token in ignored:
        is_kept &= ir.not_equal(classes, token)
    ends = running("add", ir.cast(is_kept, INT64))
    kept = take_steps(classes, ir.minimum(repeated_positions(ends, ends.shape[1]), last))
    return Tensor(kept, (x.axes[0], Steps("tokens", last_column(ends))))


def _count_edits(a: Tensor, b: Tensor, substitute: float, delete: float, insert: float) -> Node:
    """For each pair of sequences, the number of edits on the cheapest way from one to the other."""
    (batch, a_room), b_room = a.node.shape, b.node.shape[1]
    loop = ir.Loop(a_room + b_room + 1)
    i = ir.Iota(a_room + 1, INT64)()
    j = turn_of(loop) - i
    zeros = ir.full((batch, a_room + 1), 0, FLOAT64)
    cost, older_cost, edits, older_edits = [loop.state(zeros) for _ in range(4)]

    in_b = ir.minimum(ir.maximum(j - 1, 0), ir.size_value(b_room - 1, INT64))
    is_match = ir.equal(ir.pad(a.node, 1, 1, 0), ir.Gather(1, 0)(b.node, in_b))
    by_substituting = _one_earlier(older_cost) + substitute
    by_deleting, by_inserting = _one_earlier(cost) + delete, cost + insert
    substitutes = by_substituting <= ir.minimum(by_deleting, by_inserting)

    def chosen(matched: Node, substituted: Node, deleted: Node, inserted: Node) -> Node:
        inner = ir.select(by_deleting < by_inserting, deleted, inserted)
        inner = ir.select(is_match, matched, ir.select(substitutes, substituted, inner))
        on_edge = ir.select(j > 0, inserted, ir.select(i > 0, deleted, 0))
        return ir.select((i > 0) & (j > 0), inner, on_edge)

    diagonal = _one_earlier(older_edits)
    new_edits = chosen(diagonal, diagonal + 1, _one_earlier(edits) + 1, edits + 1)
    loop.update(cost, chosen(_one_earlier(older_cost), by_substituting, by_deleting, by_inserting))
    loop.update(older_cost, cost)
    loop.update(older_edits, edits)
    is_within = turn_of(loop) <= a.steps.column + b.steps.column
    loop.update(edits, ir.select(is_within, new_edits, edits))
    return take_steps(loop.finish([])[1][edits], a.steps.lengths)


def _one_earlier(rows: Node) -> Node:
    return ir.narrow(ir.pad(rows, 1, 1, 0), 1, 0, rows.shape[1])
