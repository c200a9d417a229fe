"""Operators that read at positions which come from the data."""

from graphkit import ir
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, axis_of, rule


def length_of(size: Size) -> Node:
    """A size as an int64 scalar."""
    return ir.size_value(size, INT64)


def wrapped(position: Node, size: Size) -> Node:
    """int64 positions modulo a positive size."""
    rest = position - ir.elementwise("quotient", position, length_of(size)) * length_of(size)
    return ir.select(rest < 0, rest + length_of(size), rest)


def with_shape(x: Node, shape: ir.Shape) -> Node:
    """`x`, which must have this shape."""
    if x.rank != len(shape) or any(
        isinstance(a - b, int) and a != b for a, b in zip(x.shape, shape, strict=True)
    ):
        raise ShapeError(f"needs an operand of shape {shape}, not {x.shape}.")
    return ir.assume_shape(x, shape)


def offsets(coordinates: list[Node], shape: ir.Shape) -> Node:
    """Where the elements at these coordinates are, once an array of `shape` is flattened."""
    total = ir.literal(0, INT64)
    for coordinate, size in zip(coordinates, shape, strict=True):
        total = total * length_of(size) + ir.cast(coordinate, INT64)
    return total


def tuple_offsets(call: Call, tuples: Node, shape: ir.Shape) -> tuple[Node, int]:
    """The offsets of tuples of indices into the first axes of `shape`, and how many those are."""
    (depth,) = call.numbers(tuples.shape[-1:])
    if depth > len(shape):
        raise ShapeError(f"cannot index {len(shape)} axes with {depth} indices.")
    columns = [ir.narrow(tuples, tuples.rank - 1, k, 1) for k in range(depth)]
    coordinates = [
        call.positions(ir.reshape(column, tuples.shape[:-1]), size)
        for column, size in zip(columns, shape, strict=False)
    ]
    return ir.broadcast(offsets(coordinates, shape[:depth]), tuples.shape[:-1]), depth


def require_within(call: Call, indices: Node, data: Node, axis: int) -> None:
    """Off the `axis`, each index stands for its own position, which the data must have."""
    if indices.rank != data.rank or not all(
        call.allows(data.shape[k], indices.shape[k]) for k in range(data.rank) if k != axis
    ):
        raise ShapeError(f"has indices {indices.shape} that do not fit the data {data.shape}.")


@rule("GatherElements")
def _gather_elements(call: Call, data: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_of(axis, data.rank)
    require_within(call, indices, data, axis)
    for k, size in enumerate(indices.shape):
        data = data if k == axis else ir.narrow(data, k, 0, size)
    return ir.take_along_axis(data, call.positions(indices, data.shape[axis]), axis)


@rule("GatherND")
def _gather_nd(call: Call, data: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    if not 0 <= batch_dims < min(data.rank, indices.rank):
        raise ShapeError(f"cannot share {batch_dims} axes of {data.shape} and {indices.shape}.")
    batch, own = data.shape[:batch_dims], data.shape[batch_dims:]
    indices = with_shape(indices, batch + indices.shape[batch_dims:])
    found, depth = tuple_offsets(call, indices, own)
    table = ir.reshape(data, (*batch, ir.product(own[:depth]), *own[depth:]))
    return ir.Gather(batch_dims, batch_dims)(table, found)


@rule("ReverseSequence")
def _reverse_sequence(
    call: Call, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0
) -> Node:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ShapeError("needs the batch and the time on its first two axes.")
    x = ir.move_axis(x, batch_axis, 0)
    batch, steps = x.shape[:2]
    lengths = ir.expand_dims(with_shape(lengths, (batch,)), 1)
    now = ir.Iota(steps, INT64)()
    source = ir.select(now < lengths, lengths - 1 - now, now)
    return ir.move_axis(ir.Gather(1, 1)(x, call.positions(source, steps)), 0, batch_axis)


def top_positions(keys: Node, count: Size) -> Node:
    """The positions of the largest keys along the last axis."""
    return ir.full((*keys.shape[:-1], 0), 0, INT64) if count == 0 else ir.TopIndices(count)(keys)


@rule("TopK")
def _top_k(
    call: Call,
    x: Node,
    given: Node | None = None,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,  # without it any order will do, so the sorted one does
) -> list[Node]:
    axis, last = axis_of(axis, x.rank), x.rank - 1
    (count,) = call.lengths([k] if given is None else given)  # type: ignore[list-item]
    if not (call.allows(count, 0) and call.allows(x.shape[axis], count)):
        raise ShapeError(f"cannot take {count} of {x.shape[axis]} elements.")
    keys = x if largest else -x if ir.is_float(x.dtype) else ~x
    found = ir.move_axis(top_positions(ir.move_axis(keys, axis, last), count), last, axis)
    return [ir.take_along_axis(x, found, axis), found]


def count_of_true(call: Call, flags: Node) -> Size:
    """How many of a vector's elements are True, as a size."""
    # A measured size is at least 1, but there may be none.
    return call.scope.lowering.longest(ir.reduce_sum(ir.cast(flags, INT64), [0]) + 1) - 1


def places_of_true(call: Call, flags: Node) -> Node:
    """The positions of those of a vector's elements that are True."""
    return top_positions(ir.cast(flags, INT64), count_of_true(call, flags))


@rule("NonZero")
def _non_zero(call: Call, x: Node) -> Node:
    places = places_of_true(call, ir.reshape(ir.not_equal(x, 0), (x.size,)))
    rows = [
        wrapped(ir.elementwise("quotient", places, length_of(stride)), size)
        for size, stride in zip(x.shape, ir.sizes.contiguous_strides(x.shape), strict=True)
    ]
    if not rows:
        return ir.full((0, *places.shape), 0, INT64)
    return ir.concatenate([ir.expand_dims(row, 0) for row in rows], 0)


@rule("Compress")
def _compress(call: Call, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    x = ir.reshape(x, (x.size,)) if axis is None else x
    axis = axis_of(axis or 0, x.rank)
    places = places_of_true(call, with_shape(condition, (condition.size,)))
    return ir.Gather(axis, 0)(x, call.positions(places, x.shape[axis]))
