"""`optimized_rnnstack`, and the rewriting of models."""

import numpy as np
import pytest

import graphkit as C
from tests.sequences.checks import assert_same, check, scan, sequence_input, sequences, sigmoid

pytestmark = pytest.mark.usefixtures("float64")

HIDDEN = 2
GATES = {"lstm": 4, "gru": 3, "rnnTanh": 1, "rnnReLU": 1}


def cell(kind, W, H, bW, bH):
    def step(h, c, x):
        from_x, from_h = W @ x + bW, H @ h + bH
        z = np.split(from_x + from_h, GATES[kind])
        if kind == "lstm":
            c = sigmoid(z[1]) * c + sigmoid(z[0]) * np.tanh(z[2])
            return sigmoid(z[3]) * np.tanh(c), c
        if kind == "gru":
            new = np.tanh(from_x[-HIDDEN:] + sigmoid(z[0]) * from_h[-HIDDEN:])
            return new + sigmoid(z[1]) * (h - new), c
        return np.tanh(z[0]) if kind == "rnnTanh" else np.maximum(z[0], 0), c

    return step


def stack(x, weights, kind, layers, directions):
    rows, flat = GATES[kind] * HIDDEN, weights.ravel()
    biases = iter(flat[-2 * rows * layers * directions :].reshape(-1, 2, rows))
    for _ in range(layers):
        outputs = []
        for way in (1, -1)[:directions]:
            W, H, flat = np.split(flat, np.cumsum([rows * x.shape[1], rows * HIDDEN]))
            step = cell(kind, W.reshape(rows, -1), H.reshape(rows, -1), *next(biases))
            outputs.append(scan(step, (np.zeros(HIDDEN), 0), x[::way])[::way])
        x = np.hstack(outputs)
    return x


def new_weights():
    return C.parameter((C.InferredDimension, 1), C.glorot_uniform(), name="weights")


@pytest.mark.parametrize(
    ("kind", "layers", "directions"),
    [("lstm", 1, 1), ("gru", 1, 2), ("rnnTanh", 2, 2), ("rnnReLU", 2, 1)],
)
def test_value_and_gradient(kind, layers, directions, backend, rng):
    x = sequence_input(3)
    y = C.optimized_rnnstack(x, new_weights(), HIDDEN, layers, directions == 2, kind)
    feed = {x: sequences(rng, (3, 1), 3)}
    check(y, feed, lambda x, weights: stack(x, weights, kind, layers, directions), rng)


def test_the_weights_take_the_shape_they_have_in_cntk():
    weights = new_weights()
    assert C.optimized_rnnstack(sequence_input(3), weights, 2, 2, True).shape == (4,)
    assert weights.shape == (120, 2)


def test_state_is_carried_across_minibatches(backend, rng):
    y = C.optimized_rnnstack(sequence_input(3), new_weights(), HIDDEN, 2)
    a, b = sequences(rng, (5, 4), 3)
    whole = y.eval([a, b])
    y.eval([a[:3], b[:1]])
    assert_same(y.eval(([a[3:], b[1:]], [False, False])), [whole[0][3:], whole[1][1:]])


@pytest.mark.parametrize(
    ("shape", "weights", "kind", "message"),
    [
        (3, (5, 2), "lstm", "needs 56 weights"),
        (3, (-1, 1), "relu", "no recurrent_op 'relu'"),
        ((3, 1), (28, 2), "lstm", "sequence of vectors"),
    ],
)
def test_errors(shape, weights, kind, message):
    with pytest.raises(ValueError, match=message):
        C.optimized_rnnstack(sequence_input(shape), C.parameter(weights), 2, 1, False, kind)


@pytest.mark.parametrize("kind", GATES)
def test_converted_stacks_give_the_same_and_share_their_weights(kind, rng):
    x, weights = sequence_input(3), new_weights()

    @C.BlockFunction("Encoder", "")
    def encode(x):
        return C.optimized_rnnstack(x, weights, HIDDEN, 2, True, kind)

    model = encode(x) * encode(-x)
    converted = C.misc.convert_optimized_rnnstack(model)
    assert len(converted.parameters) == 4 * (4 if kind == "gru" else 3)
    data = sequences(rng, (3, 1), 3)
    with C.debugging.use_backend("reference"):
        assert_same(converted.eval({x: data}), model.eval({x: data}))


def test_convert_reaches_into_blocks_and_loops(backend, rng):
    x, dense = sequence_input(2), C.layers.Dense(2, activation=C.tanh)
    model = C.tanh(C.layers.Recurrence(lambda h, x: C.tanh(h) + x)(dense(x)), name="last")
    converted = C.misc.convert(
        model, lambda node: node.op_name == "Tanh", lambda node: C.sin(*node.inputs, node.name)
    )
    assert (converted.name, converted.parameters) == ("last", model.parameters)
    (data,) = sequences(rng, [3], 2)
    for function, f in ((converted, np.sin), (model, np.tanh)):
        steps = scan(lambda h, x, f=f: (f(h) + x,), (0,), f(data @ dense.W.value))
        assert_same(function.eval({x: [data]}), [f(steps)])


def test_a_converter_may_wrap_or_drop_a_node():
    model = C.negate(C.negate(C.input_variable(1)))
    is_negation = lambda node: node.op_name == "Negate"  # noqa: E731
    assert C.misc.convert(model, is_negation, lambda node: 3 * node).eval([1]) == 9
    assert C.misc.convert(C.negate(model), is_negation, lambda x: x.inputs[0]).eval([1]) == 1
    assert C.misc.convert(model, lambda node: False, C.sin) is model
