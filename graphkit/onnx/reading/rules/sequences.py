"""ONNX's sequences of tensors, and its optionals."""

import itertools
from collections.abc import Sequence
from typing import Any

from graphkit import ir
from graphkit.ir import BOOL, INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, NotKnown, Unsupported, axis_of, rule, same_size
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.values import Absent, Growing, Items, Stack, Value

#: A sequence is taken apart into at most so many tensors.
_MAX_ITEMS = 2**12


def _sequence(x: Value) -> Items | Stack:
    if isinstance(x, Growing):
        raise NotKnown("reads a sequence that grows in a loop whose turns depend on the data")
    if not isinstance(x, (Items, Stack)):
        raise ShapeError("needs a sequence.")
    return x


def _tensors(*values: Value) -> tuple[Node, ...]:
    tensors = tuple(x for x in values if isinstance(x, Node))
    if len(tensors) < len(values):
        raise ShapeError("can have only tensors in a sequence.")
    return tensors


def _count(call: Call, length: Size) -> int:
    (count,) = call.numbers([length])
    if count > _MAX_ITEMS:
        raise Unsupported(f"takes a sequence of over {_MAX_ITEMS} tensors apart")
    return count


def _slice_at(array: Node, position: Size) -> Node:
    return ir.reshape(ir.narrow(array, 0, position, 1), array.shape[1:])


def _items(call: Call, x: Value) -> tuple[Node, ...]:
    if isinstance(x := _sequence(x), Items):
        return x.items
    return tuple(_slice_at(x.array, k) for k in range(_count(call, x.length)))


def joined(parts: Sequence[Node]) -> Node:
    """Stacks of tensors as one stack. That takes tensors of one shape."""
    shape, dtype = parts[0].shape[1:], parts[0].dtype
    for x in parts:
        gaps = [a - b for a, b in zip(x.shape[1:], shape, strict=False)]
        if (x.rank - 1, x.dtype) != (len(shape), dtype) or any(
            isinstance(n, int) and n for n in gaps
        ):
            raise NotKnown("has a shape that depends on the values of its data")
    return ir.concatenate([ir.assume_shape(x, (x.shape[0], *shape)) for x in parts], 0)


def stacks_of(x: Value) -> list[Node]:
    """A sequence as the parts for `joined`."""
    x = _sequence(x)
    return [x.array] if isinstance(x, Stack) else [ir.expand_dims(item, 0) for item in x.items]


def _place(call: Call, position: Node, length: Size, places: Size) -> Size:
    (place,) = call.sizes(position)
    found = place if call.compare.holds(place) else place + length
    if not (call.allows(found, 0) and call.allows(places - 1, found)):
        raise ShapeError(f"has no position {place} in a sequence of {length}.")
    return found


@rule("graphkit.Items", sees_halves=True, sees_all=True)
def _as_outputs(call: Call, x: Value) -> tuple[Node, ...]:
    return _items(call, x)


@rule("SequenceEmpty")
def _empty(call: Call, *, dtype: int = 1) -> Value:  # the tensors that it gets have their own
    return Items(())


@rule("SequenceConstruct", sees_halves=True)
def _construct(call: Call, *tensors: Node) -> Value:
    return Items(tensors)


@rule("SequenceLength", sees_halves=True, sees_all=True)
def _length(call: Call, x: Value) -> Node:
    return ir.size_value(_sequence(x).length, INT64)


@rule("SequenceAt", sees_halves=True, sees_all=True)
def _at(call: Call, x: Value, position: Node) -> Node:
    x = _sequence(x)
    if call.scope.known.value(position) is None:
        if x.length == 0:
            raise ShapeError("has no position in an empty sequence.")
        found = call.positions(ir.reshape(position, ()), x.length)
        return ir.Gather(0, 0)(joined(stacks_of(x)), found)
    place = _place(call, position, x.length, x.length)
    return _slice_at(x.array, place) if isinstance(x, Stack) else x.items[call.numbers([place])[0]]


@rule("SequenceInsert", sees_halves=True, sees_all=True)
def _insert(call: Call, x: Value, tensor: Value, position: Node | None = None) -> Value:
    new = _tensors(tensor)
    if position is None and isinstance(x, Growing):
        return Growing(x.origin, x.added + new)
    if position is None and isinstance(x, Stack) and not isinstance(x.length, int):
        return Stack(joined([x.array, ir.expand_dims(new[0], 0)]))
    count = len(items := _items(call, x))
    (place,) = call.numbers(
        [count if position is None else _place(call, position, count, count + 1)]
    )
    return Items(items[:place] + new + items[place:])


@rule("SequenceErase", sees_halves=True, sees_all=True)
def _erase(call: Call, x: Value, position: Node | None = None) -> Value:
    count = len(items := _items(call, x))
    position = ir.literal(-1, INT64) if position is None else position
    (place,) = call.numbers([_place(call, position, count, count)])
    return Items(items[:place] + items[place + 1 :])


@rule("SplitToSequence", sees_halves=True)
def _split(
    call: Call, x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    size = x.shape[axis := axis_of(axis, x.rank)]
    lengths: list[Any] = [1] if split is None else call.sizes(split)
    if split is None or split.rank == 0:
        if lengths == [1]:
            slices = ir.move_axis(x, axis, 0)
            return Stack(
                ir.expand_dims(slices, axis + 1) if keepdims or split is not None else slices
            )
        if not call.allows(most := lengths[0], 1):
            raise ShapeError(f"cannot split into parts of {most}.")
        count = _count(call, (size + most - 1) // most)
        lengths = [*[most] * (count - 1), size - most * (count - 1)][:count]
    if not all(call.allows(length, 0) for length in lengths):
        raise ShapeError(f"is given a negative length in {lengths}.")
    x = ir.assume_shape(x, ir.with_axis(x.shape, axis, same_size(size, sum(lengths))))
    spans = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return Items(tuple(ir.narrow(x, axis, start, length) for start, length in spans))


@rule("ConcatFromSequence", sees_halves=True, sees_all=True)
def _concatenate(call: Call, x: Value, *, axis: int, new_axis: int = 0) -> Node:
    if isinstance(x := _sequence(x), Items):
        if not x.items:
            raise ShapeError("cannot join an empty sequence.")
        axis = axis_of(axis, x.items[0].rank + bool(new_axis))
        parts = [ir.expand_dims(item, axis) if new_axis else item for item in x.items]
        return call.apply("Concat", *parts, axis=axis)
    shape = x.array.shape[1:]
    moved = ir.move_axis(x.array, 0, axis := axis_of(axis, len(shape) + bool(new_axis)))
    return (
        moved if new_axis else ir.reshape(moved, ir.with_axis(shape, axis, x.length * shape[axis]))
    )


@rule("SequenceMap", sees_halves=True, sees_all=True)
def _map(call: Call, first: Value, *others: Value, body: protos.GraphProto) -> list[Value]:
    count = len(items := _items(call, first))
    columns = [[x] * count if isinstance(x, Node) else _items(call, x) for x in others]
    if any(len(column) != count for column in columns):
        raise ShapeError("needs sequences of one length.")
    rows = [call.scope.run(body, row) for row in zip(items, *columns, strict=True)]
    return [Items(_tensors(*[row[k] for row in rows])) for k in range(len(body.output))]


@rule("Optional", sees_halves=True, sees_all=True)
def _optional(call: Call, x: Value | None = None, *, type: Any = None) -> Value:
    return Absent() if x is None else x


@rule("OptionalHasElement", sees_halves=True, sees_all=True)
def _has_element(call: Call, x: Value | None = None) -> Node:
    return ir.literal(x is not None and not isinstance(x, Absent), BOOL)


@rule("OptionalGetElement", sees_halves=True, sees_all=True)
def _get_element(call: Call, x: Value) -> Value:
    if isinstance(x, Absent):
        raise ShapeError("is given an optional without a value.")
    return x
