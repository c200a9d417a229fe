"""`stop_at_nan` names the op and the line where NaN or infinity starts, and changes no result."""

import sys

import numpy as np
import pytest

import graphkit as C
from tests.conformance.test_recorded import CASES, assert_matches, recorded, run_case


@pytest.fixture(autouse=True)
def _watched():
    with C.debugging.stop_at_nan():
        yield


def here():
    return rf"\(test_stop_at_nan.py, line {sys._getframe(1).f_lineno}\)"


def test_the_first_op_is_named_even_if_the_result_hides_it():
    x = C.input_variable(2, name="x")
    large, line = C.exp(x, name="growth"), here()
    function = C.argmax(large - large)
    assert function.eval([[1, 2]]) == 0
    message = (
        rf"exp named 'growth' {line} produced infinity in 1 of 2 .*\n  the input 'x' .*1 to 99"
    )
    with pytest.raises(FloatingPointError, match=message):
        function.eval([[1, 99]])
    with (
        C.debugging.stop_at_nan(infinity=False),
        pytest.raises(FloatingPointError, match=r"^minus .* produced NaN"),
    ):
        function.eval([[1, 99]])


def test_it_ends_with_its_block():
    function = C.exp(C.input_variable(1))
    with C.debugging.stop_at_nan(infinity=False):
        assert function.eval([[99]]) == np.inf
    with pytest.raises(FloatingPointError):
        function.eval([[99]])


def test_nan_in_the_data_is_told_apart():
    with pytest.raises(FloatingPointError, match="the input 'x' already holds NaN"):
        C.layers.Dense(2)(C.input_variable(2, name="x")).eval([[1, np.nan]])


def test_a_mask_of_infinities_is_no_fault():
    x = C.input_variable(2, needs_gradient=True)
    chances = C.softmax(x + np.array([0, -np.inf], "f"))
    gradient, value = chances.grad([[1, 2]], outputs=chances)
    np.testing.assert_array_equal([gradient, value], [[[0, 0]], [[1, 0]]])


def test_inside_a_recurrence_and_a_loop():
    steps, x = C.sequence.input_variable(1), C.input_variable(1)
    folded, line = C.layers.Fold(lambda h, u: C.square(h + u))(steps), here()
    with pytest.raises(FloatingPointError, match=rf"^square {line} produced infinity"):
        folded.eval([np.ones((20, 1), "f")])
    (scanned, _), line = C.scan(lambda v, _: (v * 1e9, None), x, length=9), here()
    with pytest.raises(FloatingPointError, match=rf"^element_times {line} produced infinity"):
        scanned.eval([[1]])


def test_a_derivative_and_nothing_is_trained():
    x, weight = C.input_variable(2), C.parameter(2, 1.0, name="weight")
    root, line = C.sqrt(x * weight), here()
    trainer = C.Trainer(root, C.reduce_sum(root), C.sgd([weight], 0.1))
    with pytest.raises(FloatingPointError, match=rf"^the derivative of sqrt {line} produced inf"):
        trainer.train_minibatch([[0, 4]])
    np.testing.assert_array_equal(weight.value, [1, 1])
    assert trainer.total_number_of_samples_seen == 0


def test_an_update():
    x, weight = C.input_variable(1), C.parameter(1, name="weight")
    trainer = C.Trainer(None, x * weight, C.sgd([weight], 1e30))
    with pytest.raises(FloatingPointError, match="update of the parameter 'weight' produced inf"):
        trainer.train_minibatch([[1e30]])
    assert weight.value == 0


@pytest.mark.parametrize("label", list(CASES)[::6])
def test_sound_programs_give_their_results(label):
    group, name = label.split(".")
    assert_matches(run_case(label), recorded(group)[name], "result")
