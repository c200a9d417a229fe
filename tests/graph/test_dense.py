"""`Dense`, and the initializers and default options that it draws on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphkit as C
from graphkit.layers import Dense


@pytest.mark.parametrize(
    ("shape", "options", "weights", "formula"),
    [
        (4, {}, (2, 3, 4), "nab,abo->no"),
        ((4, 5), {}, (2, 3, 4, 5), "nab,abop->nop"),
        (4, {"input_rank": 1}, (3, 4), "nab,bo->nao"),
        (4, {"map_rank": 1}, (3, 4), "nab,bo->nao"),
    ],
)
def test_axes_that_the_weights_span(shape, options, weights, formula, backend, rng):
    layer = Dense(shape, C.tanh, init_bias=0.5, **options)(C.input_variable((2, 3)))
    data = rng.normal(size=(7, 2, 3))
    assert layer.W.shape == weights
    expected = np.tanh(np.einsum(formula, data, layer.W.value) + 0.5)
    assert_allclose(layer.eval(data), expected, atol=1e-5)


def test_a_layer_shares_its_parameters_between_uses():
    layer = Dense(2)
    assert layer(C.input_variable(3)).parameters == layer(C.input_variable(3)).parameters
    with pytest.raises(C.ShapeError):
        layer(C.input_variable(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": ()}, "at least one axis"),
        ({"shape": 2, "init": None}, "needs an init"),
        ({"shape": 2, "input_rank": 1, "map_rank": 1}, "not both"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        Dense(**options)


def test_the_innermost_default_wins_and_an_argument_beats_it():
    x, ones = C.input_variable(1), C.default_options(init=1, bias=False)
    with ones:
        with C.default_options(init=2), C.default_options_for(C.parameter, init=9):
            layers = [Dense(1), Dense(1, init=3)]
            with ones:
                layers.append(Dense(1))
        layers.append(Dense(1))
    values = [[p.value.item() for p in layer(x).parameters] for layer in layers]
    assert values == [[2], [3], [1], [1]]
    assert len(Dense(1).parameters) == 2


def test_default_options_end_with_an_exception():
    with pytest.raises(KeyError, match="float64"), C.default_options(dtype=np.float64):
        raise KeyError(C.input_variable(1).dtype)
    assert C.input_variable(1).dtype is np.float32


FAN_IN, FAN_OUT = 300, 100


@pytest.mark.parametrize(
    ("init", "variance", "peak"),  # the peak is in standard deviations; None if there is no bound
    [
        (C.uniform(0.3, seed=1), 0.03, 3**0.5),
        (C.normal(0.3, seed=1), 0.09, None),
        (C.truncated_normal(1, seed=1), 0.7737, 2 / 0.7737**0.5),
        (C.xavier(seed=1), 1 / FAN_IN, 3**0.5),
        (C.glorot_uniform(seed=1), 2 / (FAN_IN + FAN_OUT), 3**0.5),
        (C.glorot_normal(3, seed=1), 18 / (FAN_IN + FAN_OUT), None),
        (C.he_uniform(seed=1), 2 / FAN_IN, 3**0.5),
        (C.he_normal(seed=1), 2 / FAN_IN, None),
    ],
)
def test_initializer_statistics(init, variance, peak):
    values = Dense((10, 10), init=init)(C.input_variable((3, 100))).W.value / variance**0.5
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.02)
    largest = abs(values).max()
    assert largest > 3.5 if peak is None else largest == pytest.approx(peak, rel=0.002)


def test_only_a_seed_repeats_the_values():
    seeded, unseeded = C.normal(1, seed=7), C.normal(1)
    assert_array_equal(C.parameter(5, seeded).value, C.parameter(5, seeded).value)
    assert (C.parameter(5, unseeded).value != C.parameter(5, unseeded).value).all()
