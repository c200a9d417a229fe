import numpy as np
import pytest

import graphkit as C
from tests.convolution.naive import check, convolve, filters, image, transpose

FREE = C.FreeDimension

CONVOLUTIONS = {
    "1d-skips-the-start": ((2, 2, 2), (2, 8), dict(strides=4, pad=True)),
    "2d-per-axis": ((3, 2, 3, 2), (2, 6, 5), dict(strides=(2, 1), pad=(True, False))),
    "3d": ((2, 1, 2, 3, 2), (1, 3, 4, 3), dict(strides=(1, 3, 2), pad=True)),
    "dilated": ((2, 2, 2, 3), (2, 6, 7), dict(strides=(1, 2), gaps=(3, 2), pad=True)),
    "grouped": ((4, 2, 2, 2), (4, 3, 4), dict(groups=2)),
    "depthwise-wider-than-the-image": ((4, 1, 5), (2, 3), dict(groups=2, pad=True)),
}
TRANSPOSES = {
    "smallest": ((2, 3, 3, 2), (2, 2, 3), (5, 6), False, dict(strides=2)),
    "chosen": ((2, 1, 4), (2, 3), (9,), True, dict(strides=3, pad=True)),
    "chosen-unpadded": ((1, 2, 2), (1, 3), (10,), True, dict(strides=3)),
    "dilated": ((2, 2, 3, 2), (2, 3, 2), (5, 2), False, dict(strides=(2, 1), gaps=2, pad=True)),
}
SEQUENTIAL = {
    "padded": ((2, 2, 4), (5, 1, 3), dict(pad=True)),
    "shortened": ((2, 2, 2), (3, 7, 4), dict(strides=2, gaps=2)),
    "each-centred": ((2, 2, 3, 2), (7, 6, 2), dict(strides=(3, 1), pad=(True, False))),
}


def spelled(strides=1, pad=False, gaps=1, **others):
    return dict(strides=strides, auto_padding=pad, dilation=gaps, **others)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, backend, rng):
    w_shape, shape, options = CONVOLUTIONS[name]
    w, x = filters(*w_shape), image(*shape)
    y = C.convolution(w, x, **spelled(**options))
    check(y, {x: rng.standard_normal((2, *shape))}, lambda w, x: convolve(w, x, **options), [w])


@pytest.mark.parametrize("name", TRANSPOSES)
def test_transpose(name, backend, rng):
    w_shape, shape, lengths, is_chosen, options = TRANSPOSES[name]
    w, x = filters(*w_shape), image(*shape)
    output_shape = (w_shape[1], *lengths) if is_chosen else None
    y = C.convolution_transpose(w, x, output_shape=output_shape, **spelled(**options))
    feed = {x: rng.standard_normal((2, *shape))}
    check(y, feed, lambda w, x: transpose(w, x, lengths, **options), [w])


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_along_sequences_of_different_lengths(name, backend, rng):
    w_shape, lengths, options = SEQUENTIAL[name]
    step = (2, 4)[: len(w_shape) - 2]
    w, x = filters(*w_shape), C.sequence.input_variable(step, np.float64, needs_gradient=True)
    y = C.convolution(w, x, sequential=True, **spelled(**options))
    feed = {x: [rng.standard_normal((length, *step)) for length in lengths]}
    check(y, feed, lambda w, x: convolve(w, x.swapaxes(0, 1), **options).swapaxes(0, 1), [w])


def test_each_step_of_a_sequence_is_an_image(backend, rng):
    w, x = filters(2, 1, 2), C.sequence.input_variable((1, 3), np.float64, needs_gradient=True)
    feed = {x: [rng.standard_normal((length, 1, 3)) for length in (1, 3)]}
    check(
        C.convolution(w, x), feed, lambda w, s: np.array([convolve(w, x, pad=True) for x in s]), [w]
    )


def test_one_filter_without_batch_or_channels(backend, rng):
    w, x = rng.standard_normal((2, 2)), rng.standard_normal((3, 4))
    y = C.convolution(C.constant(w), C.constant(x), auto_padding=[False], reduction_rank=0)
    np.testing.assert_allclose(y.eval(), convolve(w[None, None], x[None]))


def test_free_lengths(backend, rng):
    w, x, options = filters(2, 2, 3), image(2, FREE), dict(strides=3, pad=True)
    y = C.convolution_transpose(w, C.convolution(w, x, strides=3), strides=3)
    assert y.shape == (2, FREE)
    for length in (7, 9):
        feed = {x: rng.standard_normal((1, 2, length))}
        check(y, feed, lambda w, x: transpose(w, convolve(w, x, **options), (7,), **options), [w])


def test_short_options_line_up_right_and_their_first_entry_repeats():
    y = C.convolution(filters(2, 3, 3, 3, 3), image(3, 7, 7, 7), (2, 1), auto_padding=[False, True])
    assert y.shape == (2, 3, 3, 7)


@pytest.mark.parametrize(
    ("w_shape", "options", "message"),
    [
        ((2, 2, 2, 2), {}, "filters for 2 channels"),
        ((2, 3, 5, 5), dict(auto_padding=False), "cannot fit a window of 5"),
        ((2, 1, 2, 2), dict(groups=3), "cannot split 2 filters"),
        ((2, 3, 2, 2), dict(strides=0), "positive integers in strides"),
        ((2, 3, 2, 2), dict(strides=(1, 1, 1, 1)), "entries in strides"),
        ((2, 3, 2, 2), dict(sharing=False), "sharing=True"),
        ((2, 2), {}, "an axis for each"),
    ],
)
def test_bad_options(w_shape, options, message):
    with pytest.raises(C.ShapeError, match=message):
        C.convolution(filters(*w_shape), image(3, 4, 4), **options)


def test_an_output_shape_that_no_convolution_maps_back():
    with pytest.raises(C.ShapeError, match=r"from \(2, 5\) to \(2, 6\)"):
        C.convolution_transpose(filters(1, 2, 3), image(1, 3), strides=2, output_shape=(2, 7))


def test_data_shorter_than_the_window(backend):
    w, steps = filters(1, 1, 3), C.sequence.input_variable(1, np.float64)
    for length in (1, 2):
        with pytest.raises(ValueError, match="cannot fit a window of 3"):
            C.convolution(w, image(1, FREE), auto_padding=False).eval(np.ones((1, 1, length)))
    with pytest.raises(ValueError, match="3 steps or more"):
        y = C.convolution(w, steps, auto_padding=False, sequential=True)
        y.eval({steps: [np.ones((4, 1)), np.ones((2, 1))]})
