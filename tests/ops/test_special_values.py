"""Ties, kinks, guarded domains, NaN and float16."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C

pytestmark = pytest.mark.usefixtures("backend")


def value_and_slope(op, point):
    x = C.input_variable(len(point), needs_gradient=True)
    function = op(x)
    slope, value = function.grad({x: [point]}, wrt=[x], outputs=[function.output])
    return value[0], slope[0]


#: Name: the op, a point, the value there, and the gradient of the value's sum.
POINTS = {
    "relu": (C.relu, [0], [0], [0]),
    "abs": (C.abs, [0], [0], [0]),
    "leaky_relu": (C.leaky_relu, [0], [0], [1]),
    "param_relu": (lambda x: C.param_relu(0.5, x), [0], [0], [1]),
    "elu": (lambda x: C.elu(x, 3), [0, 200], [0, 200], [1, 1]),
    "selu": (lambda x: C.selu(x, 2, 3), [0], [0], [2]),
    "clip": (lambda x: C.clip(x, 1, 2), [0, 1, 2, 3], [1, 1, 2, 2], [0, 1, 1, 0]),
    "clip-crossed": (lambda x: C.clip(x, 2, 1), [0, 1.5, 3], [1, 1, 1], [0, 0, 0]),
    "hard_sigmoid": (lambda x: C.hard_sigmoid(x, 0.5, 0.5), [-1, 0, 1], [0, 0.5, 1], [0, 0.5, 0]),
    "straight_through": (C.straight_through_impl, [-1, 0, 1, 2], [-1, -1, 1, 1], [1, 1, 1, 0]),
    "round": (C.round, [-1.5, 0.5, 2.5, 0.49999997], [-1, 1, 3, 0], [0, 0, 0, 0]),
    "element_max": (lambda x: C.element_max(x[0], x[1]), [1, 1], [1], [0, 1]),
    "element_min": (lambda x: C.element_min(x[0], x[1], x[2]), [1, 1, 1], [1], [0, 0, 1]),
    "reduce_max": (C.reduce_max, [2, 1, 2], 2, [1, 0, 1]),
    "reduce_min": (C.reduce_min, [1, 2, 1], 1, [1, 0, 1]),
    "argmax": (C.argmax, [1, 2, 2], 1, [0, 0, 0]),
    "argmin": (C.argmin, [2, 1, 1], 1, [0, 0, 0]),
    "hardmax": (C.hardmax, [1, 2, 2], [0, 1, 0], [0, 0, 0]),
    "top_k": (lambda x: C.top_k(x, 2)[0] + 0, [1, 3, 1, 1], [3, 1], [1, 1, 0, 0]),
    "reduce_prod-one_zero": (C.reduce_prod, [2, 0, 3], 0, [0, 6, 0]),
    "reduce_prod-two_zeros": (C.reduce_prod, [0, 0, 3], 0, [0, 0, 0]),
    "reduce_l2": (C.reduce_l2, [0, 0], 0, [0, 0]),
    "log": (C.log, [0, -1], [-85.1, -85.1], [9.087821e36, 9.087821e36]),
    "sqrt": (C.sqrt, [-1, 0, 4], [0, 0, 2], [np.inf, np.inf, 0.25]),
    "element_divide": (lambda x: x[0] / x[1], [3, 0], [0], [0, 0]),
    "reciprocal": (C.reciprocal, [0, 2], [0, 0.5], [0, -0.25]),
    "pow-zero_base": (lambda x: C.pow(x, [-1, 0, 1, 2]), [0] * 4, [0, 1, 0, 0], [0, 0, 1, 0]),
    "pow-exponent": (lambda x: C.pow([0, -2], x), [2, 2], [0, 4], [0, 0]),
    "sigmoid": (C.sigmoid, [-1000, 1000], [0, 1], [0, 0]),
    "softplus": (C.softplus, [-1000, 0, 1000], [0, np.log(2), 1000], [0, 0.5, 1]),
    "softmax": (C.softmax, [1000, 1000, -np.inf], [0.5, 0.5, 0], [0, 0, 0]),
    "log_softmax": (C.log_softmax, [1000, 0], [0, -1000], [-1, 1]),
    "log_add_exp": (lambda x: C.log_add_exp(x[0], x[1]), [-np.inf] * 2, [-np.inf], [0.5, 0.5]),
    "reduce_log_sum_exp": (C.reduce_log_sum_exp, [1000, -np.inf], 1000, [1, 0]),
}


@pytest.mark.parametrize(("op", "point", "value", "slope"), POINTS.values(), ids=POINTS)
def test_special_point(op, point, value, slope):
    found_value, found_slope = value_and_slope(op, point)
    assert_allclose(found_value, value, rtol=1e-6)
    assert_allclose(found_slope, slope, rtol=1e-6)


def test_nan_is_never_swallowed():
    x = C.input_variable(3)
    unary = [C.relu, C.leaky_relu, C.elu, C.selu, C.sigmoid, C.tanh, C.softplus, C.softsign]
    unary += [C.abs, C.log, C.sqrt, C.exp, C.reciprocal, C.floor, C.ceil, C.round]
    unary += [C.softmax, C.log_softmax, C.hardmax, C.straight_through_impl, C.argmax, C.argmin]
    unary += [C.reduce_max, C.reduce_min, C.reduce_prod, C.reduce_l2, C.reduce_log_sum_exp]
    binary = [C.element_max, C.element_min, C.element_divide, C.log_add_exp]
    outputs = {op.__name__: op(x) for op in unary}
    outputs |= {f"{op.__name__}(x, 0)": op(x, 0) for op in binary}
    outputs |= {f"{op.__name__}(0, x)": op(0, x) for op in binary}
    outputs |= {"clip": C.clip(x, 0, 1), "hard_sigmoid": C.hard_sigmoid(x, 1, 0)}
    outputs |= {"pow": C.pow(x, -1), "one_hot": C.one_hot(x, 3), "top_k": C.top_k(x, 1)[0] + 0}
    results = C.combine(list(outputs.values())).eval([[1, np.nan, 2], [1, 0, 2]])
    for name, function in outputs.items():
        with_nan, without = np.isnan(results[function.output])
        assert with_nan.any() and not without.any(), name


def test_float16_is_stored_narrow_and_summed_wide():
    x = C.input_variable(4096, np.float16, needs_gradient=True)
    total, data = C.reduce_sum(x * 3), np.ones((1, 4096), np.float16)
    slope, value = total.grad({x: data}, outputs=[total.output])
    # Added one at a time in float16, the threes would stop counting at 8192.
    assert_array_equal(value, np.float16([3 * 4096]), strict=True)
    assert_array_equal(slope, 3 * data, strict=True)


def test_cast_to_float16_rounds():
    x = C.input_variable(2)
    there_and_back = C.cast(C.cast(x, np.float16), np.float64)
    assert_array_equal(there_and_back.eval([[2049, 0.1]]), [[2048, np.float16(0.1)]])
    assert there_and_back.dtype == np.float64
