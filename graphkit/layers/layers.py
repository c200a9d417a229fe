"""The basic layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphkit import ops
from graphkit.axis import InferredDimension
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.function import Function
from graphkit.graph.variables import Parameter, as_shape
from graphkit.initializer import Initializer, glorot_uniform, initializer_with_rank
from graphkit.layers.blocks import identity

_ACTIVATION: Any = default_override_or(identity)
_INIT: Any = default_override_or(glorot_uniform())
_BIAS: Any = default_override_or(True)
_INIT_BIAS: Any = default_override_or(0)


def Dense(
    shape: Any,
    activation: Any = _ACTIVATION,
    init: Any = _INIT,
    input_rank: int | None = None,
    map_rank: int | None = None,
    bias: bool = _BIAS,
    init_bias: Any = _INIT_BIAS,
    name: str = "",
) -> Function:
    """A fully connected layer, `activation(x @ W + b)`, with outputs of `shape`.

    The shape of W is settled when the layer is first applied. It spans all of the input's axes,
    or only the last `input_rank` of them, or all but the first `map_rank`.
    """
    activation = get_default_override(Dense, activation=activation)
    init = get_default_override(Dense, init=init)
    init_bias = get_default_override(Dense, init_bias=init_bias)
    if input_rank is not None and map_rank is not None:
        raise ValueError("Dense takes input_rank or map_rank, not both.")
    if init is None:
        raise ValueError("Dense needs an init: an initializer, a number or an array.")
    if not (outputs := as_shape(shape)):
        raise ValueError("Dense needs a shape with at least one axis; for one output, pass 1.")
    inputs = (InferredDimension,) * (1 if input_rank is None else input_rank)
    if isinstance(init, Initializer):
        init = initializer_with_rank(init, output_rank=len(outputs))
    elif input_rank is None and np.ndim(init):
        inputs = (InferredDimension,) * (np.ndim(init) - len(outputs))
    weights = Parameter(inputs + outputs, init, name="W")
    offsets = (
        Parameter(outputs, init_bias, name="b") if get_default_override(Dense, bias=bias) else None
    )
    kept_rank = ops.TIMES_NO_INFERRED_INPUT_RANK if input_rank is not None else map_rank or 0

    @ops.BlockFunction("Dense", name)
    def dense(x: Any) -> Any:
        y = ops.times(x, weights, len(outputs), kept_rank)
        y = y if offsets is None else y + offsets
        return y if activation is None or activation is identity else activation(y)

    return dense
