"""Operators whose result depends on where an element is: borders, triangles and one-hot rows."""

from collections.abc import Sequence

from graphkit import ir
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, Unsupported, axes_of, axis_of, dtype_of, rule
from graphkit.onnx.reading.rules.arithmetic import converted
from graphkit.onnx.reading.rules.indexing import length_of, with_shape, wrapped


@rule("Pad")
def _pad(
    call: Call,
    x: Node,
    given: Node | None = None,
    fill: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Node:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"has the mode {mode!r}")
    widths = call.sizes(pads if given is None else given)
    along = axes_of(range(x.rank) if axes is None else call.numbers(axes), x.rank)
    if len(widths) != 2 * len(along):
        raise ShapeError(f"needs two widths for each of {len(along)} axes, not {widths}.")
    fill = ir.literal(value, x.dtype) if fill is None or fill.size == 0 else ir.reshape(fill, ())
    for axis, *sides in zip(along, widths, widths[len(along) :], strict=False):
        added = [call.compare.maximum(width, 0) for width in sides]
        cropped = [more - width for more, width in zip(added, sides, strict=True)]
        if mode == "constant":
            x = _cropped(call, _between(x, axis, added, fill), axis, *cropped)
        else:  # what is cropped is not repeated
            x = _continued(call, _cropped(call, x, axis, *cropped), axis, added, mode)
    return x


def _cropped(call: Call, x: Node, axis: int, before: Size, after: Size) -> Node:
    kept = x.shape[axis] - before - after
    if not call.allows(kept, 0):
        raise ShapeError(f"cannot crop {before + after} from an axis of length {x.shape[axis]}.")
    return ir.narrow(x, axis, before, kept)


def _between(x: Node, axis: int, widths: Sequence[Size], fill: Node) -> Node:
    if fill is ir.literal(0, x.dtype):
        return ir.pad(x, axis, *widths)
    fill = ir.cast(fill, x.dtype)
    left, right = [ir.broadcast(fill, ir.with_axis(x.shape, axis, width)) for width in widths]
    return ir.concatenate([left, x, right], axis)


def _continued(call: Call, x: Node, axis: int, widths: Sequence[Size], mode: str) -> Node:
    size, (before, after) = x.shape[axis], widths
    if before == after == 0:
        return x
    if not call.allows(size, 1):
        raise ShapeError(f"cannot pad an empty axis in the mode {mode!r}.")
    source, last = ir.Iota(before + size + after, INT64)() - length_of(before), length_of(size - 1)
    if mode == "wrap":
        source = wrapped(source, size)
    elif mode == "reflect":
        period = call.compare.maximum(2 * (size - 1), 1)
        source = last - ir.absolute(wrapped(source, period) - last)
    else:
        source = ir.minimum(ir.maximum(source, 0), last)
    return ir.Gather(axis, 0)(x, source)


def _diagonals(shape: ir.Shape) -> Node:
    """For each element of a matrix, how far above the main diagonal it is."""
    if len(shape) != 2:
        raise ShapeError(f"needs a matrix, not the shape {shape}.")
    return ir.positions(shape, 1, INT64) - ir.positions(shape, 0, INT64)


@rule("Trilu")
def _trilu(call: Call, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    diagonal, edge = _diagonals(x.shape[-2:]), 0 if k is None else ir.reshape(k, ())
    return ir.select(diagonal >= edge if upper else diagonal <= edge, x, 0)


@rule("EyeLike", sees_halves=True)
def _eye_like(call: Call, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    is_one = ir.equal(_diagonals(x.shape), k)
    return converted(is_one, x.dtype if dtype is None else dtype_of(dtype))


@rule("OneHot", sees_halves=True)
def _one_hot(call: Call, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    axis = axis_of(axis, indices.rank + 1)
    (count,) = [int(x) if isinstance(x, float) else x for x in call.sizes(depth)]
    if not call.allows(count, 0):
        raise ShapeError(f"is given the negative depth {count}.")
    wanted = ir.expand_dims(converted(indices, INT64), axis)
    wanted = ir.select(wanted < 0, wanted + length_of(count), wanted)
    is_hot = ir.equal(wanted, ir.positions(ir.with_axis(wanted.shape, axis, count), axis, INT64))
    off, on = [ir.narrow(with_shape(values, (2,)), 0, k, 1) for k in (0, 1)]
    return ir.select(is_hot, on, off)
