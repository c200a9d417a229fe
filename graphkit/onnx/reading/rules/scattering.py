"""Operators that write at positions which come from the data."""

from graphkit import ir
from graphkit.ir import BOOL, FLOAT64, INT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, axis_of, rule
from graphkit.onnx.reading.rules.indexing import (
    length_of,
    offsets,
    require_within,
    tuple_offsets,
    with_shape,
    wrapped,
)
from graphkit.ops.tensor.folding import folded_into_rows

_OF_NUMBERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_OF_FLAGS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_ROWS = ir.Gather(0, 0)


def scatter_rows(table: Node, targets: Node, updates: Node, reduction: str) -> Node:
    """A matrix with a row of `updates` for each target. Without a reduction, the last one wins."""
    is_mean = reduction == "mean" and ir.is_float(table.dtype)
    if reduction not in ("none", *_OF_NUMBERS) and not is_mean:
        raise Unsupported(f"has the reduction {reduction!r} for {table.dtype}")
    if updates.size == 0:
        return table
    if ir.exact_comparisons() and not isinstance(updates.shape[0], int) and reduction == "none":
        # A file gets no second try if there are none, so one more goes to a row of its own.
        rows = table.shape[0]
        spare = ir.reshape(ir.size_value(rows, targets.dtype), (1,))
        padded = (
            ir.pad(table, 0, 0, 1),
            ir.concatenate([targets, spare], 0),
            ir.pad(updates, 0, 0, 1),
        )
        return ir.narrow(folded_into_rows(*padded, None), 0, 0, rows)
    if reduction == "mean":
        wide = ir.cast(table, FLOAT64), targets, ir.cast(updates, FLOAT64)
        ones = [ir.full((x.shape[0], 1), 1, FLOAT64) for x in (table, updates)]
        counts = scatter_rows(ones[0], targets, ones[1], "add")
        return ir.cast(scatter_rows(*wide, "add") / counts, table.dtype)
    if reduction == "add" and table.dtype != BOOL:
        return table + ir.ScatterAdd(_ROWS, table.shape)(targets, updates)
    combine = (_OF_FLAGS if table.dtype == BOOL else _OF_NUMBERS).get(reduction)
    return folded_into_rows(table, targets, updates, combine)


@rule("ScatterElements", "Scatter")
def _scatter_elements(
    call: Call, data: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    axis = axis_of(axis, data.rank)
    require_within(call, indices, data, axis)
    coordinates = [ir.positions(indices.shape, k, INT64) for k in range(data.rank)]
    coordinates[axis] = call.positions(indices, data.shape[axis])
    targets = ir.reshape(offsets(coordinates, data.shape), (indices.size,))
    table, rows = [ir.reshape(x, (x.size, 1)) for x in (data, with_shape(updates, indices.shape))]
    return ir.reshape(scatter_rows(table, targets, rows, reduction), data.shape)


@rule("ScatterND")
def _scatter_nd(
    call: Call, data: Node, indices: Node, updates: Node, *, reduction: str = "none"
) -> Node:
    targets, depth = tuple_offsets(call, indices, data.shape)
    updates = with_shape(updates, targets.shape + data.shape[depth:])
    width = ir.product(data.shape[depth:])
    table = ir.reshape(data, (ir.product(data.shape[:depth]), width))
    targets, rows = ir.reshape(targets, (targets.size,)), ir.reshape(updates, (targets.size, width))
    return ir.reshape(scatter_rows(table, targets, rows, reduction), data.shape)


@rule("TensorScatter")
def _tensor_scatter(
    call: Call,
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Node:
    axis = axis_of(axis, cache.rank)
    if mode not in ("linear", "circular"):
        raise Unsupported(f"has the mode {mode!r}")
    batch, size, count = cache.shape[0], cache.shape[axis], update.shape[axis]
    update = with_shape(update, ir.with_axis(cache.shape, axis, count))
    if axis == 0 or not call.allows(size, count):
        raise ShapeError(f"cannot write {update.shape} into {cache.shape} along axis {axis}.")
    if update.size == 0:
        return cache
    starts = ir.full((batch,), 0, INT64) if starts is None else with_shape(starts, (batch,))
    if mode == "linear":  # the last step must fit
        starts = ir.cast(call.positions(starts + length_of(count - 1), size), INT64)
        starts = starts - length_of(count - 1)
    source = wrapped(ir.Iota(size, INT64)() - ir.expand_dims(starts, 1), size)
    is_written = source < length_of(count)
    moved = ir.Gather(axis, 1)(update, ir.select(is_written, source, 0))
    flags = ir.reshape(is_written, ir.with_axis((batch, *[1] * (cache.rank - 1)), axis, size))
    return ir.select(flags, moved, cache)
