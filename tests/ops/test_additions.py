"""What the table cannot show of the ops that CNTK lacks."""

import numpy as np
import pytest
from scipy import special

import graphkit as C


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_within_a_few_ulps_everywhere(backend, dtype):
    data = np.r_[np.linspace(-7, 7, 20001), np.logspace(-30, 30, 500), np.inf, -np.inf].astype(
        dtype
    )
    y = C.erf(C.input_variable((), dtype))
    exact = special.erf(data.astype(np.float64))
    assert np.max(abs(y.eval(data) - exact) / np.spacing(abs(exact).astype(dtype))) <= 8
    np.testing.assert_array_equal(y.eval(np.array([np.nan, 0, 9], dtype)), [np.nan, 0, 1])
    assert np.signbit(y.eval(np.array([0.0, -0.0], dtype))).tolist() == [False, True]
    assert np.max(abs(y.eval(data) - exact)[abs(data) > 2.5]) <= np.finfo(dtype).eps


def test_flip_reverses_each_sequence_by_its_own_length(backend):
    x = C.sequence.input_variable(())
    found = C.flip(x, x.dynamic_axes[1]).eval([np.float32([1, 2, 3]), np.float32([4, 5])])
    assert [steps.tolist() for steps in found] == [[3, 2, 1], [5, 4]]


def test_free_lengths(backend, rng):
    x, y = C.input_variable((2, 3, C.FreeDimension)), C.input_variable((1, C.FreeDimension, 2))
    for length in (1, 4):
        a, b = [
            rng.normal(size=(2, *s)).astype(np.float32) for s in [(2, 3, length), (1, length, 2)]
        ]
        np.testing.assert_allclose(C.matmul(x, y).eval({x: a, y: b}), a @ b, atol=1e-5)
        np.testing.assert_array_equal(C.tile(C.flip(x, -1), 2).eval(a), np.tile(a[..., ::-1], 2))
    with pytest.raises(ValueError, match="as many columns"):
        C.matmul(x, y).eval({x: a, y: b[:, :, :1]})


@pytest.mark.parametrize("offset", [0, 1e5])
def test_categorical_draws_with_the_softmax_probabilities(backend, offset):
    logits = np.float32([[0, 1, -np.inf, 2], [3, -np.inf, 2, 0]])
    drawn = C.random.categorical(C.input_variable(4), 10000, seed=1).eval(logits + offset)
    shares = np.array([np.bincount(row.astype(int), minlength=4) for row in drawn]) / 10000
    np.testing.assert_allclose(shares, special.softmax(logits, 1), atol=0.02)
    assert shares[0, 2] == shares[1, 1] == 0


def test_categorical_along_an_axis_with_certain_and_impossible_choices(backend):
    logits = np.float32([[[0, -np.inf, -np.inf, 0], [np.inf, 1, -np.inf, np.nan]]])
    drawn = C.random.categorical(C.input_variable((2, 4)), axis=0).eval(logits)
    np.testing.assert_array_equal(drawn, [[[1, 1, np.nan, np.nan]]])
