"""`check_gradients` passes right gradients, catches wrong ones, and changes nothing."""

import numpy as np
import pytest

import graphkit as C
from graphkit.debugging import check_gradients
from graphkit.ops.functions import UserFunction

pytestmark = pytest.mark.filterwarnings("error")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


class Cube(UserFunction):
    """x ** 3, whose gradient is multiplied by `fault`."""

    def __init__(self, x, fault):
        super().__init__([x])
        self.fault, self.calls = fault, 0

    def infer_outputs(self):
        (x,) = self.inputs
        return [C.output_variable(x.shape, x.dtype, x.dynamic_axes)]

    def forward(self, x, device=None, outputs_to_retain=None):
        self.calls += 1
        return x, x**3

    def backward(self, x, gradient):
        return 3 * x**2 * gradient * self.fault


def cube(x, fault=1):
    return C.user_function(Cube(x, fault))


@each_dtype
def test_a_wrong_element_is_named_with_both_values(dtype):
    x, data = C.input_variable(3, dtype, True, name="x"), np.array([[1, 2, 3]], dtype)
    check_gradients(cube(x), data)
    with pytest.raises(AssertionError, match=r"'x'.*\[0, 1\].*gives 12\.1[12].*give (12|11\.99)"):
        check_gradients(C.reduce_sum(cube(x, np.array([1, 1.01, 1]))), {"x": data})


@pytest.mark.parametrize("fault", [0, -1, np.nan, 1.0001])
def test_faults_are_caught_where_the_plain_sum_is_constant(fault):
    x = C.input_variable(3, np.float64, True)
    with pytest.raises(AssertionError, match="is wrong"):
        check_gradients(C.softmax(cube(x, fault)), np.array([[0.5, 1, -0.7]]))


def test_a_large_input_is_sampled_and_crossed_by_a_direction(rng):
    x, data = C.input_variable(5000, np.float64, True), rng.uniform(1, 2, (1, 5000))
    right = Cube(x, 1)
    check_gradients(C.user_function(right), data, max_elements=8)
    assert right.calls < 50
    with pytest.raises(AssertionError, match="random direction"):
        check_gradients(cube(x, np.arange(5000) != 77), data, max_elements=8)


@each_dtype
def test_a_model_passes_and_is_left_as_it_was(dtype, rng):
    x = C.input_variable(6, dtype, True)
    with C.default_options(dtype=dtype):
        hidden = C.layers.BatchNormalization()(C.layers.Dense(20, bias=False)(x))
        model = C.layers.Dense(3)(C.relu(hidden))
    stored = [*model.parameters, *model.constants]
    before, data = [x.value for x in stored], rng.normal(size=(16, 6)).astype(dtype)
    check_gradients(C.combine(model, C.reduce_mean(C.square(model))), data)
    with pytest.raises(AssertionError):
        check_gradients(cube(model, 2), data, model.parameters)
    for variable, value in zip(stored, before, strict=True):
        np.testing.assert_array_equal(variable.value, value)


def test_sequences():
    x = C.sequence.input_variable(1, np.float64, needs_gradient=True)
    data = [np.array([[1.0], [2]]), np.array([[3.0], [4], [5]])]
    check_gradients(C.layers.Recurrence(lambda h, x: C.tanh(h - x))(x), {x: data})
    frozen = C.element_select(C.equal(C.round(x), 4), C.stop_gradient(x), x)
    with pytest.raises(AssertionError, match=r"element \[1, 1, 0\]"):
        check_gradients(frozen, {x: data})


@pytest.mark.parametrize(
    ("op", "point"),
    [(C.relu, 1e-3), (C.log, 1e-3), (C.sin, 300), (cube, 0), (lambda x: (x + 300) - 300, 0.3)],
)
def test_awkward_points_in_float32(op, point):
    x = C.input_variable(1, needs_gradient=True)
    check_gradients(op(x), np.float32([[point]]))
    with pytest.raises(AssertionError):
        check_gradients(op(x) + C.stop_gradient(100 * x), np.float32([[point]]))


@pytest.mark.parametrize("distance", [0, 1e-7, -1e-6, 1e-5, -1e-4])
def test_a_kink_nearer_than_the_steps_is_no_fault_and_hides_none(distance):
    x, data = C.input_variable(2, needs_gradient=True), np.float32([[distance, 1]])
    check_gradients(C.relu(x) + 3, data)
    with pytest.raises(AssertionError, match=r"element \[0, 0\]"):
        check_gradients(C.relu(x) + 3 + C.stop_gradient(x * np.float32([3, 0])), data)


def test_networks_with_many_kinks_pass_and_a_small_fault_in_them_does_not(rng):
    x = C.input_variable(6, needs_gradient=True)
    model = C.layers.Dense(3)(C.relu(C.layers.BatchNormalization()(C.layers.Dense(20)(x))))
    faulty = model + C.stop_gradient(0.01 * model)
    for data in rng.normal(size=(30, 16, 6)).astype(np.float32):
        check_gradients(model, data, x)
        with pytest.raises(AssertionError):
            check_gradients(faulty, data, x)


def test_what_cannot_be_checked_is_said():
    x, data = C.input_variable(64, needs_gradient=True), np.ones((1, 64), np.float32)
    with pytest.warns(RuntimeWarning, match="float64"):
        check_gradients(x + 1e7, data)
    with pytest.warns(RuntimeWarning, match="kink"):
        check_gradients(C.relu(x - 1), data)
    with pytest.raises(ValueError, match="dropout"):
        check_gradients(C.dropout(x, 0.5), data)
    with pytest.raises(ValueError, match="NaN or infinite"):
        check_gradients(C.exp(1000 * x), data)
    with pytest.raises(ValueError, match="nothing to differentiate"):
        check_gradients(C.tanh(C.input_variable(64)), data)
