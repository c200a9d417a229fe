"""Models with 8-bit weights and products, as ONNX files."""

from typing import Any

from graphkit.files import FileName
from graphkit.graph.function import Function
from graphkit.quantization.report import Quantized

__all__ = ["Quantized", "quantize"]


def quantize(
    model: Function,
    data: Any = None,
    filename: FileName | None = None,
    *,
    opset: int | None = None,
    verify: bool = True,
) -> Quantized:
    """The model as 8-bit ONNX, and how far its results moved. With a `filename`, it is saved.

    `data` is typical input, which shows the range of each inner value: what `eval` takes, or an
    iterable of such minibatches. Without it, only the weights are in 8 bits, and the results are
    compared on random data. `verify=False` compares nothing. It needs the package onnxruntime.

    >>> model = C.layers.Dense(10, name="scores")(C.input_variable(100))
    >>> result = C.quantize(model, np.random.rand(200, 100), "small.onnx")
    >>> result.size < result.float_size / 2, result.changes["scores"].relative < 0.03
    (True, True)
    """
    if not isinstance(model, Function):
        raise TypeError(f"quantize takes a model first, not {type(model).__name__}.")
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("quantizing needs the package onnxruntime.") from None
    from graphkit.quantization.pipeline import quantized

    result = quantized(model, data, opset, verify)
    if filename is not None:
        result.save(filename)
    return result
