"""Operators that make constants, read shapes, or rearrange elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.ir import FLOAT32, FLOAT64, INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, aligned, axes_of, axis_of, rule, same_size
from graphkit.onnx.reading.values import Value

#: Slices use the largest integers to mean "to the end".
_FAR = 2**31 - 1


@rule("Identity", sees_halves=True, sees_all=True)
def _identity(call: Call, x: Value) -> Value:
    return x


@rule("Constant", sees_halves=True)
def _constant(
    call: Call,
    *,
    value: np.ndarray | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Node:
    forms = [
        (value, None),
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    ]
    ((given, dtype),) = [form for form in forms if form[0] is not None]
    return call.constant(given, dtype)


def lengths_in(call: Call, shape: Node | Sequence[Any]) -> ir.Shape:
    """The shape that an input or attribute holds."""
    lengths = tuple(call.lengths(shape))
    if any(isinstance(length, int) and length < 0 for length in lengths):
        raise ShapeError(f"is given a negative length in {lengths}.")
    return lengths


@rule("ConstantOfShape", sees_halves=True)
def _constant_of_shape(call: Call, shape: Node, *, value: np.ndarray | None = None) -> Node:
    value = np.zeros(1, FLOAT32) if value is None else value
    return ir.full(lengths_in(call, shape), value.item(), value.dtype)


@rule("Range")
def _range(call: Call, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    start, limit, delta = bounds = [ir.reshape(x, ()) for x in (start, limit, delta)]
    if any(call.scope.known.value(x) is None for x in bounds):
        count = _measured_steps(call, start, limit, delta)
    else:
        (first,), (last,), (step,) = call.sizes(start), call.sizes(limit), call.numbers(delta)
        if ir.is_float(start.dtype):
            count = math.ceil((last - first) / step)
        else:
            count = ((last - first if step > 0 else first - last) + abs(step) - 1) // abs(step)
        count = call.compare.maximum(count, 0)
    return start + ir.cast(ir.Iota(count, INT64)(), start.dtype) * delta


def _measured_steps(call: Call, start: Node, limit: Node, delta: Node) -> Size:
    first, last, step = [
        ir.cast(x, FLOAT64 if ir.is_float(x.dtype) else INT64) for x in (start, limit, delta)
    ]
    steps = -ir.floor(ir.cast(first - last, FLOAT64) / ir.cast(step, FLOAT64))
    is_finite = ir.absolute(steps) < 2.0**62
    count = call.measured(ir.select(is_finite, steps, 0))
    if ir.is_float(start.dtype) or not call.scope.known.value(delta):
        call.scope.lowering.require(is_finite, "an ONNX Range needs a finite number of steps.")
    return count


@rule("Shape")
def _shape(call: Call, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    sizes = x.shape[start:end]
    for size in sizes:
        call.compare.learn(size)
    if all(isinstance(size, int) for size in sizes):
        return call.constant(sizes, INT64)
    return ir.concatenate([ir.reshape(ir.size_value(size, INT64), (1,)) for size in sizes], 0)


@rule("Size")
def _size(call: Call, x: Node) -> Node:
    return ir.size_value(x.size, INT64)


@rule("Reshape")
def _reshape(call: Call, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    if call.scope.known.value(shape) is None:
        return ir.reshape(x, lengths_in(call, _spelt_out(call, shape, x, allowzero)))
    lengths = [
        x.shape[k] if n == 0 and not allowzero else n for k, n in enumerate(call.sizes(shape))
    ]
    if lengths.count(-1) == 1:
        lengths[lengths.index(-1)] = x.size // ir.product(n for n in lengths if n != -1)
    return ir.reshape(x, lengths_in(call, lengths))


def _spelt_out(call: Call, shape: Node, x: Node, allowzero: int) -> Node:
    """A shape from the data, with the lengths that 0 and -1 stand for."""
    (rank,) = call.numbers([shape.size])
    shape = ir.reshape(shape, (rank,))
    if not allowzero and x.rank and rank:
        own = ir.narrow(ir.pad(_shape(call, x), 0, 0, rank), 0, 0, rank)
        shape = ir.select(ir.equal(shape, 0), own, shape)
    is_open = ir.equal(shape, -1)
    others = ir.reduce("multiply", ir.select(is_open, 1, shape), [0])
    return ir.select(is_open, ir.elementwise("quotient", _size(call, x), others), shape)


@rule("Flatten")
def _flatten(call: Call, x: Node, *, axis: int = 1) -> Node:
    return ir.reshape(x, (ir.product(x.shape[:axis]), ir.product(x.shape[axis:])))


@rule("Squeeze")
def _squeeze(
    call: Call, x: Node, given: Node | None = None, *, axes: Sequence[int] | None = None
) -> Node:
    named = axes if given is None else call.numbers(given)
    if named is None:
        named = [axis for axis, size in enumerate(x.shape) if call.compare.equal(size, 1)]
    dropped = axes_of(named, x.rank)
    shape = [same_size(1, size) if axis in dropped else size for axis, size in enumerate(x.shape)]
    kept = tuple(size for axis, size in enumerate(shape) if axis not in dropped)
    return ir.reshape(ir.assume_shape(x, tuple(shape)), kept)


@rule("Unsqueeze")
def _unsqueeze(call: Call, x: Node, given: Node | None = None, *, axes: Sequence[int] = ()) -> Node:
    named = call.numbers(axes if given is None else given)
    added, sizes = axes_of(named, x.rank + len(named)), iter(x.shape)
    return ir.reshape(
        x, tuple(1 if k in added else next(sizes) for k in range(x.rank + len(added)))
    )


@rule("Transpose")
def _transpose(call: Call, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    order = axes_of(range(x.rank)[::-1] if perm is None else perm, x.rank)
    if len(order) != x.rank:
        raise ShapeError(f"needs each of the {x.rank} axes once, not {order}.")
    return ir.transpose(x, order)


@rule("DepthToSpace")
def _depth_to_space(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (batch, depth, height, width), block = x.shape, lengths_in(call, [blocksize] * 2)
    channels = depth // blocksize**2
    if _has_channels_first(mode):
        x = ir.reshape(x, (batch, channels, *block, height, width))
    else:
        x = ir.move_axis(ir.reshape(x, (batch, *block, channels, height, width)), 3, 1)
    shape = (batch, channels, height * blocksize, width * blocksize)
    return ir.reshape(ir.transpose(x, [0, 1, 4, 2, 5, 3]), shape)


@rule("SpaceToDepth")
def _space_to_depth(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, *lengths = x.shape
    height, width = lengths_in(call, [length // blocksize for length in lengths])
    blocks = ir.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    order = [0, 1, 3, 5, 2, 4] if _has_channels_first(mode) else [0, 3, 5, 1, 2, 4]
    return ir.reshape(ir.transpose(blocks, order), (batch, channels * blocksize**2, height, width))


def _has_channels_first(mode: str) -> bool:
    """The mode orders the depth, and the column and row within a block."""
    return {"CRD": True, "DCR": False}[mode]


@rule("Expand")
def _expand(call: Call, x: Node, shape: Node) -> Node:
    x, like = aligned(x, ir.full(lengths_in(call, shape), 0, x.dtype))
    return ir.broadcast(x, ir.broadcast_shapes(x.shape, like.shape))


@rule("Tile")
def _tile(call: Call, x: Node, repeats: Node) -> Node:
    pairs = list(zip(lengths_in(call, repeats), x.shape, strict=True))
    spaced = ir.reshape(x, tuple(n for size in x.shape for n in (1, size)))
    tiled = ir.broadcast(spaced, tuple(n for pair in pairs for n in pair))
    return ir.reshape(tiled, tuple(count * size for count, size in pairs))


@rule("Concat")
def _concat(call: Call, *parts: Node, axis: int) -> Node:
    axis = axis_of(axis, parts[0].rank)
    others = [ir.with_axis(part.shape, axis, 0) for part in parts]
    shape = tuple(same_size(*sizes) for sizes in zip(*others, strict=True))
    if len({part.dtype for part in parts}) > 1:
        raise ShapeError("needs operands of one dtype.")
    return ir.concatenate(
        [ir.assume_shape(x, ir.with_axis(shape, axis, x.shape[axis])) for x in parts], axis
    )


@rule("Split")
def _split(
    call: Call,
    x: Node,
    given: Node | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
) -> list[Node]:
    axis, count = axis_of(axis, x.rank), call.output_count
    if num_outputs not in (None, count):
        raise ShapeError(f"has {count} outputs, but num_outputs={num_outputs}.")
    if given is not None or split is not None:
        wanted = split or () if given is None else given
        lengths = list(lengths_in(call, call.sizes(wanted) if x.shape[axis] == 0 else wanted))
    else:
        most = (x.shape[axis] + count - 1) // count
        lengths = [*[most] * (count - 1), x.shape[axis] - most * (count - 1)]
    x = ir.assume_shape(x, ir.with_axis(x.shape, axis, same_size(x.shape[axis], sum(lengths))))
    starts = itertools.accumulate(lengths, initial=0)
    return [
        ir.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)
    ]


@rule("Slice")
def _slice(
    call: Call,
    x: Node,
    *given: Node | None,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] | None = None,
) -> Node:
    bounds: list[Any] = [*given, None, None][:4] if given else [starts, ends, axes, None]
    (count,) = call.numbers([bounds[0].size]) if given else [len(starts)]
    along = axes_of(range(count) if bounds[2] is None else call.numbers(bounds[2]), x.rank)
    steps = [1] * count if bounds[3] is None else call.numbers(bounds[3])
    if 0 in steps:
        raise ShapeError("has a step of 0.")
    if given and any(call.scope.known.value(bound) is None for bound in bounds[:2]):
        for k, (axis, step) in enumerate(zip(along, steps, strict=True)):
            ends_of_axis = [ir.narrow(ir.reshape(bound, (count,)), 0, k, 1) for bound in bounds[:2]]
            x = _measured_slice(call, x, axis, ends_of_axis, step)
        return x
    firsts, lasts = call.sizes(bounds[0]), call.sizes(bounds[1])
    for axis, first, last, step in zip(along, firsts, lasts, steps, strict=True):
        size = x.shape[axis]
        start, stop = [_position(call, bound, size) for bound in (first, last)]
        if step < 0:  # unlike Python, ONNX moves a start that is before the axis onto it
            start = call.compare.maximum(start, 0)
        x = call.compare.narrow(x, axis, start, stop, step)
    return x


def _measured_slice(call: Call, x: Node, axis: int, bounds: Sequence[Node], step: int) -> Node:
    size, back = ir.size_value(x.shape[axis], INT64), int(step < 0)
    start, stop = [
        ir.select(n < 0, n + size, n) for n in (ir.cast(bound, INT64) for bound in bounds)
    ]
    start, stop = [
        ir.minimum(ir.maximum(n, low), size - back) for n, low in ((start, 0), (stop, -back))
    ]
    span, stride = start - stop if back else stop - start, min(abs(step), _FAR)
    count = call.measured(ir.elementwise("quotient", span + (stride - 1), stride))
    if count == 0:
        return ir.narrow(x, axis, 0, 0)
    return ir.Gather(axis, 0)(x, start + ir.Iota(count, INT64)() * (-stride if back else stride))


def _position(call: Call, bound: Size, size: Size) -> Size:
    """A slice's bound, which may count from the end."""
    if isinstance(bound, int) and abs(bound) >= _FAR and not isinstance(size, int):
        return size if bound > 0 else -1
    return bound if call.compare.holds(bound) else bound + size


@rule("Gather")
def _gather(call: Call, table: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_of(axis, table.rank)
    size, known = table.shape[axis], call.scope.known.value(indices)
    if known is not None and known.size == 1 and isinstance(index := known.item(), int):
        if isinstance(size, int) and not -size <= index < size:
            raise ShapeError(str(ir.index_error(index, size)))
        one = ir.narrow(table, axis, index + size if index < 0 else index, 1)
        return ir.reshape(one, ir.Gather(axis, 0).result_shape(table.shape, indices.shape))
    return ir.Gather(axis, 0)(table, call.positions(indices, size))
