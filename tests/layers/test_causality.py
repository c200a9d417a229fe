"""A causal model cannot see its future through a normalization."""

import pytest
from numpy.testing import assert_array_equal

import graphkit as C
from graphkit.layers import (
    Dense,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    MultiHeadAttention,
    RMSNormalization,
    Sequential,
)


def attend(x):
    return MultiHeadAttention(8, 2, causal=True)(x)


def by_hand(x):
    heads = C.transpose(C.reshape(Dense(24, map_rank=1)(x)[:, :8], (6, 2, 4)), (1, 0, 2))
    return C.scaled_dot_product_attention(heads, heads, heads, causal=True)


MODELS = {
    "before": lambda norm, x: attend(norm(x)),
    "after": lambda norm, x: norm(x + attend(x)),
    "between": lambda norm, x: attend(C.dropout(x + C.relu(Dense(8, map_rank=1)(norm(x))), 0.1)),
    "traced": lambda norm, x: Sequential([norm, attend])(x),
    "by hand": lambda norm, x: C.swapaxes(by_hand(norm(x))),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_statistics_across_positions_are_refused(model):
    with pytest.raises(C.ShapeError, match=r"(?s)future.*LayerNormalization\(axis=-1\)"):
        model(LayerNormalization(), C.input_variable((6, 8)))


@pytest.mark.parametrize("norm", [GroupNormalization(2), RMSNormalization(axis=0)])
def test_so_are_those_of_other_normalizations(norm):
    with pytest.raises(C.ShapeError, match="sees the future"):
        attend(norm(C.input_variable((6, 8))))


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(
    "norm", [lambda: LayerNormalization(axis=-1), RMSNormalization, InstanceNormalization]
)
def test_statistics_of_each_position_leak_nothing(rng, model, norm):
    data = rng.normal(size=(2, 6, 8))
    data[1, :4] = data[0, :4]
    with C.debugging.use_backend("reference"):
        function = model(norm(), C.input_variable((6, 8)))
        (first,), (second,) = map(function.eval, data)
    assert_array_equal(first[:4], second[:4])
    assert (first[4:] != second[4:]).any()


def test_what_leaks_nothing_keeps_the_meaning_that_it_has_in_cntk():
    x, memory = C.input_variable((6, 8)), LayerNormalization()(C.input_variable((5, 8)))
    assert LayerNormalization()(attend(LayerNormalization()(C.sequence.input_variable(8))))
    assert LayerNormalization()(MultiHeadAttention(8, 2)(LayerNormalization()(x))).shape == (6, 8)
    assert attend(MultiHeadAttention(8, 2)(x, memory)).shape == (6, 8)
    assert attend(C.splice(memory, x, axis=0)).shape == (11, 8)
