"""The discrete Fourier transform, as products with the matrices of its cosines and sines."""

import math

from graphkit import ir
from graphkit.ir import FLOAT64, INT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, axis_of, rule
from graphkit.onnx.reading.rules.arithmetic import matrix_product
from graphkit.onnx.reading.rules.indexing import wrapped

#: Time and memory grow with the square of the length.
_MAX_LENGTH = 4096


@rule("DFT")
def _dft(
    call: Call,
    x: Node,
    given: Node | None = None,
    along: Node | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    (axis,) = [axis] if call.opset < 20 else [-2] if along is None else call.numbers(along)
    axis, last = axis_of(axis, x.rank), x.rank - 1
    if axis == last or x.shape[-1] not in (1, 2):
        raise ShapeError("needs a last axis for the real and imaginary parts, besides its own.")
    if inverse and not onesided:  # ONNX's own tests of it ask for the rounding errors of an FFT
        raise Unsupported("is an inverse transform to complex values")
    to_half = onesided and not inverse
    size = x.shape[axis]
    (length,) = [2 * (size - 1) if inverse else size] if given is None else call.sizes(given)
    if not (call.allows(length, 1) and call.allows(_MAX_LENGTH, length)):
        raise Unsupported(f"has a length outside 1 to {_MAX_LENGTH}")
    read, written = [length // 2 + 1 if is_half else length for is_half in (inverse, to_half)]
    read = call.compare.minimum(read, size)

    signal = ir.cast(ir.move_axis(ir.narrow(x, axis, 0, read), axis, last), FLOAT64)
    now = ir.positions((read, written), 0, INT64)
    if inverse:  # each frequency also stands for its mirror image, unless that is itself
        signal = ir.select(ir.reshape(wrapped(2 * now, length) > 0, (read,)), 2 * signal, signal)
    turns = ir.cast(wrapped(now * ir.positions((read, written), 1, INT64), length), FLOAT64)
    angle = turns * (2 * math.pi if inverse else -2 * math.pi) / ir.size_value(length, FLOAT64)
    by_cos, by_sin = [matrix_product(signal, ir.elementwise(f, angle)) for f in ("cos", "sin")]
    real, imaginary = [ir.narrow(part, last - 1, 0, 1) for part in (by_cos, by_sin)]
    if x.shape[-1] == 2:
        real = real - ir.narrow(by_sin, last - 1, 1, 1)
        imaginary = imaginary + ir.narrow(by_cos, last - 1, 1, 1)
    result = real if inverse else ir.concatenate([real, imaginary], last - 1)
    result = result / ir.size_value(length, FLOAT64) if inverse else result
    return ir.cast(ir.move_axis(result, last, axis), x.dtype)
