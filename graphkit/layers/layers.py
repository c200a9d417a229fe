"""The basic layers. Those that CNTK also keeps in this module can be imported from it."""

from typing import Any

import numpy as np

from graphkit import ops
from graphkit.axis import InferredDimension
from graphkit.default_options import default_override_or, get_default_override, is_default_override
from graphkit.graph.function import Function
from graphkit.graph.nodes import Constant, Parameter, as_shape
from graphkit.initializer import (
    Initializer,
    SentinelValueForAutoSelectRandomSeed,
    glorot_uniform,
    initializer_with_rank,
)
from graphkit.layers.blocks import as_activation, identity
from graphkit.layers.convolution import *  # noqa: F403
from graphkit.layers.normalization import *  # noqa: F403
from graphkit.layers.pooling import *  # noqa: F403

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

    >>> y = C.layers.Dense(2, activation=C.relu)(C.input_variable((3, 4)))
    >>> y.shape, y.W.shape, y.b.shape
    ((2,), (3, 4, 2), (2,))
    """
    activation = as_activation(get_default_override(Dense, activation=activation))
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
        return y if activation is identity else activation(y)

    return dense


def Embedding(
    shape: Any = None, init: Any = _INIT, weights: Any = None, name: str = ""
) -> Function:
    """`x @ E`: for one-hot rows, dense or sparse, the rows of a table that they pick.

    E has rows of `shape` and is learned, or else it is the constant `weights`.

    >>> word = C.input_variable((), name="index")
    >>> embed = C.layers.Embedding(weights=np.array([[0, 0], [1, 2], [3, 4]], np.float32))
    >>> embed(C.one_hot(word, 3)).eval([2])
    array([[3., 4.]], dtype=float32)
    """
    table: Parameter | Constant
    if weights is not None:
        if shape is not None or not is_default_override(init):
            raise ValueError("Embedding takes fixed weights, or a shape and an init, not both.")
        table = Constant(weights, name="E")
    elif shape is None:
        raise ValueError("Embedding needs a shape, or fixed weights.")
    else:
        init = get_default_override(Embedding, init=init)
        table = Parameter((InferredDimension, *as_shape(shape)), init, name="E")

    @ops.BlockFunction("Embedding", name)
    def embed(x: Any) -> Any:
        return ops.times(x, table, len(table.shape) - 1)

    return embed


def Activation(activation: Any = _ACTIVATION, name: str = "") -> Function:
    """An activation function as a layer, which can have a name and follows `default_options`."""
    activation = as_activation(get_default_override(Activation, activation=activation))

    @ops.BlockFunction("Activation", name)
    def activate(x: Any) -> Any:
        return x if activation is identity else activation(x)

    return activate


def Label(name: str) -> Function:
    """A layer that only names its input, so that `model.<name>` finds it."""
    return Function(lambda x: ops.alias(x, name))


def Dropout(
    dropout_rate: float | None = None,
    keep_prob: float | None = None,
    seed: int = SentinelValueForAutoSelectRandomSeed,
    name: str = "",
) -> Function:
    """`C.dropout` as a layer. Give the probability of dropping an element, or of keeping it."""
    if keep_prob is not None and dropout_rate is None:
        dropout_rate = 1 - keep_prob
    elif keep_prob is not None or dropout_rate is None:
        raise ValueError("Dropout needs either a dropout_rate or a keep_prob.")
    if not 0 <= dropout_rate < 1:
        raise ValueError(f"Dropout needs a rate from 0 to below 1, not {dropout_rate}.")

    @ops.BlockFunction("Dropout", name)
    def drop(x: Any) -> Any:
        return ops.dropout(x, dropout_rate, seed)

    return drop
