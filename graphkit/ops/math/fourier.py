"""The fast Fourier transform. A complex number is a last axis of length 2: real, imaginary."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.lower import Context, Lowering, Tensor
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, INT64, Composite, Node, ShapeError, Size, TensorType
from graphkit.ir.comparisons import Comparisons
from graphkit.ops import composites
from graphkit.ops.math.angles import cos_and_sin

__all__ = ["fft", "ifft", "irfft", "rfft"]

#: Each pass is a product with the transform's matrix for a factor of the length, up to this one.
_RADIX = 16
#: A length with no such factor may have a prime up to this. So long may a symbolic length be.
_MAX_RADIX = 64
#: For each `norm`, the power of the length that divides the forward transform.
_NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


class Fourier(Composite):
    """Internal: the forward transform of (..., length, 2), without scaling."""

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def expand(self, x: Node) -> Node:
        *stack, length, _ = x.shape
        columns = ir.transpose(ir.reshape(x, (ir.product(stack), length, 2)), (2, 1, 0))
        return ir.reshape(ir.transpose(_of_columns(columns), (2, 1, 0)), x.shape)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [_backward(grad)]


def _backward(x: Node) -> Node:
    """The transform that turns the other way: the same one, with the two parts exchanged."""
    return ir.flip(Fourier()(ir.flip(x, x.rank - 1)), x.rank - 1)


def _of_columns(x: Node) -> Node:
    """The transform of (2, length, columns), by Cooley and Tukey's splitting of the length."""
    _, length, columns = x.shape
    if not isinstance(length, int) or length <= 2 * _RADIX:
        return _by_matrix(x)
    factors = [*range(_RADIX, 1, -1), *range(_RADIX + 1, _MAX_RADIX)]
    if (radix := next((k for k in factors if length % k == 0), None)) is None:
        return _by_convolution(x)
    rest = length // radix
    parts = _by_matrix(ir.reshape(x, (2, radix, rest * columns)))
    if rest == 1:
        return parts
    parts = ir.transpose(ir.reshape(parts, (2, radix, rest, columns)), (0, 2, 1, 3))
    steps = ir.positions((rest, radix, 1), 0, INT64) * ir.positions((rest, radix, 1), 1, INT64)
    turned = _times(parts, *_roots(steps, length, x.dtype))
    return ir.reshape(_of_columns(ir.reshape(turned, (2, rest, radix * columns))), x.shape)


def _by_matrix(x: Node) -> Node:
    _, length, columns = x.shape
    steps = ir.positions((length, length), 0, INT64) * ir.positions((length, length), 1, INT64)
    cos, sin = _roots(steps, length, x.dtype)
    matrix = ir.concatenate([ir.concatenate([cos, -sin], 1), ir.concatenate([sin, cos], 1)], 0)
    return ir.reshape(ir.matmul(matrix, ir.reshape(x, (2 * length, columns))), x.shape)


def _by_convolution(x: Node) -> Node:
    """Bluestein's method: between two chirps, a convolution, which any longer transform does."""
    length: Any = x.shape[1]
    padded = 1 << (2 * length - 2).bit_length()
    places = ir.positions((length, 1), 0, INT64)
    cos, sin = _roots(places * places, 2 * length, x.dtype)
    chirp = ir.concatenate([ir.expand_dims(cos, 0), ir.expand_dims(-sin, 0)], 0)
    mirrored = ir.narrow(chirp, 1, length - 1, length - 1, -1)
    kernel = ir.concatenate([ir.pad(chirp, 1, 0, padded - 2 * length + 1), mirrored], 1)
    response = _of_columns(kernel) / padded
    spectrum = _of_columns(ir.pad(_times(x, cos, sin), 1, 0, padded - length))
    filtered = _times(spectrum, *[ir.narrow(response, 0, k, 1) for k in (0, 1)])
    convolved = ir.flip(_of_columns(ir.flip(filtered, 0)), 0)
    return _times(ir.narrow(convolved, 1, 0, length), cos, sin)


def _roots(steps: Node, period: Size, dtype: np.dtype) -> tuple[Node, Node]:
    """The two parts of exp(-2πi steps / period)."""
    within = composites.truncated_remainder(steps, ir.size_value(period, INT64))
    return cos_and_sin(-ir.cast(within, FLOAT64) / ir.size_value(period, FLOAT64), dtype)


def _times(x: Node, real: Node, imaginary: Node) -> Node:
    """The complex product, where `x` has its two parts along its first axis."""
    signs = ir.positions(x.shape, 0, x.dtype) * 2 - 1
    return x * real + ir.flip(x, 0) * (signs * imaginary)


def transformed(
    x: Node, axis: int, length: Size, is_inverse: bool, is_real: bool, lowering: Lowering
) -> Node:
    """Internal: the transform, not scaled, of `x` cut or padded to `length` points along `axis`.

    The last axis of `x` has one part or both. If the signal `is_real`, its spectrum is only the
    first half, and an inverse has one part.
    """
    if not isinstance(length, int):  # a longer one is lowered again, as a number that has factors
        lowering.assumed.add(_MAX_RADIX - length)
    compare = ir.exact_comparisons() or Comparisons(lowering.assumed)
    along, last, half = x.rank - 2, x.rank - 1, length // 2 + 1
    read = compare.minimum(half if is_inverse and is_real else length, x.shape[axis])
    x = ir.narrow(ir.move_axis(x, axis, along), along, 0, read)
    if is_inverse and is_real:  # a frequency also stands for its mirror image, unless it is that
        twice = 2 * ir.positions((read, 1), 0, INT64)
        has_image = (twice > 0) & (twice < ir.size_value(length, INT64))
        x = ir.select(has_image, 2 * x, ir.select(ir.Iota(x.shape[last], INT64)() > 0, 0, x))
    x = ir.pad(ir.pad(x, along, 0, length - read), last, 0, 2 - x.shape[last])
    x = _backward(x) if is_inverse else Fourier()(x)
    if is_real:
        x = ir.narrow(x, last, 0, 1) if is_inverse else ir.narrow(x, along, 0, half)
    return ir.move_axis(x, along, axis)


def _transform(
    x: Tensor, n: Any, axis: Any, norm: Any, context: Context, is_inverse: bool, is_real: bool
) -> Tensor:
    if x.rank < 2 or x.shape[-1] != (1 if is_real and not is_inverse else 2):
        raise ShapeError(
            "needs complex numbers: an axis of them, then a last axis of length 2 for their real "
            "and imaginary parts.\nFor real numbers use C.rfft, or C.stack([x, 0 * x], axis=-1)."
        )
    if norm not in _NORMS:
        raise ShapeError(f'has no norm {norm!r}.\nGive "backward", "ortho" or "forward".')
    along = x.holding(ir.full(x.node.shape[:-1], 0, x.node.dtype)).node_axis(axis)
    size = x.node.shape[along]
    length = (
        (2 * (size - 1) if is_inverse and is_real else size) if n is None else operator.index(n)
    )
    if isinstance(length, int) and length < 1:
        raise ShapeError(f"needs at least one point, not {length}.")
    result = transformed(x.node, along, length, is_inverse, is_real, context.lowering)
    if power := 1 - _NORMS[norm] if is_inverse else _NORMS[norm]:
        count = ir.size_value(length, result.dtype)
        result = result / (count if power == 1 else ir.sqrt(count))
    return x.holding(result)


@operation("FFT/fft")
def fft(
    x: Tensor, n: int | None = None, axis: Any = -1, norm: str | None = None, *, context: Context
) -> Tensor:
    """The discrete Fourier transform of complex numbers, which are a last axis of length 2.

    `axis` does not count that last one. `x` is first cut or padded with zeros to `n` points. As in
    NumPy, `norm` is "backward" (the default), "ortho" or "forward".

    >>> C.fft([[1, 1], [2, 0]]).eval()  # of 1 + i and 2
    array([[ 3.,  1.],
           [-1.,  1.]], dtype=float32)
    """
    return _transform(x, n, axis, norm, context, is_inverse=False, is_real=False)


@operation("InverseFFT/ifft")
def ifft(
    x: Tensor, n: int | None = None, axis: Any = -1, norm: str | None = None, *, context: Context
) -> Tensor:
    """The inverse of `fft`, with the same arguments."""
    return _transform(x, n, axis, norm, context, is_inverse=True, is_real=False)


@operation("RealFFT/rfft")
def rfft(
    x: Tensor, n: int | None = None, axis: Any = -1, norm: str | None = None, *, context: Context
) -> Tensor:
    """`fft` of real numbers: the first `n // 2 + 1` frequencies, with a new last axis of length 2.

    >>> C.rfft(C.input_variable((3, 16))).shape
    (3, 9, 2)
    """
    x.node_axis(axis)  # a scalar has none
    x = x.reshaped((*x.shape, 1))
    return _transform(x, n, axis, norm, context, is_inverse=False, is_real=True)


@operation("InverseRealFFT/irfft")
def irfft(
    x: Tensor, n: int | None = None, axis: Any = -1, norm: str | None = None, *, context: Context
) -> Tensor:
    """The `n` real numbers whose `rfft` is `x`. By default `n` is `2 * (frequencies - 1)`."""
    signal = _transform(x, n, axis, norm, context, is_inverse=True, is_real=True)
    return signal.reshaped(signal.shape[:-1])
