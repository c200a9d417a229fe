"""`optimized_rnnstack` as ordinary recurrent layers."""

import functools
from typing import Any

import numpy as np

from graphkit import layers, ops
from graphkit.default_options import default_options
from graphkit.graph.function import Function
from graphkit.graph.nodes import Parameter, Stored
from graphkit.misc.converter import convert
from graphkit.ops.sequence.rnn_stack import weight_layout


def convert_optimized_rnnstack(cudnn_model: Function) -> Function:
    """The model with `Recurrence` layers in place of each `optimized_rnnstack`.

    Their parameters are copies of the packed weights. Stacks that shared weights share them still.
    """

    @functools.cache
    def cells(weights: Stored, input_size: int, **options: Any) -> list[list[Function]]:
        flat, kind = weights.value.ravel(), options["recurrent_op"]
        with default_options(dtype=weights.dtype):
            return [
                [
                    _cell(kind, *[flat[x.start :][: x.size].reshape(x.shape).T for x in places])
                    for places in layer
                ]
                for layer in weight_layout(input_size, **options)
            ]

    def as_layers(stack: Function) -> Function:
        x: Any
        x, weights = stack.inputs
        if not isinstance(weights := weights.resolved(), Stored):
            raise ValueError(f"the weights {weights!r} must be a Parameter or a Constant.")
        for layer in cells(weights, x.shape[0], **stack.root_node.attributes):
            outputs = [
                layers.Recurrence(cell, is_backwards, 0)(x)
                for is_backwards, cell in zip((False, True), layer, strict=False)
            ]
            x = ops.splice(*outputs) if len(outputs) > 1 else outputs[0]
        return ops.alias(x, stack.name) if stack.name else x

    return convert(cudnn_model, lambda node: node.op_name == "OptimizedRNNStack", as_layers)


def _cell(kind: str, W: np.ndarray, H: np.ndarray, b: np.ndarray, bH: np.ndarray) -> Function:
    if kind == "gru":
        return _gru(W, H, b, bH)
    values = {"W": W, "H": H, "b": b + bH}
    plain: Any = {"init": 0, "init_bias": 0, "enable_self_stabilization": False}
    if kind == "lstm":
        cell = layers.LSTM(len(H), activation=ops.tanh, use_peepholes=False, **plain)
        # cuDNN has the forget gate before the candidate.
        order = np.arange(len(b)).reshape(4, -1)[[0, 2, 1, 3]].ravel()
        values = {name: value[..., order] for name, value in values.items()}
    else:
        activation = ops.tanh if kind == "rnnTanh" else ops.relu
        cell = layers.RNNStep(len(H), activation=activation, **plain)
    for parameter in cell.parameters:
        parameter.value = values[parameter.name]
    return cell


def _gru(*values: np.ndarray) -> Function:
    """Unlike in `layers.GRU`, the reset gate acts after the product with H."""
    names, size = ("W", "H", "b", "bH"), len(values[1])
    W, H, b, bH = [Parameter(init=x, name=name) for x, name in zip(values, names, strict=True)]

    @ops.BlockFunction("GRU", "")
    def gru(dh: Any, x: Any) -> Any:
        from_x, from_h = ops.times(x, W) + b, ops.times(dh, H) + bH
        gates = ops.sigmoid(from_x + from_h)
        reset, update = gates[:size], gates[size : 2 * size]
        candidate = ops.tanh(from_x[2 * size :] + reset * from_h[2 * size :])
        return (1 - update) * candidate + update * dh

    return gru
