"""Convolution layers. Each public function only lists its options; `_layer` does the work."""

from typing import Any

import numpy as np

from graphkit import ops
from graphkit.axis import InferredDimension
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.function import Function
from graphkit.graph.nodes import Parameter, as_shape
from graphkit.initializer import Initializer, glorot_uniform, initializer_with_rank
from graphkit.layers.blocks import as_activation, identity
from graphkit.layers.pooling import for_window

__all__ = [
    "Convolution",
    "Convolution1D",
    "Convolution2D",
    "Convolution3D",
    "ConvolutionTranspose",
    "ConvolutionTranspose1D",
    "ConvolutionTranspose2D",
    "ConvolutionTranspose3D",
    "SequentialConvolution",
]

_ACTIVATION: Any = default_override_or(identity)
_INIT: Any = default_override_or(glorot_uniform())
_NO_PADDING: Any = default_override_or(False)
_BIAS: Any = default_override_or(True)
_INIT_BIAS: Any = default_override_or(0)


def _layer(
    kind: Any,
    rank: int | None = None,
    *,
    filter_shape: Any,
    num_filters: Any,
    strides: Any,
    dilation: Any,
    reduction_rank: int,
    name: str,
    is_transposed: bool = False,
    output_shape: Any = None,
    sequential: bool = False,
    sharing: Any = True,
    groups: int = 1,
    transpose_weight: bool = False,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str | None = None,
    **overridable: Any,
) -> Function:
    """The layer of this `kind`, whose window has `rank` axes if that is fixed."""
    activation, init, pad, has_bias, init_bias = [
        get_default_override(kind, **{key: overridable[key]})
        for key in ("activation", "init", "pad", "bias", "init_bias")
    ]
    activation, window = as_activation(activation), as_shape(filter_shape)
    window = for_window(window, rank or len(window), "filter_shape")
    outputs = () if num_filters is None else as_shape(num_filters)
    if len(outputs) > 1 or min((*outputs, *window)) < 1:
        raise ValueError(
            f"{kind.__name__} needs a positive filter_shape and one positive num_filters, not "
            f"{filter_shape} and {num_filters}."
        )
    if reduction_rank not in (0, 1):
        raise ValueError(f"{kind.__name__} needs a reduction_rank of 0 or 1, not {reduction_rank}.")
    if transpose_weight:
        raise NotImplementedError(f"{kind.__name__} has no transpose_weight; nor has CNTK's.")

    channels = (InferredDimension,) * reduction_rank
    leading = (channels, outputs) if is_transposed else (outputs, channels)
    weights = _weights(*leading, window, init)
    # As in CNTK, only SequentialConvolution leaves the sequence axis out of the bias.
    bias_shape = (*(outputs or (1,)), *[1] * (len(window) - (kind is SequentialConvolution)))
    offsets = Parameter(bias_shape, init_bias, name="b") if has_bias else None

    options: dict[str, Any] = {
        "strides": for_window(strides, len(window), "strides"),
        "sharing": for_window(sharing, len(window), "sharing"),
        "auto_padding": for_window(pad, len(window), "pad"),
        "dilation": for_window(dilation, len(window), "dilation"),
        "max_temp_mem_size_in_samples": max_temp_mem_size_in_samples,
    }
    if output_shape is not None:
        lengths = for_window(output_shape, len(window), "output_shape")
        options["output_shape"] = (*(outputs or (1,)), *lengths)

    @ops.BlockFunction(
        op_name or ("ConvolutionTranspose" if is_transposed else "Convolution"), name
    )
    def convolve(x: Any) -> Any:
        x = x if reduction_rank else ops.reshape(x, 1, begin_axis=0, end_axis=0)
        if is_transposed:
            y = ops.convolution_transpose(weights, x, **options)
        else:
            y = ops.convolution(weights, x, sequential=sequential, groups=groups, **options)
        if offsets is not None:
            y += ops.squeeze(offsets, 1) if sequential and kind is Convolution else offsets
        y = y if outputs else ops.squeeze(y, 0)
        return y if activation is identity else activation(y)

    return convolve


def _weights(
    first: tuple[int, ...], second: tuple[int, ...], window: tuple[int, ...], init: Any
) -> Parameter:
    """W, with length 1 for an empty `first` or `second`. An array may leave such an axis out."""
    shape = (*(first or (1,)), *(second or (1,)), *window)
    if isinstance(init, Initializer):
        init = initializer_with_rank(init, output_rank=-1, filter_rank=len(window))
    elif np.ndim(init) == len(first + second + window):
        init = np.expand_dims(init, [k for k, axis in enumerate((first, second)) if not axis])
    return Parameter(shape, init, name="W")


def Convolution(
    filter_shape: Any,
    num_filters: Any = None,
    sequential: bool = False,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    sharing: Any = True,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    reduction_rank: int = 1,
    transpose_weight: bool = False,
    dilation: Any = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str = "Convolution",
    name: str = "",
) -> Function:
    """`activation(convolution(W, x) + b)` for an `x` of shape (channels, *lengths).

    W is (num_filters, channels / groups, *filter_shape); the channels are inferred. With
    `reduction_rank=0` the input has no channel axis, and without `num_filters` the output has none.
    If `sequential`, the first axis of `filter_shape` slides along the sequence.
    """
    return _layer(Convolution, **locals())


def SequentialConvolution(
    filter_shape: Any,
    num_filters: Any = None,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    sharing: Any = True,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    reduction_rank: int = 1,
    transpose_weight: bool = False,
    dilation: Any = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str = "Convolution",
    name: str = "",
) -> Function:
    """A `Convolution` whose window's first axis slides along the sequence."""
    return _layer(SequentialConvolution, sequential=True, **locals())


def Convolution1D(
    filter_shape: Any,
    num_filters: Any = None,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    reduction_rank: int = 1,
    dilation: Any = 1,
    name: str = "",
) -> Function:
    """A `Convolution` of inputs (channels, length)."""
    return _layer(Convolution1D, 1, **locals())


def Convolution2D(
    filter_shape: Any,
    num_filters: Any = None,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    reduction_rank: int = 1,
    dilation: Any = 1,
    groups: int = 1,
    name: str = "",
) -> Function:
    """A `Convolution` of inputs (channels, height, width).

    >>> image = C.input_variable((3, 32, 32))
    >>> C.layers.Convolution2D(5, 16)(image).shape
    (16, 28, 28)
    >>> C.layers.Convolution2D(5, 16, pad=True, strides=2)(image).shape
    (16, 16, 16)
    """
    return _layer(Convolution2D, 2, **locals())


def Convolution3D(
    filter_shape: Any,
    num_filters: Any = None,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    reduction_rank: int = 1,
    dilation: Any = 1,
    groups: int = 1,
    name: str = "",
) -> Function:
    """A `Convolution` of inputs (channels, depth, height, width)."""
    return _layer(Convolution3D, 3, **locals())


def ConvolutionTranspose(
    filter_shape: Any,
    num_filters: Any,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    sharing: Any = True,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    output_shape: Any = None,
    reduction_rank: int = 1,
    dilation: Any = 1,
    max_temp_mem_size_in_samples: int = 0,
    name: str = "",
) -> Function:
    """`activation(convolution_transpose(W, x) + b)`, with W (channels, num_filters, *filter_shape).

    With padding, a length n becomes (n - 1) * stride + 1. `output_shape`, which leaves out the
    channels, can ask for up to stride - 1 more.
    """
    return _layer(ConvolutionTranspose, is_transposed=True, **locals())


def ConvolutionTranspose1D(
    filter_shape: Any,
    num_filters: Any,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    output_shape: Any = None,
    reduction_rank: int = 1,
    dilation: Any = 1,
    name: str = "",
) -> Function:
    """A `ConvolutionTranspose` of inputs (channels, length)."""
    return _layer(ConvolutionTranspose1D, 1, is_transposed=True, **locals())


def ConvolutionTranspose2D(
    filter_shape: Any,
    num_filters: Any,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    output_shape: Any = None,
    reduction_rank: int = 1,
    dilation: Any = 1,
    name: str = "",
) -> Function:
    """A `ConvolutionTranspose` of inputs (channels, height, width)."""
    return _layer(ConvolutionTranspose2D, 2, is_transposed=True, **locals())


def ConvolutionTranspose3D(
    filter_shape: Any,
    num_filters: Any,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    pad: Any = _NO_PADDING,
    strides: Any = 1,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    output_shape: Any = None,
    reduction_rank: int = 1,
    dilation: Any = 1,
    name: str = "",
) -> Function:
    """A `ConvolutionTranspose` of inputs (channels, depth, height, width)."""
    return _layer(ConvolutionTranspose3D, 3, is_transposed=True, **locals())
