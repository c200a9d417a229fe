"""Additive attention of a decoder over an encoder's states."""

from typing import Any

from graphkit import ops
from graphkit.default_options import default_override_or, get_default_override
from graphkit.graph.function import Function
from graphkit.initializer import glorot_uniform
from graphkit.layers.blocks import Stabilizer
from graphkit.layers.layers import Dense
from graphkit.layers.sequence import PastValueWindow
from graphkit.ops import sequence

_INIT: Any = default_override_or(glorot_uniform())
_FORWARDS: Any = default_override_or(False)
_ON: Any = default_override_or(True)


def AttentionModel(
    attention_dim: int,
    attention_span: int | None = None,
    attention_axis: int | None = None,
    init: Any = _INIT,
    go_backwards: bool = _FORWARDS,
    enable_self_stabilization: bool = _ON,
    name: str = "",
) -> Function:
    """A layer `(encoder_hidden_state, decoder_hidden_state)`: a weighted mean of the encoder's.

    The weights, named `attention_weights`, are the softmax of `tanh(e @ W1 + d @ W2) @ v`. With
    `attention_span`, only so many last steps count (first, with `go_backwards`), and they lie along
    the static `attention_axis`, which the result keeps with length 1.
    """
    init = get_default_override(AttentionModel, init=init)
    is_backwards = get_default_override(AttentionModel, go_backwards=go_backwards)
    is_stabilized = get_default_override(
        AttentionModel, enable_self_stabilization=enable_self_stabilization
    )
    if (attention_span is None) != (attention_axis is None):
        raise ValueError("AttentionModel takes attention_span and attention_axis together.")

    def projection(width: int) -> Function:
        dense = Dense(width, activation=None, init=init, input_rank=1, bias=False)
        return Stabilizer(enable_self_stabilization=is_stabilized) >> dense

    of_encoder, of_decoder, to_score = map(projection, (attention_dim, attention_dim, 1))
    last_factor = Stabilizer(enable_self_stabilization=is_stabilized)

    def attention(encoder_hidden_state: Any, decoder_hidden_state: Any) -> Any:
        if attention_span is None or attention_axis is None:
            memory, mask = sequence.unpack(encoder_hidden_state, 0).outputs
            axis, is_real = 0, ops.expand_dims(mask, -1)
        else:
            window = PastValueWindow(attention_span, attention_axis, is_backwards)
            axis, (memory, is_real) = attention_axis, window(encoder_hidden_state).outputs
        scores = to_score(ops.tanh(of_decoder(decoder_hidden_state) + of_encoder(memory)))
        scores = ops.element_select(is_real, scores, float("-inf"))
        weights = ops.softmax(scores, axis, name="attention_weights")
        mean = last_factor(ops.reduce_sum(weights * memory, axis, attention_span is not None))
        return ops.alias(mean, name) if name else mean

    return Function(attention)
