import numpy as np
import pytest

import graphkit as C
from graphkit import layers as L
from tests.convolution.naive import check, convolve, image, transpose

#: A layer, and the shapes of its input, its output, W and b.
SHAPES = [
    (lambda: L.Convolution1D(3, 4, strides=2), (2, 7), (4, 3), (4, 2, 3), (4, 1)),
    (lambda: L.Convolution2D(3, 4, groups=2), (6, 5, 5), (4, 3, 3), (4, 3, 3, 3), (4, 1, 1)),
    (lambda: L.Convolution3D(2, 4), (1, 3, 3, 2), (4, 2, 2, 1), (4, 1, 2, 2, 2), (4, 1, 1, 1)),
    (lambda: L.Convolution((3, 2), reduction_rank=0), (4, 4), (2, 3), (1, 1, 3, 2), (1, 1, 1)),
    (lambda: L.Convolution((3, 2), 4, sequential=True), (2, 6), (4, 5), (4, 2, 3, 2), (4, 1, 1)),
    (lambda: L.SequentialConvolution(3, 4, reduction_rank=0), (), (4,), (4, 1, 3), (4,)),
    (lambda: L.ConvolutionTranspose1D(2, 4, output_shape=4), (2, 3), (4, 4), (2, 4, 2), (4, 1)),
    (lambda: L.ConvolutionTranspose(3, 4, reduction_rank=0), (5,), (4, 7), (1, 4, 3), (4, 1)),
]


@pytest.mark.parametrize(("layer", "x", "y", "w", "b"), SHAPES)
def test_shapes(layer, x, y, w, b):
    applied = layer()(C.sequence.input_variable(x))
    assert (applied.shape, applied.W.shape, applied.b.shape) == (y, w, b)


@pytest.mark.parametrize(
    ("layer", "init", "fan"),
    [
        (L.Convolution2D, C.glorot_uniform(), (20 + 50) * 9),
        (L.Convolution2D, C.he_uniform(), 20 * 9),
        (L.ConvolutionTranspose2D, C.he_uniform(), 50 * 9),
    ],
)
def test_initial_scale(layer, init, fan):
    weights = layer(3, 50, init=init)(C.input_variable((20, 4, 4))).W.value
    assert np.abs(weights).max() == pytest.approx((6 / fan) ** 0.5, rel=0.01)


def test_default_options_and_an_array_for_init(backend, rng):
    x, first = image(2, 4, 4), rng.standard_normal((3, 2, 3, 3))
    with C.default_options(dtype=np.float64, pad=True, activation=C.tanh, init_bias=0.5):
        down = L.Convolution2D(3, 3, init=first, strides=2)
        up = L.ConvolutionTranspose2D(2, 1, bias=False, activation=None, pad=False)

    def formula(w, b, v, x):
        return transpose(v, np.tanh(convolve(w, x, strides=2, pad=True) + b), (3, 3))

    check(up(down(x)), {x: rng.standard_normal((2, 2, 4, 4))}, formula, [down.W, down.b, up.W])
    np.testing.assert_array_equal(down.W.value, first)
    np.testing.assert_array_equal(down.b.value, np.full((3, 1, 1), 0.5))


def test_an_array_for_init_may_leave_out_the_missing_axes():
    layer = L.Convolution((1, 2), 3, reduction_rank=0, init=np.arange(6).reshape(3, 1, 2))
    np.testing.assert_array_equal(layer.W.value, np.arange(6).reshape(3, 1, 1, 2))


def test_a_window_over_sparse_words_shares_its_axis_with_a_slice(backend):
    words = C.sequence.input_variable(3, is_sparse=True)
    pairs = L.Convolution(2, 1, sequential=True, init=np.array([[[1, 10], [2, 20], [3, 30]]]))
    y = pairs(words) + 0 * C.sequence.slice(C.reduce_sum(words), 1, 0)
    found = y.eval({words: C.Value.one_hot([[0, 2, 1], [1, 1]], 3)})
    assert [x.ravel().tolist() for x in found] == [[31, 23], [22]]


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: L.Convolution2D((3, 3, 3), 2), ValueError),
        (lambda: L.Convolution2D(3, 2, strides=(1, 2, 2)), ValueError),
        (lambda: L.Convolution2D(3, 0), ValueError),
        (lambda: L.Convolution(3, 2, transpose_weight=True), NotImplementedError),
        (lambda: L.MaxPooling(2), TypeError),
    ],
)
def test_bad_options(build, error):
    with pytest.raises(error):
        build()


def test_channels_are_inferred_inside_a_recurrence(backend, rng):
    x = C.sequence.input_variable((2, 3), np.float64, needs_gradient=True)
    with C.default_options(dtype=np.float64):
        mix = L.Convolution1D(3, 2, pad=True, bias=False)
    y = L.Recurrence(lambda h, x: C.tanh(mix(h) + x))(x)

    def formula(w, steps):
        states = [np.zeros((2, 3))]
        for step in steps:
            states.append(np.tanh(convolve(w, states[-1], pad=True) + step))
        return np.array(states[1:])

    check(y, {x: [rng.standard_normal((length, 2, 3)) for length in (3, 2)]}, formula, [mix.W])
