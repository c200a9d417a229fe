"""Ops that rearrange elements without computing.

Most are index maps: `source_index` says which element of the operand a result element is, which
is all that the compiler needs to read through them without a copy.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphkit.ir.node import Node, Op, ShapeError, TensorType, common_dtype
from graphkit.ir.primitives.elementwise import broadcast_shapes
from graphkit.ir.primitives.sources import Iota, literal
from graphkit.ir.sizes import Shape, Size, contiguous_strides, dot, product


class View(Op):
    """An op whose result elements are elements of its one operand."""

    def source_index(self, index: Shape, x: Node) -> Shape:
        """Where in `x` the result's element at `index` is."""
        raise NotImplementedError


class Broadcast(View):
    """The operand repeated along new leading axes and along its axes of length 1."""

    shape: Shape

    def infer(self, x: Node) -> TensorType:
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise ShapeError(f"cannot broadcast {x.shape} to {self.shape}.")
        return TensorType(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)  # type: ignore[arg-type]

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [grad]

    def source_index(self, index: Shape, x: Node) -> Shape:
        return broadcast_index(index, x.shape)


class Reshape(View):
    """The same elements in row-major order, in another shape."""

    shape: Shape

    def infer(self, x: Node) -> TensorType:
        excess = product(self.shape) - x.size
        if isinstance(excess, int) and excess:
            raise ShapeError(f"cannot reshape {x.shape} to {self.shape}.")
        return TensorType(self.shape, x.dtype)

    def assumptions(self, x: Node) -> Iterable[Size]:
        return _both_ways(product(self.shape) - x.size)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)  # type: ignore[arg-type]

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [reshape(grad, x.shape)]

    def only_splits(self, x: Node) -> bool:
        """Whether no axes of `x` merge. Only then is `source_index` free of divisions."""
        return self.groups(x) is not None

    def source_index(self, index: Shape, x: Node) -> Shape:
        groups = self.groups(x)
        assert groups is not None
        return tuple(dot(index[group], contiguous_strides(self.shape[group])) for group in groups)

    def groups(self, x: Node) -> list[slice] | None:
        """The run of result axes into which each axis of `x` splits."""
        groups, stop = [], 0
        for size in x.shape:
            start = stop
            while product(self.shape[start:stop]) != size:
                stop += 1
                if stop > len(self.shape):
                    return None
            groups.append(slice(start, stop))
        return groups


class AssumeShape(View):
    """The operand, with sizes restated that must turn out equal once the symbols are known."""

    shape: Shape

    def infer(self, x: Node) -> TensorType:
        return TensorType(self.shape, x.dtype)

    def assumptions(self, x: Node) -> Iterable[Size]:
        pairs = zip(self.shape, x.shape, strict=True)
        return [bound for new, old in pairs for bound in _both_ways(new - old)]

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [assume_shape(grad, x.shape)]

    def source_index(self, index: Shape, x: Node) -> Shape:
        return index


class Distinct(View):
    """The operand, kept apart from equal values, so that it has a gradient of its own."""

    label: int

    def infer(self, x: Node) -> TensorType:
        return x.type

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [grad]


class Transpose(View):
    """Result axis k is the operand's axis `order[k]`."""

    order: tuple[int, ...]

    def infer(self, x: Node) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ShapeError(f"cannot put {x.rank} axes in the order {self.order}.")
        return TensorType(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [transpose(grad, [self.order.index(axis) for axis in range(x.rank)])]

    def source_index(self, index: Shape, x: Node) -> Shape:
        return tuple(index[self.order.index(axis)] for axis in range(x.rank))


class Slice(View):
    """`length` elements along `axis`, from `start` in steps of `step`, which may be negative."""

    axis: int
    start: Size
    length: Size
    step: int

    @property
    def last(self) -> Size:
        """The position of the last element taken."""
        return self.start + (self.length - 1) * self.step

    def infer(self, x: Node) -> TensorType:
        return TensorType(with_axis(x.shape, self.axis, self.length), x.dtype)

    def assumptions(self, x: Node) -> Iterable[Size]:
        end = x.shape[self.axis] - 1
        return (
            () if self.length == 0 else (self.start, self.last, end - self.start, end - self.last)
        )

    def reference(self, x: np.ndarray) -> np.ndarray:
        before = (slice(None),) * self.axis
        return x[*before, self.start :: self.step][*before, : self.length]

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        axis, step, first = self.axis, abs(self.step), self.start
        if self.length == 0:
            return [None]
        if self.step < 0:
            grad, first = flip(grad, axis), self.last
        grad = spread(grad, axis, step)
        return [pad(grad, axis, first, x.shape[axis] - first - grad.shape[axis])]

    def source_index(self, index: Shape, x: Node) -> Shape:
        return with_axis(index, self.axis, self.start + index[self.axis] * self.step)


class Pad(View):
    """The operand between zeros along `axis`. Its `source_index` is out of range on the zeros."""

    axis: int
    before: Size
    after: Size

    def infer(self, x: Node) -> TensorType:
        length = self.before + x.shape[self.axis] + self.after
        return TensorType(with_axis(x.shape, self.axis, length), x.dtype)

    def assumptions(self, x: Node) -> Iterable[Size]:
        return self.before, self.after

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, with_axis(((0, 0),) * x.ndim, self.axis, (self.before, self.after)))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [narrow(grad, self.axis, self.before, x.shape[self.axis])]

    def source_index(self, index: Shape, x: Node) -> Shape:
        return with_axis(index, self.axis, index[self.axis] - self.before)


class Concatenate(Op):
    """The operands one after another along `axis`."""

    axis: int

    def infer(self, *parts: Node) -> TensorType:
        if len({with_axis(part.shape, self.axis, 0) for part in parts}) > 1:
            raise ShapeError("needs operands that differ only along the joined axis.")
        length = sum(part.shape[self.axis] for part in parts)
        return TensorType(with_axis(parts[0].shape, self.axis, length), common_dtype(*parts))

    def reference(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def vjp(self, grad: Node, out: Node, *parts: Node) -> Sequence[Node | None]:
        return [
            narrow(grad, self.axis, start, part.shape[self.axis])
            for start, part in zip(self.starts(*parts), parts, strict=True)
        ]

    def starts(self, *parts: Node) -> list[Size]:
        """Where each part begins along the axis."""
        starts: list[Size] = [0]
        for part in parts[:-1]:
            starts.append(starts[-1] + part.shape[self.axis])
        return starts


def with_axis(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    """A shape or index with one entry replaced."""
    return (*items[:axis], item, *items[axis + 1 :])


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """The element of an array of `shape` that is broadcast to `index`."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else i for i, size in zip(trailing, shape, strict=True))


def broadcast(x: Node, shape: Shape) -> Node:
    """`x` repeated to fill `shape`."""
    return x if x.shape == shape else Broadcast(shape)(x)


def full(shape: Shape, value: float, dtype: np.dtype) -> Node:
    """An array with `value` everywhere."""
    return broadcast(literal(value, dtype), shape)


def positions(shape: Shape, axis: int, dtype: np.dtype) -> Node:
    """Each element's position along `axis`, in a shape that broadcasts against `shape`."""
    return reshape(Iota(shape[axis], dtype)(), with_axis((1,) * len(shape), axis, shape[axis]))


def reshape(x: Node, shape: Shape) -> Node:
    """`x` in another shape."""
    return x if x.shape == shape else Reshape(shape)(x)


def expand_dims(x: Node, axis: int) -> Node:
    """`x` with a new axis of length 1 at `axis`."""
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def assume_shape(x: Node, shape: Shape) -> Node:
    """`x`, whose sizes are to be checked against `shape` when they are known."""
    return x if x.shape == shape else AssumeShape(shape)(x)


def transpose(x: Node, order: Iterable[int]) -> Node:
    """`x` with its axes in the given order."""
    order = tuple(order)
    return x if order == tuple(range(x.rank)) else Transpose(order)(x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    """`x` with one axis moved, and the others in their order."""
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` elements of `x` along `axis`."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    return Slice(axis, start, length, step)(x)


def flip(x: Node, axis: int) -> Node:
    """`x` reversed along `axis`."""
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad(x: Node, axis: int, before: Size, after: Size) -> Node:
    """`x` between zeros along `axis`."""
    return x if before == after == 0 else Pad(axis, before, after)(x)


def spread(x: Node, axis: int, step: int) -> Node:
    """`x` with its elements `step` apart along `axis`, and zeros between them."""
    if step == 1:
        return x
    # Follow each element with zeros along a new axis, then merge the two axes.
    spaced = pad(expand_dims(x, axis + 1), axis + 1, 0, step - 1)
    merged = reshape(spaced, with_axis(x.shape, axis, x.shape[axis] * step))
    return narrow(merged, axis, 0, (x.shape[axis] - 1) * step + 1)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """`parts` joined along `axis`."""
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else Concatenate(axis)(*parts)


def _both_ways(difference: Size) -> tuple[Size, Size]:
    return difference, -difference
