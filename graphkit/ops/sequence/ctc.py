"""Connectionist temporal classification: the likelihood of labels under all their alignments.

An alignment walks through the states blank, label 0, blank, label 1, ..., blank. At each step it
stays, moves on by one, or skips a blank between two different labels.
"""

import operator

from graphkit import ir
from graphkit.graph.lower import Context, Tensor, settle_by_broadcasting, take_steps, turn_of
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Node, ShapeError
from graphkit.ops.composites import LogAddExp, first_extreme
from graphkit.ops.sequence.steps import at_most_measured, last_column, repeated_positions, running

__all__ = ["forward_backward", "labels_to_graph"]

#: The logarithm of 0. It is finite, so that no difference of two of them is NaN.
_IMPOSSIBLE = -1e30


@operation("LabelsToGraph/labels_to_graph")
def labels_to_graph(labels: Node) -> Node:
    """The labels as `forward_backward` takes them, which is as they are.

    Each step is a one-hot row. It holds a 2 where a label starts, and a 1 where it goes on.
    """
    return labels


@operation("ForwardBackward/forward_backward", settle=settle_by_broadcasting)
def forward_backward(
    graph: Tensor,
    features: Tensor,
    blankTokenId: int,
    delayConstraint: int = -1,
    *,
    context: Context,
) -> Tensor:
    """The CTC loss of the scores `features`, before any softmax, as one sum for the minibatch.

    A sequence that its labels do not fit in has an infinite loss and no gradient. With a
    `delayConstraint` of d >= 0, each label must be over d steps after the next one starts in
    `graph`. As in CNTK, a d above 0 also bars blanks after the last label from step d on, except at
    the very last step.
    """
    if graph.axes != features.axes or graph.shape != features.shape or features.rank != 1:
        raise ShapeError("needs labels and scores that are vectors of one length, on one axis.")
    steps, (classes,) = features.whole_steps, features.shape
    if not isinstance(classes, int) or not 0 <= operator.index(blankTokenId) < classes:
        raise ShapeError(f"needs a blankTokenId that is one of its classes, not {blankTokenId}.")
    if operator.index(delayConstraint) < -1:
        raise ShapeError(f"needs a delayConstraint of -1 or more, not {delayConstraint}.")
    labels, starts, counts = _labels_of(graph, blankTokenId, context)

    state = ir.Iota(2 * labels.shape[1], INT64)()
    tokens = _interleaved(ir.full(labels.shape, blankTokenId, INT64), labels)
    log_probabilities = ir.move_axis(ir.LogSoftmax((2,))(features.node), 1, 0)
    may_skip = ir.not_equal(tokens, _shifted(tokens, 2, blankTokenId))
    final_blank = 2 * ir.expand_dims(counts, 1)

    loop = ir.Loop(features.node.shape[1])
    now, dtype = turn_of(loop), features.node.dtype
    at_start = ir.select(state < 1, ir.full(tokens.shape, 0, dtype), _IMPOSSIBLE)
    alpha = loop.state(at_start)
    skipping = ir.select(may_skip, _shifted(alpha, 2, _IMPOSSIBLE), _IMPOSSIBLE)
    arriving = LogAddExp()(LogAddExp()(alpha, _shifted(alpha, 1, _IMPOSSIBLE)), skipping)
    following = arriving + take_steps(loop.slice(log_probabilities), tokens)
    if delayConstraint >= 0:
        deadlines = _deadlines(starts, final_blank, delayConstraint)
        is_late = (now > deadlines) & (now < steps.column - 1)
        following = ir.select(is_late, _IMPOSSIBLE, following)
    loop.update(alpha, ir.select(now < steps.column, ir.maximum(following, _IMPOSSIBLE), alpha))

    is_end = (state <= final_blank) & (state >= final_blank - 1)
    total = ir.LogSumExp((1,))(ir.select(is_end, loop.finish([])[1][alpha], _IMPOSSIBLE))
    losses = ir.select(total < _IMPOSSIBLE / 2, float("inf"), -total)
    context.lowering.sample_count = features.sample_count
    return Tensor(ir.reshape(ir.reduce_sum(losses, [0]), ()))


def _labels_of(graph: Tensor, blank: int, context: Context) -> tuple[Node, Node, Node]:
    """Each sequence's labels and the steps where they start, with room for one more; a count."""
    marks = graph.holding(ir.reduce("maximum", graph.node, [2])).reshaped(()).masked(0)
    classes = ir.reshape(first_extreme("maximum", graph.node, 2), marks.shape)
    is_start = ir.equal(marks, 2)
    context.require(~is_start | ir.not_equal(classes, blank), "has the blank among its labels.")
    ends = running("add", ir.cast(is_start, INT64))
    longest = context.lowering.longest(last_column(ends))
    ends = at_most_measured(ends, longest)
    counts, starts = last_column(ends), repeated_positions(ends, longest + 1)
    return take_steps(classes, ir.minimum(starts, graph.steps.column - 1)), starts, counts


def _deadlines(starts: Node, final_blank: Node, delay: int) -> Node:
    """The last step at which an alignment may be in each state."""
    following = ir.pad(ir.narrow(starts, 1, 1, starts.shape[1] - 1), 1, 0, 1) + delay
    deadlines = _interleaved(following - 1, following)
    state, never = ir.Iota(deadlines.shape[1], INT64)(), 2**62
    deadlines = ir.select(state < final_blank - 2, deadlines, never)
    return ir.select(ir.equal(state, final_blank), delay - 1 if delay else never, deadlines)


def _interleaved(even: Node, odd: Node) -> Node:
    pairs = ir.concatenate([ir.expand_dims(even, 2), ir.expand_dims(odd, 2)], 2)
    return ir.reshape(pairs, (even.shape[0], 2 * even.shape[1]))


def _shifted(states: Node, distance: int, fill: float) -> Node:
    """For each state, the entry `distance` states before it."""
    batch, count = states.shape
    filler = ir.full((batch, distance), fill, states.dtype)
    return ir.concatenate([filler, ir.narrow(states, 1, 0, count - distance)], 1)
