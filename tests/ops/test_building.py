"""Python's operators, `assign`, and what a user is told when a graph cannot be built."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphkit as C


def test_operators_build_graphs_from_either_side(backend):
    def expressions(x):
        array = np.array([2.0, 2.0, 4.0])
        arithmetic = [array + x, array - x, array * x, array / x, np.float64(2) * x, x**2, 2**x]
        return [*arithmetic, x < 2, x <= 2, x > 2, x >= 2, array < x, array >= x]

    data = np.float32([[1, 2, 8]])
    functions = expressions(C.input_variable(3))
    results = C.combine(functions).eval(data)
    for function, expected in zip(functions, expressions(data), strict=True):
        assert_array_equal(results[function.output], expected.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "decide", [lambda x: bool(x < 1), lambda x: 0 < x < 1, lambda x: max(x, 0)]
)
def test_a_comparison_has_no_truth_value(decide):
    with pytest.raises(TypeError, match="element_select"):
        decide(C.input_variable(1))


def test_assign_writes_after_the_pass(backend):
    weight = C.parameter(init=np.float32([1, 2]))
    doubled, read = C.assign(weight, weight * 2), weight + 0
    results = C.combine(doubled, read).eval()
    assert_array_equal(results[doubled.output], [2, 4])
    assert_array_equal(results[read.output], [1, 2])
    assert_array_equal(weight.value, [2, 4])


def test_a_shape_error_names_the_line_the_operands_and_the_cure():
    scores, bias = C.input_variable((2, 3), name="scores"), C.parameter(2, name="bias")
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(ValueError) as caught:
        scores + bias
    problem, left, right, cure = str(caught.value).split("\n  ")
    assert problem.startswith(f"plus (test_building.py, line {line}) cannot broadcast")
    assert left == "'scores' is [batch] (2, 3), float32."
    assert right == "'bias' is (2,), float32."
    assert "expand_dims" in cure


#: What to say about a call on an input of shape (2, 3).
REFUSED = {
    "one dtype": lambda x: x + C.input_variable(3, np.float64),
    "InferredDimension": lambda x: C.times(x, C.parameter((4, 5))),
    "output_rank from 1": lambda x: C.times(x, C.parameter((3, 5)), 3),
    "last axes have the same length": lambda x: C.times_transpose(x, C.parameter((3, 5))),
    "Give an axis from -2 to 1": lambda x: C.reduce_sum(x, 2),
    "empty list of axes": lambda x: C.reduce_sum(x, []),
    "cannot put 6 elements": lambda x: C.reshape(x, (4, -1)),
    "cannot work out the shape": lambda x: C.reshape(x, (-1, -1)),
    "Give one from -3 to 2": lambda x: C.expand_dims(x, 3),
    "only remove axes of length 1": lambda x: C.squeeze(x, 0),
    "each of the 2 axes once": lambda x: C.transpose(x, (0, 0)),
    "no axis 2": lambda x: C.swapaxes(x, 0, 2),
    "cannot broadcast": lambda x: C.splice(x, C.parameter((3, 3))),
    "a pair of counts": lambda x: C.pad(x, (1, 1)),
    "cannot mirror 2 elements": lambda x: C.pad(x, [(2, 0), (0, 0)], C.REFLECT_PAD),
    "whole blocks": lambda x: C.space_to_depth(C.reshape(x, (1, 2, 3)), 2),
    "batch axis takes no index": lambda x: x[:, 0, 0],
    "steps of 0": lambda x: x[::0],
    "as many begins": lambda x: C.slice(x, [0, 1], 0, 1),
    "cannot take 4 elements": lambda x: C.top_k(x, 4),
    "at least one class": lambda x: C.one_hot(x, 0),
    "no batch axis": C.to_batch,
    "steepness other than 0": lambda x: C.softplus(x, 0),
    "Reduce over the batch": lambda x: C.assign(C.parameter((2, 3)), x),
}


@pytest.mark.parametrize(("message", "call"), REFUSED.items(), ids=REFUSED)
def test_a_bad_call_is_explained(message, call):
    with pytest.raises(C.ShapeError, match=message) as caught:
        call(C.input_variable((2, 3), name="image"))
    assert "(test_building.py, line " in str(caught.value)
    assert "[batch] (" in str(caught.value)


@pytest.mark.parametrize("key", [1.0, True, [[0, 1]], "a", C.constant(0)])
def test_a_subscript_must_be_integers(key):
    with pytest.raises(TypeError, match="subscript"):
        C.input_variable(3)[key]
