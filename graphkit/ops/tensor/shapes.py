"""Operations that rearrange, join or pad elements."""

import operator
from collections.abc import Sequence
from typing import Any

from graphkit import ir
from graphkit.axis import Axis, FreeDimension, InferredDimension
from graphkit.graph.function import Function
from graphkit.graph.lower import (
    AsItIs,
    Context,
    Tensor,
    align,
    broadcast_together,
    common_size,
    filler,
    repeated_along,
    static_index,
    take_steps,
)
from graphkit.graph.nodes import BATCH_AXIS, Takes, as_shape, is_symbolic
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError, Size

__all__ = [
    "CONSTANT_PAD",
    "REFLECT_PAD",
    "SYMMETRIC_PAD",
    "depth_to_space",
    "expand_dims",
    "flatten",
    "flip",
    "pad",
    "reconcile_dynamic_axes",
    "reshape",
    "space_to_depth",
    "splice",
    "squeeze",
    "stack",
    "swapaxes",
    "tile",
    "to_batch",
    "transpose",
    "unpack_batch",
]

CONSTANT_PAD, REFLECT_PAD, SYMMETRIC_PAD = 0, 1, 2


def _boundary(x: Tensor, axis: Any, default: int) -> int:
    """A place between two static axes, counted as Python counts the ends of a slice."""
    if axis is None:
        return default
    if axis == Axis.new_leading_axis():
        return x.rank  # here CNTK means "one past the last axis"
    index = static_index(axis)
    if not -x.rank <= index <= x.rank:
        raise ShapeError(f"has no axis {index}.\nGive one from {-x.rank} to {x.rank}.")
    return index + x.rank if index < 0 else index


@operation("Reshape/reshape", takes=Takes.ANYTHING)
def reshape(x: Tensor, shape: Any, begin_axis: Any = None, end_axis: Any = None) -> Tensor:
    """The same elements in `shape`, in which one length may be -1.

    With `begin_axis` or `end_axis`, `shape` replaces only the axes in that range.

    >>> C.reshape(C.input_variable((2, 3, 4)), (-1, 4)).shape
    (6, 4)
    """
    begin, end = _boundary(x, begin_axis, 0), _boundary(x, end_axis, x.rank)
    lengths: list[Size] = list(as_shape(shape))
    size = ir.product(x.shape[begin:end])
    unknown = [
        k for k, length in enumerate(lengths) if length in (InferredDimension, FreeDimension)
    ]
    known = ir.product(length for k, length in enumerate(lengths) if k not in unknown)
    if len(unknown) > 1 or (unknown and known == 0) or begin > end:
        raise ShapeError(
            f"cannot work out the shape {tuple(lengths)} for the axes {begin} to {end}."
        )
    if unknown:
        lengths[unknown[0]] = size // known
    if isinstance(size, int) and ir.product(lengths) != size:
        raise ShapeError(
            f"cannot put {size} elements into the shape {as_shape(shape)}.\n"
            "The shape leaves out the batch axis, and one length may be -1 to have it worked out."
        )
    return x.reshaped((*x.shape[:begin], *lengths, *x.shape[end:]))


def _gap(x: Tensor, axis: Any) -> int:
    """A place between two static axes, where -1 is the one after the last axis."""
    index = _index_or_new(x, axis)
    if not -x.rank - 1 <= index <= x.rank:
        raise ShapeError(f"has no axis {index}.\nGive one from {-x.rank - 1} to {x.rank}.")
    return index % (x.rank + 1)


def _index_or_new(x: Tensor, axis: Any) -> int:
    return -x.rank - 1 if axis == Axis.new_leading_axis() else static_index(axis)


@operation("Flatten/flatten", takes=Takes.ANYTHING)
def flatten(x: Tensor, axis: Any = None) -> Tensor:
    """A matrix: the axes before `axis` become its rows, and the rest its columns."""
    split = 0 if axis is None else _gap(x, axis)
    return x.reshaped((ir.product(x.shape[:split]), ir.product(x.shape[split:])))


@operation("ExpandDims/expand_dims", takes=Takes.ANYTHING)
def expand_dims(x: Tensor, axis: Any) -> Tensor:
    """`x` with a new axis of length 1: after axis `axis`, or for a negative one as in NumPy."""
    position = _gap(x, axis)
    if _index_or_new(x, axis) >= 0:
        position = min(position + 1, x.rank)
    return x.reshaped((*x.shape[:position], 1, *x.shape[position:]))


@operation("Squeeze/squeeze", takes=Takes.ANYTHING)
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    """`x` without the given axes of length 1, or without all of them."""
    if axes is None:
        return x.reshaped([length for length in x.shape if length != 1])
    dropped = {x.node_axis(axis) for axis in (axes if isinstance(axes, tuple) else [axes])}
    if any(isinstance(n, int) and n != 1 for k, n in enumerate(x.node.shape) if k in dropped):
        raise ShapeError(f"can only remove axes of length 1, but was given axes={axes}.")
    return x.reshaped([x.node.shape[k] for k in x.static_axes if k not in dropped])


@operation("TransposeAxes/transpose", takes=Takes.ANYTHING)
def transpose(x: Tensor, perm: Any) -> Tensor:
    """`x` with its static axes in the order `perm`."""
    order = [x.node_axis(axis) for axis in perm]
    if sorted(order) != list(x.static_axes):
        raise ShapeError(f"needs each of the {x.rank} axes once, but was given perm={perm}.")
    return x.holding(ir.transpose(x.node, [*range(len(x.axes)), *order]))


@operation("TransposeAxes/swapaxes", takes=Takes.ANYTHING)
def swapaxes(x: Tensor, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    """`x` with two axes exchanged. An axis further left than `x` has is a new one of length 1."""
    indices = [_index_or_new(x, axis) for axis in (axis1, axis2)]
    from_end = [k if k < 0 else x.node_axis(k) - x.node.rank for k in indices]
    x = x.with_rank(-min(from_end))
    order, (first, second) = list(range(x.node.rank)), map(x.node_axis, from_end)
    order[first], order[second] = second, first
    return x.holding(ir.transpose(x.node, order))


@operation("Splice/splice", takes=Takes.ANYTHING)
def _splice(*inputs: Tensor, axis: Any = -1) -> Tensor:
    if len(inputs) == 1:
        return inputs[0]
    widest = max(inputs, key=lambda x: x.rank)
    index = _index_or_new(widest, axis)
    if index >= 0:
        index = widest.node_axis(index) - widest.node.rank if widest.rank or index else -1
    nodes, axes = align(*[x.with_rank(max(widest.rank, -index)) for x in inputs], keep=index)
    around = ir.broadcast_shapes(*[ir.with_axis(x.shape, x.rank + index, 1) for x in nodes])
    position = len(around) + index
    parts = [ir.broadcast(x, ir.with_axis(around, position, x.shape[index])) for x in nodes]
    return Tensor(ir.concatenate(parts, position), axes)


def splice(*inputs: Any, **kw_axis_name: Any) -> Function:
    """The inputs joined along `axis`, by default the last. They broadcast along the others.

    An axis further left than any input has stacks them along a new one. A lone input is unchanged.

    >>> C.splice([1, 2], [3]).eval()
    array([1., 2., 3.], dtype=float32)
    """
    if (
        len(inputs) == 1
        and isinstance(inputs[0], (list, tuple))
        and any(map(is_symbolic, inputs[0]))
    ):
        inputs = tuple(inputs[0])
    if not inputs:
        raise ValueError("splice needs at least one input.")
    return _splice(*inputs, **kw_axis_name)


@operation("Stack/stack", takes=Takes.ANYTHING)
def _stack(*values: Tensor, axis: Any = 0) -> Tensor:
    if len({x.rank for x in values}) > 1 or any(
        common_size(lengths) is None for lengths in zip(*[x.shape for x in values], strict=True)
    ):
        raise ShapeError("needs values of one shape.\nTo have them broadcast, use C.splice.")
    parts = broadcast_together(*values)
    position = len(parts[0].axes) + _gap(parts[0], axis)
    nodes = [ir.expand_dims(x.node, position) for x in parts]
    return parts[0].holding(ir.concatenate(nodes, position))


def stack(values: Sequence[Any], axis: Any = 0, name: str = "") -> Function:
    """A list of values of one shape, joined along a new axis, which is `axis` of the result.

    A value without the others' batch or sequence axis is repeated along it.

    >>> C.stack([[1, 2], [3, 4]], axis=1).eval()
    array([[1., 3.],
           [2., 4.]], dtype=float32)
    """
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"stack takes its values as a list, as in C.stack([a, b]), not {values!r}.")
    if not values:
        raise ValueError("stack needs at least one value.")
    return _stack(*values, axis=axis, name=name)


@operation("Tile/tile", takes=Takes.ANYTHING)
def tile(x: Tensor, reps: Any) -> Tensor:
    """`x` repeated `reps[k]` times along each static axis k. The two line up from the right."""
    counts = tuple(map(operator.index, reps if isinstance(reps, tuple) else [reps]))
    if min(counts, default=0) < 0:
        raise ShapeError(f"needs counts that are not negative, but got {reps}.")
    x = x.with_rank(len(counts))
    pairs = list(zip((1,) * (x.rank - len(counts)) + counts, x.shape, strict=True))
    spaced = x.reshaped([size for _, length in pairs for size in (1, length)])
    repeated = ir.broadcast(spaced.node, (*x.dynamic_shape, *[n for pair in pairs for n in pair]))
    return x.holding(repeated).reshaped([count * length for count, length in pairs])


@operation("Flip/flip", takes=Takes.ANYTHING)
def flip(x: Tensor, axis: Any = None) -> Tensor:
    """`x` reversed along a static axis, the sequence axis or a list, by default all static axes."""
    node, axes = x.node, tuple(range(x.rank)) if axis is None else axis
    for item in axes if isinstance(axes, tuple) else [axes]:
        if x.is_sequence and item == x.steps:
            node = take_steps(node, ir.maximum(x.whole_steps.column - 1 - x.positions, 0))
        else:
            node = ir.flip(node, x.node_axis(item))
    return x.holding(node)


@operation("Pad/pad", takes=Takes.ANYTHING)
def pad(x: Tensor, pattern: Any, mode: int = CONSTANT_PAD, constant_value: float = 0) -> Tensor:
    """`x` with `(before, after)` more elements on each axis.

    They are `constant_value`, or mirror `x`: without its edge for REFLECT_PAD, with it for
    SYMMETRIC_PAD.
    """
    are_pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in pattern)
    if len(pattern) != x.rank or not are_pairs or any(min(pair) < 0 for pair in pattern):
        raise ShapeError(f"needs a pair of counts, not negative, for each axis, but got {pattern}.")
    if mode not in (CONSTANT_PAD, REFLECT_PAD, SYMMETRIC_PAD):
        raise ShapeError(f"has no mode {mode!r}.\nUse CONSTANT_PAD, REFLECT_PAD or SYMMETRIC_PAD.")
    node, value = x.node, filler(constant_value, x.node.dtype)
    for axis, pair in zip(x.static_axes, pattern, strict=True):
        before, after = map(operator.index, pair)
        if mode != CONSTANT_PAD:
            node = _mirror(node, axis, before, after, skip=int(mode == REFLECT_PAD))
        elif constant_value == 0:
            node = ir.pad(node, axis, before, after)
        else:
            head, tail = [
                ir.full(ir.with_axis(node.shape, axis, count), value, node.dtype)
                for count in (before, after)
            ]
            node = ir.concatenate([head, node, tail], axis)
    return x.holding(node)


def _mirror(x: Node, axis: int, before: int, after: int, skip: int) -> Node:
    length = x.shape[axis]
    if isinstance(length, int) and max(before, after) > max(length - skip, 0):
        raise ShapeError(
            f"cannot mirror {max(before, after)} elements of an axis of length {length}."
        )
    head = ir.narrow(x, axis, before - 1 + skip, before, -1)
    return ir.concatenate([head, x, ir.narrow(x, axis, length - 1 - skip, after, -1)], axis)


def _image_shape(x: Tensor, block_size: int) -> ir.Shape:
    if x.rank != 3 or block_size < 1:
        raise ShapeError(
            "needs an image of shape (channels, height, width) and a positive block_size."
        )
    return x.shape


def _permuted(x: Tensor, split: ir.Shape, order: tuple[int, ...], shape: ir.Shape) -> Tensor:
    if isinstance(excess := ir.product(split) - ir.product(x.shape), int) and excess:
        raise ShapeError("needs a shape that divides into whole blocks.")
    dynamic = len(x.axes)
    moved = ir.transpose(x.reshaped(split).node, [*range(dynamic), *[dynamic + k for k in order]])
    return x.holding(moved).reshaped(shape)


@operation("DepthToSpace/depth_to_space", takes=Takes.ANYTHING)
def depth_to_space(operand: Tensor, block_size: int) -> Tensor:
    """Move groups of channels into square blocks of pixels."""
    (channels, height, width), n = _image_shape(operand, block_size), block_size
    split = (n, n, channels // n**2, height, width)
    return _permuted(operand, split, (2, 3, 0, 4, 1), (channels // n**2, height * n, width * n))


@operation("SpaceToDepth/space_to_depth", takes=Takes.ANYTHING)
def space_to_depth(operand: Tensor, block_size: int) -> Tensor:
    """Move square blocks of pixels into groups of channels. It undoes `depth_to_space`."""
    (channels, height, width), n = _image_shape(operand, block_size), block_size
    split = (channels, height // n, n, width // n, n)
    return _permuted(operand, split, (2, 4, 0, 1, 3), (channels * n**2, height // n, width // n))


@operation("UnpackBatchAxis/unpack_batch", takes=Takes.ANYTHING)
def unpack_batch(x: Tensor) -> Tensor:
    """`x` with its batch axis as a first static axis of free length."""
    if x.axes != (BATCH_AXIS,):
        raise ShapeError("needs an operand with a batch axis.")
    return Tensor(x.node)


@operation("ToBatchAxis/to_batch", takes=Takes.ANYTHING)
def to_batch(x: Tensor) -> Tensor:
    """`x` with its first static axis as the batch axis."""
    if x.axes or not x.rank:
        raise ShapeError("needs an operand with a static axis and no batch axis.")
    return Tensor(x.node, (BATCH_AXIS,))


@operation("ReconcileDynamicAxis/reconcile_dynamic_axes", takes=Takes.ANYTHING)
def reconcile_dynamic_axes(x: Tensor, dynamic_axes_as: AsItIs, *, context: Context) -> Tensor:
    """`x` with the dynamic axes of `dynamic_axes_as`: repeated along those that it lacks.

    If both are sequences, their lengths must be equal.
    """
    return on_axes_of(x, dynamic_axes_as, context)


def on_axes_of(x: Tensor, like: Tensor, context: Context) -> Tensor:
    """Internal: `reconcile_dynamic_axes`."""
    if x.is_sequence and x.axes != like.axes:
        return context.lowering.matching(x, like, context.origin)
    return repeated_along(x, like)
