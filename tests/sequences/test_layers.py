"""Recurrent layers, cells, and loops that are closed by hand."""

import numpy as np
import pytest

import graphkit as C
from graphkit import layers as L
from graphkit import sequence as S
from tests.sequences.checks import (
    assert_same,
    check,
    column,
    scan,
    sequence_input,
    sequences,
    sigmoid,
    softmax,
)

pytestmark = pytest.mark.usefixtures("float64")


def lstm(x, W, H, b, Ci=0, Cf=0, Co=0, P=None):
    def step(h, c, x):
        admit, candidate, forget, emit = np.split(x @ W + h @ H + b, 4)
        c = sigmoid(forget + Cf * c) * c + sigmoid(admit + Ci * c) * np.tanh(candidate)
        h = sigmoid(emit + Co * c) * np.tanh(c)
        return h if P is None else h @ P, c

    return scan(step, (np.zeros(len(H)), 0), x)


def gru(x, W, H, H1, b, h0):
    def step(h, x):
        update, reset = np.split(sigmoid((x @ W + b)[:4] + h @ H), 2)
        return ((1 - update) * np.tanh((x @ W + b)[4:] + (reset * h) @ H1) + update * h,)

    return scan(step, (h0,), x)


def spliced_cell(x):
    dense = L.Dense(3, activation=C.tanh)
    return L.Recurrence(lambda h, x: dense(C.splice(h, x)), initial_state=C.constant(0, 3))(x)


def two_delays(x):
    y = L.ForwardDeclaration()
    total = x + 0.5 * S.future_value(y) * S.future_value(y, 1, 2)
    y.resolve_to(total)
    return total


def two_delays_formula(x):
    y = np.zeros((len(x) + 2, 2))
    for t in reversed(range(len(x))):
        y[t] = x[t] + 0.5 * y[t + 1] * (y[t + 2] if t + 2 < len(x) else 1)
    return y[:-2]


def window(x):
    steps, mask = L.PastValueWindow(2, -2)(x).outputs
    return steps + mask


ROWS = {
    "LSTM": (lambda x: L.Recurrence(L.LSTM(2))(x), lstm),
    "LSTM with peepholes and a projection, folded backwards": (
        lambda x: L.Fold(L.LSTM(2, 3, use_peepholes=True), go_backwards=True)(x),
        lambda x, **weights: lstm(x[::-1], **weights)[-1],
    ),
    "GRU from a learned state of inferred shape": (
        lambda x: L.Recurrence(L.GRU(2), initial_state=C.parameter(-1, name="h0"))(x),
        gru,
    ),
    "RNNStep from a computed state": (
        lambda x: L.RecurrenceFrom(L.RNNStep(2))(S.last(x), x),
        lambda x, W, H, b: scan(lambda h, x: (sigmoid(x @ W + h @ H + b),), (x[-1],), x),
    ),
    "Dense as a cell": (
        spliced_cell,
        lambda x, W, b: scan(lambda h, x: (np.tanh(np.r_[h, x] @ W + b),), (np.zeros(3),), x),
    ),
    "ForwardDeclaration": (two_delays, two_delays_formula),
    "Delay": (lambda x: L.Delay(1, 2)(x), lambda x: np.r_[[[2, 2]], x[:-1]]),
    "PastValueWindow": (window, lambda x: np.r_[x[::-1] + 1, [[0, 0]]][:2]),
    "UnfoldFrom": (
        lambda x: L.UnfoldFrom(C.sin, length_increase=1.5)(S.last(x), x),
        lambda x: scan(lambda s, _: (np.sin(s),), (x[-1],), range(-(-3 * len(x) // 2))),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_value_and_gradient(name, backend, rng):
    build, formula = ROWS[name]
    x = sequence_input(2)
    check(build(x), {x: sequences(rng, (3, 1, 4), 2)}, formula, rng)


def renamed(parameter, name):
    return C.parameter(parameter.shape, name=name)


def test_attention_inside_a_loop(backend, rng):
    memory, x = sequence_input(2, "memory"), sequence_input(2)
    attend = L.AttentionModel(3, enable_self_stabilization=False)
    y = L.Recurrence(lambda h, x: x + attend(memory, h))(x)
    to_score, of_state, of_memory = y.parameters
    names = {of_memory: "E", of_state: "D", to_score: "v"}
    y = y.clone("share", {x: x, memory: memory} | {p: renamed(p, names[p]) for p in names})

    def formula(memory, x, E, D, v):
        def step(h, x):
            return (x + (softmax(np.tanh(memory @ E + h @ D) @ v, 0) * memory).sum(0),)

        return scan(step, (np.zeros(2),), x)

    check(y, {memory: sequences(rng, (3, 1), 2), x: sequences(rng, (2, 4), 2)}, formula, rng)


def test_greedy_decoding_is_the_decoder_on_its_own_output(backend, rng):
    encoder, cell, output = L.Fold(L.GRU(4)), L.GRU(4), L.Dense(3)
    start = C.constant(np.eye(3)[0])

    @C.Function
    def decode(history, source):  # its arguments are used in the other order
        return C.hardmax(output(L.RecurrenceFrom(cell)(encoder(source), history)))

    source, history = S.input_variable(3), S.input_variable(3, sequence_axis=C.Axis("target"))
    forced = decode(S.past_value(history, start), source)
    for parameter in forced.parameters:
        parameter.value = rng.normal(0, 2, parameter.shape)
    unfold = L.UnfoldFrom(lambda word: decode(word, source), lambda word: word[2], 2)
    data = sequences(rng, (3, 1, 4, 2, 3, 4), 3)
    decoded = unfold(start, source).eval(data)
    assert_same(forced.eval({source: data, history: decoded}), decoded)
    for words, given in zip(decoded, data, strict=True):
        assert not words[:-1, 2].any()
        assert words[-1, 2] or len(words) == 2 * len(given)
    assert len({len(words) / len(given) for words, given in zip(decoded, data, strict=True)}) > 1


def test_a_state_may_gain_axes_once(rng):
    x, weights = sequence_input((1, 1, 2)), C.parameter((C.InferredDimension, 3))
    assert L.Recurrence(lambda h, x: C.times(C.splice(x, h), weights))(x).shape == (1, 1, 3)
    assert weights.shape == (5, 3)


def test_layers_give_scalar_steps_an_axis():
    x = S.input_variable(())
    assert (S.past_value(x).shape, L.Delay()(x).shape, L.Fold(C.plus)(x).shape) == ((), (1,), (1,))


def test_dropout_in_a_loop_draws_for_each_step(backend):
    x = sequence_input(64)
    y = L.Recurrence(lambda h, x: C.dropout(x + 0 * h, 0.5))(x)
    (gradient,), (value,) = y.grad({x: [np.ones((3, 64))]}, [x], [y.output])
    assert len({step.tobytes() for step in value}) == 3
    assert_same(gradient, value)


def test_state_is_carried_across_minibatches(backend):
    x = S.input_variable(1)
    y = C.splice(L.Recurrence(C.plus)(x), S.past_value(x, 0, 2), S.is_first(x))
    with pytest.raises(ValueError, match="no earlier one"):
        y.eval((column([1]), [False]))
    y.eval((column([1, 2, 3], [5], [7]), [True] * 3))
    found = y.eval((column([4], [6, 7], [8]), [False, False, True]))
    assert_same(found, [[[10, 2, 0]], [[11, 0, 0], [18, 5, 0]], [[8, 0, 1]]])


def both_ways(x):
    y = L.ForwardDeclaration()
    y.resolve_to(total := x + S.past_value(y) + S.future_value(y))
    return total


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (both_ways, "both back and ahead"),
        (L.Recurrence(lambda h, x: C.splice(h, x)), "changes shape"),
        (L.Recurrence(lambda h, x: x + S.softmax(h)), "cannot be part of a recurrence"),
        (lambda x: L.Recurrence(C.plus)(S.last(x)), "sequence"),
        (lambda x: L.Recurrence(L.LSTM(2), initial_state=(0, 0, 0)), "has 2 states"),
    ],
)
def test_errors(build, message):
    with pytest.raises(ValueError, match=message):
        build(S.input_variable(1)).eval(column([1, 2]))
