"""Positions: gather, one_hot, subscripts, and lengths that only the data settles."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C

pytestmark = pytest.mark.usefixtures("backend")


def test_gather_from_a_vector_truncates_wraps_and_adds_up_gradients():
    table, index = C.parameter(init=np.float32([10, 20, 30, 40])), C.input_variable(3)
    picked = C.gather(table, index)
    slope, value = picked.grad([[1.9, -1, 1], [-4, -0.5, 3]], [table], [picked.output])
    assert_array_equal(value, [[20, 40, 20], [10, 10, 40]])
    assert_array_equal(slope, [2, 2, 0, 2])


def test_gather_from_a_table_for_each_sample():
    table, index = [C.input_variable(size, needs_gradient=True) for size in (3, 2)]
    picked = C.gather(table, index)
    feed = {table: [[1, 2, 3], [4, 5, 6]], index: [[2, 2], [0, -2]]}
    slopes, value = picked.grad(feed, [table, index], [picked.output])
    assert_array_equal(value, [[3, 3], [4, 5]])
    assert_array_equal(slopes[table], [[0, 0, 2], [1, 1, 0]])
    assert_array_equal(slopes[index], np.zeros((2, 2)))


def test_a_computed_index_is_exact_beyond_the_integers_of_float32():
    table = np.zeros(2**24 + 2, np.float32)
    table[-1] = 1
    row = C.input_variable(())
    assert_array_equal(C.gather(table, row * 2**12 + 1).eval([0, 2**12]), [0, 1])


@pytest.mark.parametrize("bad", [4, -5, 10**9, np.inf, np.nan])
def test_gather_names_the_index_and_the_bound(bad):
    picked = C.gather(np.arange(4.0), C.input_variable(2))
    with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of length 4"):
        picked.eval([[0, 1], [bad, 2]])
    assert_array_equal(picked.eval([[3, -4]]), [[3, 0]])


def test_a_subscript_names_the_index_and_the_bound():
    with pytest.raises(IndexError, match="index -4 is out of range for an axis of length 3"):
        C.input_variable((2, 3))[0, [1, -4]]


def test_one_hot_is_zero_out_of_range():
    encoded = C.one_hot(C.input_variable(4), 2).eval([[-1, 1.7, 2, 0]])
    assert_array_equal(encoded, [[[0, 0], [0, 1], [0, 0], [1, 0]]])


def test_strided_subscripts_agree_with_python():
    x, data = C.input_variable(7, needs_gradient=True), np.arange(7.0)
    bounds = [None, 0, 2, -2, 9]
    keys = [slice(*key) for key in itertools.product(bounds, bounds, [1, 3, -1, -2])]
    keys = [key for key in keys if data[key].size]
    joined = C.splice(*[x[key] for key in keys])
    slope, value = joined.grad([data], outputs=[joined.output])
    expected = np.concatenate([data[key] for key in keys])
    assert_array_equal(value[0], expected)
    assert_array_equal(slope[0], np.bincount(expected.astype(int)))


FREE = {
    "subscripts": (
        lambda x: C.splice(x[1:], x[::-2], x[np.int64(-2) :], x[-1], x[1:-1:-1], axis=0),
        lambda x: np.concatenate([x[1:], x[::-2], x[-2:], x[-1:], x[1:-1][::-1]]),
    ),
    "reshape": (lambda x: C.reshape(C.swapaxes(x), -1), lambda x: x.T.ravel()),
    "mean": (lambda x: x - C.reduce_mean(x, 0), lambda x: x - x.mean(0)),
    "argmax": (C.argmax, np.argmax),
    "times": (lambda x: C.times_transpose(x, x), lambda x: x @ x.T),
    "gather": (lambda x: C.gather(x, [-1, 1]), lambda x: x[[-1, 1]]),
    "pad": (
        lambda x: C.pad(x, [(1, 2), (0, 0)], C.REFLECT_PAD),
        lambda x: np.pad(x, [(1, 2), (0, 0)], "reflect"),
    ),
}


@pytest.mark.parametrize(("op", "formula"), FREE.values(), ids=FREE)
def test_a_free_length_may_change_between_calls(op, formula, rng):
    function = op(C.input_variable((C.FreeDimension, 2), np.float64))
    for length in (3, 6):
        data = rng.normal(size=(2, length, 2))
        expected = np.array([formula(sample) for sample in data], np.float64)
        assert_allclose(function.eval(data), expected, rtol=1e-12, atol=1e-14, strict=True)


def test_a_free_length_that_is_too_short_is_refused():
    function = C.top_k(C.input_variable(C.FreeDimension), 3)
    with pytest.raises(ValueError, match="top_k"):
        function.eval([[1, 2]])


def test_an_empty_batch():
    x, weight = C.input_variable(3), C.parameter((3, 2), 1)
    scores = C.softmax(C.times(x, weight))
    total = C.reduce_sum(scores, C.Axis.default_batch_axis())
    picked = C.gather(weight, C.argmax(x))
    empty = np.zeros((0, 3), np.float32)
    results = C.combine(scores, total, picked).eval(empty)
    assert results[scores.output].shape == results[picked.output].shape == (0, 2)
    assert_array_equal(results[total.output], [0, 0])
    assert_array_equal((scores * picked).grad(empty, [weight]), np.zeros((3, 2)))
