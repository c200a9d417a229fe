"""The leaves of a graph."""

from typing import Any

import numpy as np

from graphkit.graph.data import as_dtype, own_dtype
from graphkit.graph.nodes import (
    BATCH_AXIS,
    DEFAULT_DTYPE,
    UNKNOWN_SHAPE,
    Constant,
    Parameter,
    Type,
    Variable,
    as_dynamic_axes,
    as_shape,
    new_placeholder,
    new_variable,
)

__all__ = [
    "DATATYPE",
    "INFINITELY_REPEAT",
    "constant",
    "input",
    "input_variable",
    "output_variable",
    "parameter",
    "placeholder",
]


#: The default dtype.
DATATYPE = np.float32
#: As a reader's `max_samples` or `max_sweeps`: no limit.
INFINITELY_REPEAT = 2**64 - 1


def input_variable(
    shape: Any,
    dtype: Any = DEFAULT_DTYPE,
    needs_gradient: bool = False,
    is_sparse: bool = False,
    dynamic_axes: Any = (BATCH_AXIS,),
    name: str = "",
) -> Variable:
    """A variable that is fed with data. `shape` is that of one sample, without the batch axis.

    >>> x = C.input_variable(2)
    >>> (10 * x).eval({x: [[1, 2], [3, 4]]})  # two samples
    array([[10., 20.],
           [30., 40.]], dtype=float32)
    """
    return Variable(shape, dtype, needs_gradient, is_sparse, dynamic_axes, name)


input = input_variable


def placeholder(shape: Any = None, dynamic_axes: Any = None, name: str = "") -> Variable:
    """A gap in a graph, to be filled by a call or by `replace_placeholders`.

    >>> double = 2 * C.placeholder()
    >>> double(C.input_variable((3, 4))).shape
    (3, 4)
    """
    return new_placeholder(name, _partial_type(shape, None, dynamic_axes))


def output_variable(
    shape: Any, dtype: Any, dynamic_axes: Any, needs_gradient: bool = True, name: str = ""
) -> Variable:
    """Describes a result of a `UserFunction`, in its `infer_outputs`."""
    variable = new_variable("Output", _partial_type(shape, dtype, dynamic_axes), name)
    variable.carries_gradient = needs_gradient
    return variable


def _partial_type(shape: Any, dtype: Any, axes: Any) -> Type:
    is_unknown = shape is None or (isinstance(shape, tuple) and shape == UNKNOWN_SHAPE)
    return Type(
        None if is_unknown else as_shape(shape),
        None if dtype is None else as_dtype(dtype),
        None if axes is None else as_dynamic_axes(axes),
    )


def parameter(
    shape: Any = None, init: Any = None, dtype: Any = None, device: Any = None, name: str = ""
) -> Parameter:
    """A trainable value. Unlike `Parameter`, this keeps the dtype of a float array.

    >>> w = C.parameter(3, init=1)
    >>> w.value = w.value / 2
    >>> w.value
    array([0.5, 0.5, 0.5], dtype=float32)
    """
    return Parameter(shape, init, dtype or own_dtype(init), device, name)


def constant(
    value: Any = None, shape: Any = None, dtype: Any = None, device: Any = None, name: str = ""
) -> Constant:
    """A value that is not trained. Unlike `Constant`, this keeps the dtype of a float array.

    With a shape and no value, it holds zeros.

    >>> scale = C.constant(2)
    >>> scaled = scale * [1, 2]
    >>> scale.value = 3  # compiles nothing
    >>> scaled.eval()
    array([3., 6.], dtype=float32)
    """
    return Constant(value, shape, dtype or own_dtype(value), device, name)
