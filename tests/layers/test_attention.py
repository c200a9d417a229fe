import numpy as np
import pytest

import graphkit as C
from graphkit.layers import MultiHeadAttention
from tests.ops.table import attention

WIDTH, HEADS = 4, 2
ROWS = (C.FreeDimension, 3)


def new_layer(**options):
    return MultiHeadAttention(WIDTH, HEADS, init_bias=C.normal(1), **options)


def by_formula(layer, query, memory, mask=1):
    values = [parameter.value for parameter in layer.parameters]

    def projected(x, k):
        return x @ values[k] + values[4 + k]

    parts = [projected(x, k) for k, x in enumerate([query, memory, memory])]
    return projected(attention(*parts, mask, HEADS), 3)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def test_cross_attention_with_a_padding_mask(backend, rng):
    layer, query, memory = new_layer(), C.input_variable((2, 5)), C.input_variable(ROWS)
    mask = C.input_variable(C.FreeDimension)
    flags = np.array([[1, 1, 1], [1, 0, 0]], np.float32)
    feed = {query: normal(rng, 2, 2, 5), memory: normal(rng, 2, 3, 3), mask: flags}
    found = layer(query, memory, mask=mask).eval(feed)
    assert_close(found, [by_formula(layer, *row) for row in zip(*feed.values(), strict=True)])


@pytest.mark.parametrize("causal", [False, True])
def test_ragged_sequences_match_each_sequence_alone(backend, rng, causal):
    layer, data = new_layer(causal=causal), [normal(rng, n, 3) for n in (2, 4, 1)]
    steps, rows = (
        C.sequence.input_variable(3, needs_gradient=True),
        C.input_variable(ROWS, needs_gradient=True),
    )
    y, alone = layer(steps), C.sin(layer(rows))
    gradient, value = C.sin(y).grad({steps: data}, outputs=[y.output])
    assert_close(value, [by_formula(layer, x, x, np.tri(len(x)) if causal else 1) for x in data])
    assert_close(gradient, [alone.grad({rows: x[None]})[0] for x in data])


def test_cross_attention_between_two_sequence_axes(backend, rng):
    layer, query, axis = new_layer(), C.sequence.input_variable(2), C.Axis("memory")
    memory, mask = [C.sequence.input_variable(shape, sequence_axis=axis) for shape in (3, ())]
    feed = {
        query: [normal(rng, n, 2) for n in (3, 1)],
        memory: [normal(rng, n, 3) for n in (2, 4)],
        mask: [np.array(flags, np.float32) for flags in ([1, 1], [1, 0, 1, 0])],
    }
    found = layer(query, memory, mask=mask).eval(feed)
    assert_close(found, [by_formula(layer, *row) for row in zip(*feed.values(), strict=True)])


def test_a_recurrence_attends_to_an_unpacked_memory(backend, rng):
    layer, x = new_layer(), C.sequence.input_variable(WIDTH)
    memory = C.sequence.input_variable(3, sequence_axis=C.Axis("memory"))
    rows, mask = C.sequence.unpack(memory, 0).outputs
    y = C.layers.Recurrence(lambda h, step: layer(h + step, rows, mask=mask))(x)
    feed = {x: [normal(rng, n, WIDTH) for n in (3, 2)], memory: [normal(rng, n, 3) for n in (2, 4)]}
    for found, steps, keys in zip(y.eval(feed), *feed.values(), strict=True):
        state = np.zeros((1, WIDTH))
        assert_close(found, [(state := by_formula(layer, state + step, keys))[0] for step in steps])


def test_cached_decoding_equals_the_full_causal_pass(backend, rng):
    layer, x, data = new_layer(causal=True), C.input_variable(ROWS), normal(rng, 2, 6, 3)
    cache = C.input_variable((C.FreeDimension, 2 * WIDTH))
    step = layer(x, cache=cache)
    past, pieces = np.zeros((2, 0, 2 * WIDTH), np.float32), []
    for piece in np.split(data, [2, 3, 4], axis=1):
        results = step.eval({x: piece, cache: past})
        output, past = [results[variable] for variable in step.outputs]
        pieces.append(output)
    assert past.shape == (2, 6, 2 * WIDTH)
    assert_close(np.concatenate(pieces, 1), layer(x).eval({x: data}))


def test_a_fully_masked_row_gives_zeros_and_no_gradient(backend, rng):
    x, data = C.input_variable((2, 3), needs_gradient=True), normal(rng, 1, 2, 3)
    y = C.scaled_dot_product_attention(x, x, x, mask=[[0, 0], [0, 1]])
    gradient, value = y.grad({x: data}, outputs=[y.output])
    assert_close(value[0], [np.zeros(3), data[0, 1]])
    assert_close(gradient[0], [np.zeros(3), np.ones(3)])


def test_dropout_of_the_weights_acts_only_in_training(backend):
    x = C.input_variable((8, 8), needs_gradient=True)
    y = C.scaled_dot_product_attention(0 * x, x, np.eye(8), dropout_rate=0.5, seed=1)
    feed = {x: np.ones((1, 8, 8), np.float32)}
    assert set(y.eval(feed).ravel()) == {1 / 8}
    assert set(y.grad(feed, outputs=[y.output])[1].ravel()) == {0, 1 / 4}


def test_it_is_a_named_block_among_other_layers():
    layers = [MultiHeadAttention(WIDTH, HEADS, bias=False, name=name) for name in "ab"]
    y = C.layers.Sequential(layers)(C.input_variable((5, 3)))
    assert (y.shape, y.a.Wk.shape, y.b.Wk.shape, len(y.parameters)) == ((5, 4), (3, 4), (4, 4), 8)


def test_bad_arguments_are_explained():
    x, cache = C.input_variable((5, 3)), C.input_variable((C.FreeDimension, 2 * WIDTH))
    with pytest.raises(ValueError, match="among 3 heads"):
        MultiHeadAttention(WIDTH, 3)
    with pytest.raises(ValueError, match="as many values as keys"):
        new_layer()(x, x, C.input_variable((4, 3)))
    with pytest.raises(ValueError, match="mask that broadcasts"):
        new_layer()(x, mask=np.ones((2, 2, 5, 5)))
    with pytest.raises(ValueError, match="takes no sequences"):
        new_layer()(C.sequence.input_variable(3), cache=cache)
