"""Each operation along the sequence axis."""

import numpy as np
import pytest

import graphkit as C
from graphkit import sequence as S
from tests.sequences.checks import assert_same, check, column, sequence_input, sequences, softmax


def earlier(x, steps, fill):
    return np.concatenate([np.broadcast_to(fill, (steps, 2)), x])[: len(x)]


def later(x, steps, fill):
    return np.concatenate([x, np.broadcast_to(fill, (steps, 2))])[steps:]


def kept(x):
    return C.greater(x[0] + 9 * S.is_last(x), 0)


def is_kept(x):
    return (x[:, 0] > 0) | (np.arange(len(x)) == len(x) - 1)


def unpacked_and_packed(x):
    values, mask = S.unpack(x, 7).outputs
    return C.to_sequence_like(values * C.reshape(C.reduce_sum(mask), ()), x)


def with_lengths(x):
    values, mask = S.unpack(x, 7).outputs
    return S.last(C.to_sequence(values, C.reduce_sum(mask) - 1))


#: The graph of a batch, and what it is for one sequence.
ROWS = {
    "first, last": (lambda x: S.first(x) * S.last(x), lambda x: x[0] * x[-1]),
    "is_first, is_last": (
        lambda x: x * (S.is_first(x) + 2 * S.is_last(x)),
        lambda x: x * (np.eye(len(x))[:, :1] + 2 * np.eye(len(x))[:, -1:]),
    ),
    "reduce_sum, reduce_max": (
        lambda x: S.reduce_sum(x) * S.reduce_max(x - 5),
        lambda x: x.sum(0) * (x - 5).max(0),
    ),
    "softmax": (S.softmax, lambda x: softmax(x, 0)),
    "broadcast_as": (lambda x: x - S.broadcast_as(S.first(x), x), lambda x: x - x[0]),
    "past_value, future_value": (
        lambda x: S.past_value(x, 0.5, 3) * S.future_value(x, S.first(x)),
        lambda x: earlier(x, 3, 0.5) * later(x, 1, x[0]),
    ),
    "delay": (
        lambda x: S.delay(x, 1, -2) * S.delay(x, 1, 0),
        lambda x: later(x, 2, 1) * x,
    ),
    "a sequence as the initial state": (
        lambda x: S.past_value(x, 3 * x, 2),
        lambda x: earlier(x, 2, 3 * x[-2:]),
    ),
    "slice to the end": (
        lambda x: S.slice(x, 1, 0) * S.slice(x, 0, -1),
        lambda x: x[1:] * x[:-1],
    ),
    "slice of fixed length": (lambda x: S.slice(x, -3, 0), lambda x: x[-3:]),
    "gather": (lambda x: S.gather(x, kept(x)), lambda x: x[is_kept(x)]),
    "scatter": (
        lambda x: S.scatter(S.gather(x, kept(x)), kept(x)),
        lambda x: x * is_kept(x)[:, None],
    ),
    "unpack, to_sequence_like": (unpacked_and_packed, lambda x: x * len(x)),
    "to_sequence": (with_lengths, lambda x: x[-2]),
}


@pytest.mark.parametrize("name", ROWS)
def test_value_and_gradient(name, backend, rng):
    build, formula = ROWS[name]
    x = sequence_input(2)
    check(build(x), {x: sequences(rng, (3, 2, 5), 2)}, formula, rng)


@pytest.mark.parametrize(
    ("counts", "positions"),
    [
        ([0, 2, 0, 1], [1, 1, 3]),
        ([0.5] * 4, [0, 2]),
        ([0.3] * 20, [0, 3, 6, 10, 13, 16]),
        ([1.1] * 10, [0, *range(10)]),
        ([1, -1, 1, 1], [0, 3]),
    ],
)
def test_where_adds_up_its_counts(counts, positions, backend):
    x = S.input_variable(1)
    assert_same(S.where(x).eval(column(counts, [1])), [positions, [0]])


def test_unpack_pads_to_the_longest(backend):
    x = S.input_variable(1)
    values, mask = S.unpack(S.slice(x, 0, 5), -1)(column([1, 2, 3], [4]))
    assert_same(values, column([1, 2, 3], [4, -1, -1]))
    assert_same(mask, [[1, 1, 1], [1, 0, 0]])


def test_padding_gives_no_nan_and_no_bad_index(backend):
    x = S.input_variable(1, needs_gradient=True)
    table = C.constant(np.array([10, 20, 30], np.float32))
    total = C.layers.Recurrence(C.plus)(x)  # it would leave the table if it went on counting
    y = S.reduce_sum(C.gather(table, total - 1) * C.sqrt(x) + C.pow(x, -0.5))
    gradients, values = y.grad({x: column([3], [1, 1, 1])}, [x], [y.output])
    np.testing.assert_allclose(values.ravel(), [30 * 3**0.5 + 3**-0.5, 63], rtol=1e-6)
    assert_same(gradients, column([15 / 3**0.5 - 0.5 * 3**-1.5], [4.5, 9.5, 14.5]), 1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: S.slice(x, 1, 0), "without steps"),
        (lambda x: S.gather(x, C.greater(x, 2)), "never true"),
        (lambda x: S.where(x * 1e30), "sum is below"),
        (lambda x: x + C.reconcile_dynamic_axes(S.where(x), x), "equal lengths"),
        (lambda x: x + S.slice(x, 1, 0), "one sequence axis"),
        (lambda x: S.last(S.last(x)), "needs a sequence"),
        (lambda x: S.past_value(x, time_step=0), "at least 1"),
    ],
)
def test_errors(build, message, backend):
    with pytest.raises(ValueError, match=message):
        build(S.input_variable(1)).eval(column([1, 2], [3]))
