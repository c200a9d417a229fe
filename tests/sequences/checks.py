"""A graph on a ragged batch, against a NumPy function of one sequence at a time."""

import numpy as np

import graphkit as C

STEP = 1e-6


def sequences(rng, lengths, *shape):
    return [rng.standard_normal((length, *shape)) for length in lengths]


def sequence_input(shape, axis="defaultDynamicAxis"):
    return C.sequence.input_variable(shape, np.float64, True, sequence_axis=C.Axis(axis))


def column(*rows):
    return [np.array(row, np.float32)[:, None] for row in rows]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def scan(step, state, steps):
    """The first part of each state that `step(*state, x)` goes through."""
    results = []
    for x in steps:
        state = step(*state, x)
        results.append(state[0])
    return np.array(results)


def assert_same(found, expected, tolerance=1e-10):
    assert len(found) == len(expected)
    for one, wanted in zip(found, expected, strict=True):
        assert np.shape(one) == np.shape(wanted)
        np.testing.assert_allclose(one, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def check(y, feed, formula, rng):
    """Compare the value and every gradient. `formula` takes a sequence of each input.

    It gets the parameters by name. They are drawn afresh, so that no bias is 0.
    """
    weights = {p.name: np.array(rng.normal(0, 0.6, p.shape)) for p in y.parameters}
    assert len(weights) == len(y.parameters)
    for parameter in y.parameters:
        parameter.value = weights[parameter.name]

    def expected():
        return [formula(*sample, **weights) for sample in zip(*feed.values(), strict=True)]

    def slope(array):
        slopes = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            for sign in (1, -1):
                kept, array[index] = array[index], array[index] + sign * STEP
                slopes[index] += sign * sum(np.sin(x + 1).sum() for x in expected()) / (2 * STEP)
                array[index] = kept
        return slopes

    wrt = [*feed, *y.parameters]
    gradients, values = C.sin(y + 1).grad(feed, wrt, [y.output])
    gradients = gradients if len(wrt) > 1 else {wrt[0]: gradients}
    assert_same(values, expected())
    for variable, data in feed.items():
        assert_same(gradients[variable], [slope(sample) for sample in data], 1e-6)
    for parameter in y.parameters:
        assert_same([gradients[parameter]], [slope(weights[parameter.name])], 1e-6)
