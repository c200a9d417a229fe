"""Pooling layers. Their strides default to 1, not to the window."""

from typing import Any

import numpy as np

from graphkit import ops
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.function import Function
from graphkit.graph.nodes import as_shape
from graphkit.ops.nn.poolings import WHOLE_IMAGE

__all__ = [
    "AveragePooling",
    "GlobalAveragePooling",
    "GlobalMaxPooling",
    "MaxPooling",
    "MaxUnpooling",
]

_NO_PADDING: Any = default_override_or(False)


def for_window(option: Any, rank: int, name: str) -> tuple[Any, ...]:
    """Internal: a layer's option, given once or for each of a window's `rank` axes, for each."""
    entries = tuple(np.ravel(option).tolist())
    if len(entries) not in (1, rank):
        raise ValueError(f"{name} needs one value, or {rank}: one for each axis, not {option!r}.")
    return entries * (rank // len(entries))


def _options(filter_shape: Any, strides: Any, pad: Any) -> tuple[Any, ...]:
    if not np.ndim(filter_shape):
        raise TypeError(
            f"filter_shape needs a length for each pooled axis, such as (2, 2), not {filter_shape}."
        )
    window = as_shape(filter_shape)
    return window, for_window(strides, len(window), "strides"), for_window(pad, len(window), "pad")


def _pooling(op_name: str, name: str, *arguments: Any) -> Function:
    @ops.BlockFunction(op_name, name)
    def pool(x: Any) -> Any:
        return ops.pooling(x, *arguments)

    return pool


def MaxPooling(
    filter_shape: Any, strides: Any = 1, pad: Any = _NO_PADDING, name: str = ""
) -> Function:
    """The maximum of each window of `filter_shape` along the last axes."""
    options = _options(filter_shape, strides, get_default_override(MaxPooling, pad=pad))
    return _pooling("MaxPooling", name, ops.MAX_POOLING, *options)


def AveragePooling(
    filter_shape: Any, strides: Any = 1, pad: Any = _NO_PADDING, name: str = ""
) -> Function:
    """The mean of each window of `filter_shape` along the last axes. Padding does not count."""
    options = _options(filter_shape, strides, get_default_override(AveragePooling, pad=pad))
    return _pooling("AveragePooling", name, ops.AVG_POOLING, *options)


def GlobalMaxPooling(name: str = "") -> Function:
    """The maximum of each channel. The other axes keep length 1."""
    return _pooling("GlobalMaxPooling", name, ops.MAX_POOLING, WHOLE_IMAGE)


def GlobalAveragePooling(name: str = "") -> Function:
    """The mean of each channel. The other axes keep length 1."""
    return _pooling("GlobalAveragePooling", name, ops.AVG_POOLING, WHOLE_IMAGE)


def MaxUnpooling(filter_shape: Any, strides: Any = 1, pad: Any = False, name: str = "") -> Function:
    """`(x, y)` -> zeros like `y`, with `x` at the places that `MaxPooling` takes from `y`."""
    options = _options(filter_shape, strides, pad)

    @ops.BlockFunction("MaxUnpooling", name)
    def unpool(x: Any, y: Any) -> Any:
        return ops.unpooling(x, y, ops.MAX_UNPOOLING, *options)

    return unpool
