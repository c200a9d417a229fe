"""Operators that keep some of their data: how much, only the data tells."""

import math

from graphkit import ir
from graphkit.ir import BOOL, INT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, axis_of, rule, same_size
from graphkit.onnx.reading.rules.indexing import (
    count_of_true,
    length_of,
    places_of_true,
    top_positions,
    with_shape,
    wrapped,
)
from graphkit.ops import composites
from graphkit.ops.tensor.sorting import sorted_positions

_ROWS = ir.Gather(0, 0)


def _edges(boxes: Node, are_centred: bool) -> list[Node]:
    """The lower and upper edge on one axis, then on the other. Each is (batch, boxes)."""
    a, b, c, d = [ir.reshape(ir.narrow(boxes, 2, k, 1), boxes.shape[:2]) for k in range(4)]
    if are_centred:
        return [a - c / 2, a + c / 2, b - d / 2, b + d / 2]
    return [ir.minimum(a, c), ir.maximum(a, c), ir.minimum(b, d), ir.maximum(b, d)]


def _overlap_too_much(these: list[Node], those: list[Node], threshold: Node) -> Node:
    height, width = [
        ir.minimum(these[k + 1], those[k + 1]) - ir.maximum(these[k], those[k]) for k in (0, 2)
    ]
    own, other = [(x[1] - x[0]) * (x[3] - x[2]) for x in (these, those)]
    share = height * width / (own + other - height * width)
    return (height > 0) & (width > 0) & (share > threshold)


@rule("NonMaxSuppression")
def _non_max_suppression(
    call: Call,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least_score: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    """Each turn keeps the best remaining box of every image and class, and drops its neighbours."""
    if (boxes.rank, scores.rank) != (3, 3):
        raise ShapeError("needs boxes of (batch, boxes, 4), and scores of (batch, classes, boxes).")
    batch, count = (
        same_size(boxes.shape[0], scores.shape[0]),
        same_size(boxes.shape[1], scores.shape[2]),
    )
    classes = scores.shape[1]
    boxes = composites.stop_gradient(with_shape(boxes, (batch, count, 4)))
    scores = composites.stop_gradient(with_shape(scores, (batch, classes, count)))
    if most is None or scores.size == 0:
        return ir.full((0, 3), 0, INT64)
    threshold = ir.literal(0, boxes.dtype) if overlap is None else ir.reshape(overlap, ())
    is_candidate = ir.full(scores.shape, True, BOOL)
    if least_score is not None:
        is_candidate = scores > ir.reshape(least_score, ())
    scores = ir.select(ir.is_nan(scores), -math.inf, scores)
    edges, places = _edges(boxes, bool(center_point_box)), ir.Iota(count, INT64)()

    loop = ir.Loop(count, stop=ir.minimum(ir.maximum(ir.reshape(most, ()), 0), length_of(count)))
    turn, remains = loop.state(ir.literal(1, INT64)), loop.state(is_candidate)
    kept_in = loop.state(ir.full(scores.shape, 0, INT64))
    top = ir.reduce("maximum", ir.select(remains, scores, -math.inf), [2])
    best = ir.reduce("minimum", ir.select(remains & (scores >= top), places, length_of(count)), [2])
    chosen = [ir.Gather(1, 1)(x, ir.minimum(best, length_of(count - 1))) for x in edges]
    is_near = _overlap_too_much([ir.expand_dims(x, 1) for x in edges], chosen, threshold)
    loop.update(remains, remains & ~is_near & ir.not_equal(places, best))
    loop.update(kept_in, ir.select(ir.equal(places, best), turn, kept_in))
    loop.update(turn, turn + 1)
    first = ir.reshape(ir.reduce("minimum", best, [0, 1]), ())
    loop.update(
        loop.stop, ir.select(first < length_of(count), loop.stop, ir.minimum(loop.stop, turn))
    )
    turns = ir.reshape(loop.finish([])[1][kept_in], (batch * classes, count))

    order = ir.positions(turns.shape, 0, INT64) * length_of(count) + turns
    keys = ir.reshape(ir.select(turns > 0, length_of(turns.size + 1) - order, 0), (turns.size,))
    found = ir.expand_dims(top_positions(keys, count_of_true(call, keys > 0)), 1)
    group = ir.elementwise("quotient", found, length_of(count))
    image = ir.elementwise("quotient", group, length_of(classes))
    return ir.concatenate([image, wrapped(group, classes), wrapped(found, count)], 1)


def _in_dictionary_order(rows: Node) -> Node:
    """The positions of a matrix's rows. A stable sort by each column, the last one first."""
    if rows.shape[1] == 1:
        return sorted_positions(ir.reshape(rows, rows.shape[:1]), 0, False)
    loop = ir.Loop(rows.shape[1], is_reversed=True)
    order, column = (
        loop.state(ir.Iota(rows.shape[0], INT64)()),
        loop.slice(ir.transpose_matrix(rows)),
    )
    loop.update(order, _ROWS(order, sorted_positions(_ROWS(column, order), 0, False)))
    return loop.finish([])[1][order]


@rule("Unique")
def _unique(call: Call, x: Node, *, axis: int | None = None, sorted: int = 1) -> list[Node]:
    x = ir.reshape(x, (x.size,)) if axis is None else x
    length = x.shape[axis := axis_of(axis or 0, x.rank)]
    if length == 0:
        return [x, *[ir.full((0,), 0, INT64)] * 3]
    width = ir.product(ir.with_axis(x.shape, axis, 1))
    rows = composites.counted(ir.reshape(ir.move_axis(x, axis, 0), (length, width)))
    rows = ir.full((length, 1), 0, INT64) if width == 0 else rows
    order, places = _in_dictionary_order(rows), ir.Iota(length, INT64)()
    these, before = _ROWS(rows, order), _ROWS(rows, _ROWS(order, ir.maximum(places - 1, 0)))
    differs = ir.not_equal(these, before) & (ir.equal(these, these) | ir.equal(before, before))
    is_new = (ir.reshape(ir.reduce_sum(ir.cast(differs, INT64), [1]), (length,)) > 0) | (places < 1)

    starts = places_of_true(call, is_new)
    ends = ir.concatenate([starts, ir.reshape(length_of(length), (1,))], 0)
    firsts, counts = _ROWS(order, starts), ir.narrow(ends, 0, 1, starts.size) - starts
    groups = ir.RunningSum(0, False, False)(ir.cast(is_new, INT64)) - 1
    inverse = ir.ScatterAdd(_ROWS, (length,))(order, groups)
    if not sorted:
        by_first = sorted_positions(firsts, 0, False)
        firsts, counts = _ROWS(firsts, by_first), _ROWS(counts, by_first)
        inverse = _ROWS(sorted_positions(by_first, 0, False), inverse)
    return [ir.Gather(axis, 0)(x, firsts), firsts, inverse, counts]
