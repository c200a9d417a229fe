"""Measures of a model's quality that are not differentiated."""

import operator
from typing import Any

from graphkit import ir
from graphkit.graph.lower import Tensor, settle_by_broadcasting
from graphkit.graph.operation import operation
from graphkit.ir import ShapeError
from graphkit.ops import composites
from graphkit.ops.math.activations import one_at_maximum
from graphkit.ops.math.reductions import reduced_axes
from graphkit.ops.nn.scoring import (
    LAST_AXIS,
    Queries,
    count,
    ranking_columns,
    scores_and_targets,
    without_axes,
)
from graphkit.ops.sequence.edit_distance import edit_distance_error

__all__ = ["classification_error", "edit_distance_error", "ndcg_at_1"]


@operation("ClassificationError/classification_error", settle=settle_by_broadcasting)
def classification_error(
    output_vector: Tensor, target_vector: Tensor, axis: Any = -1, topN: int = 1
) -> Tensor:
    """1 where the first largest score is not at the target's class, along the last axis.

    With another `axis`, the result is the mean over the sample's other axes, and a prediction is
    right only if the target is 1 at every largest score and 0 elsewhere.

    With `topN` above 1, the result is one count for the whole batch: of the samples whose largest
    target is not at one of their `topN` largest scores.

    >>> scores, label = C.input_variable(2), C.input_variable(2)
    >>> error = C.classification_error(scores, label)
    >>> error.eval({scores: [[9, 1], [9, 1]], label: [[1, 0], [0, 1]]})
    array([[0.],
           [1.]], dtype=float32)
    """
    if operator.index(topN) < 1:
        raise ShapeError(f"needs a topN of at least 1, not {topN}.")
    if topN > 1:
        if axis not in LAST_AXIS:
            raise ShapeError("cannot combine topN with an axis.")
        return _misses_among_top(output_vector, target_vector, topN)
    scores, target = scores_and_targets(output_vector, target_vector, axis)
    if axis not in LAST_AXIS:
        return _mean_error(scores, target, reduced_axes(scores, axis))
    along = scores.node_axis(axis)
    hit = ir.reduce_sum(one_at_maximum(scores.node, along) * target.node, [along])
    return scores.holding(1 - hit)


def _mean_error(scores: Tensor, target: Tensor, axes: tuple[int, ...]) -> Tensor:
    largest = ir.reduce("maximum", scores.node, axes)
    predicted = ir.cast(ir.equal(scores.node, largest), largest.dtype)
    differs = composites.keeping_nan(ir.not_equal(predicted, target.node), scores.node)
    error = ir.reduce_mean(ir.reduce("maximum", differs, axes), scores.static_axes)
    return without_axes(scores.holding(error), (*axes, *scores.static_axes))


def _misses_among_top(scores: Tensor, target: Tensor, top: int) -> Tensor:
    scores, target = [x.reshaped([ir.product(x.shape)]) for x in (scores, target)]
    scores, target = scores_and_targets(scores, target, axis=-1)
    (classes,), along, score = scores.shape, scores.node_axis(0), scores.node
    if isinstance(classes, int) and top > classes:
        raise ShapeError(f"cannot take the top {top} of {classes} classes.")
    label = composites.first_extreme("maximum", target.node, along)
    own = ir.take_along_axis(score, label, along)
    is_earlier = ir.positions(score.shape, along, ir.INT64) < label
    rank = count((score > own) | (ir.equal(score, own) & is_earlier), along, like=score)
    misses = composites.keeping_nan(rank >= top, ir.reduce("maximum", score, [along]))
    return Tensor(ir.reshape(ir.reduce_sum(scores.holding(misses).masked(0), range(along)), ()))


@operation("NDCG/ndcg_at_1")
def ndcg_at_1(output: Tensor, gain: Tensor, group: Tensor) -> Tensor:
    """The gain of each query's top-scored sample as a share of its largest gain.

    The result is one number for the batch: the mean over the queries, in percent, times the number
    of samples. Queries are as for `lambda_rank`, and so is the cost, quadratic in the batch.
    """
    queries = Queries(*ranking_columns(output, gain, group))
    chosen, best = [
        ir.select(queries.rank_by(key) < 1, queries.gain, 0)
        for key in (queries.score, queries.gain)
    ]
    return Tensor(queries.percentage(composites.GuardedDivide()(chosen, queries.total(best))))
