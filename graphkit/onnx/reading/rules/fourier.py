"""The discrete Fourier transform."""

from graphkit import ir
from graphkit.ir import FLOAT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, axis_of, rule
from graphkit.ops.math.fourier import transformed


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
    axis = axis_of(axis, x.rank)
    if axis == x.rank - 1 or x.shape[-1] not in (1, 2):
        raise ShapeError("needs a last axis for the real and imaginary parts, besides its own.")
    if inverse and not onesided:  # ONNX's own tests of it ask for the rounding errors of float32
        raise Unsupported("is an inverse transform to complex values")
    size = x.shape[axis]
    whole = 2 * (size - 1) if inverse and onesided else size
    (length,) = [whole] if given is None else call.sizes(given)
    if not call.allows(length, 1):
        raise ShapeError(f"needs at least one point, not {length}.")
    options = bool(inverse), bool(onesided), call.scope.lowering
    result = transformed(ir.cast(x, FLOAT64), axis, length, *options)
    return ir.cast(result / ir.size_value(length, FLOAT64) if inverse else result, x.dtype)


@rule("STFT")
def _short_time(
    call: Call,
    signal: Node,
    given_step: Node,
    window: Node | None = None,
    given_length: Node | None = None,
    *,
    onesided: int = 1,
) -> Node:
    stated = given_length if window is None else window.shape
    if signal.rank != 3 or stated is None:
        raise ShapeError("needs a signal of three axes, and a window or its length.")
    (step,), (length,) = call.numbers(given_step), call.numbers(stated)
    if given_length is not None and call.numbers(given_length) != [length]:
        raise ShapeError(f"has a window of {length}, which is not its frame_length.")
    if min(step, length) < 1 or not call.allows(signal.shape[1], length):
        raise ShapeError(f"cannot take frames of {length} every {step} from {signal.shape[1]}.")
    count = (signal.shape[1] - length) // step + 1
    starts = ir.expand_dims(ir.Iota(count, ir.INT64)() * step, 1)
    frames = ir.Gather(1, 0)(signal, starts + ir.Iota(length, ir.INT64)())
    frames = frames if window is None else frames * ir.reshape(window, (length, 1))
    return call.apply("DFT", frames, onesided=onesided)
