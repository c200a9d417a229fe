import math

import numpy as np
import pytest

import graphkit as C
from tests.convolution.naive import check, filters, image


def pool_regions(x, boxes, rows, columns):
    def bin(first, last, count, k):
        size = max(last - first + 1, 1) / count
        ends = first + math.floor(k * size), first + math.ceil((k + 1) * size)
        return slice(*np.maximum(ends, 0))

    y = np.zeros((len(boxes), len(x), rows, columns))
    for region, channel, i, j in np.ndindex(y.shape):
        x1, y1, x2, y2 = boxes[region]
        pixels = x[channel, bin(y1, y2, rows, i), bin(x1, x2, columns, j)]
        y[region, channel, i, j] = pixels.max() if pixels.size else 0
    return y


def test_roipooling(backend, rng):
    x, rois = image(2, 6, C.FreeDimension), C.input_variable((C.FreeDimension, 4), np.float64)
    boxes = np.array(
        [[[0, 0, 7, 5], [2, 1, 6, 3], [4, 4, 4, 4]], [[5, 3, 20, 20], [-3, -3, 2, 2], [4, 4, 1, 1]]]
    )
    y = C.roipooling(x, rois, C.MAX_POOLING, (2, 4), 0.5)
    feed = {x: rng.standard_normal((2, 2, 6, 8)), rois: 2 * boxes + 0.6}
    check(y, feed, lambda x, rois: pool_regions(x, np.rint(rois / 2).astype(int), 2, 4))


def test_crop_manual(backend, rng):
    x = image(2, 5, 6)
    y = C.crop_manual(x, C.constant(np.zeros((1, 2, 3))), 1, 2)
    check(y, {x: rng.standard_normal((2, 2, 5, 6))}, lambda x: x[:, 2:4, 1:4])


def down(x, taps, stride=1, pad=False):
    return C.convolution(filters(1, 1, *taps), x, stride, auto_padding=pad)


def up(x, taps, stride):
    return C.convolution_transpose(filters(1, 1, *taps), x, stride, auto_padding=False)


def halve(x):
    return C.layers.MaxPooling((2, 2), 2)(x)


#: The input, the referent, and the offsets that CNTK finds between them.
PATHS = {
    "valid": (lambda x: x, lambda x: C.relu(down(x, (4, 5)) + 1), (1, 2)),
    "upsampled": (lambda x: up(halve(halve(x)), (8, 8), 4), lambda x: x, (3, 3)),
    "both": (lambda x: up(down(x, (5, 5), 4, True), (9, 9), 4), lambda x: down(x, (5, 5)), (5, 5)),
    "half-a-pixel": (halve, lambda x: halve(down(x, (7, 3))), (1, 0)),
    "cropped": (lambda x: x, lambda x: C.crop_manual(x, halve(x), 1, 2), (2, 1)),
}


@pytest.mark.parametrize("name", PATHS)
def test_crop_automatic(name, rng):
    x, data = image(1, 24, 24), rng.standard_normal((1, 1, 24, 24))
    whole, like, (top, left) = C.alias(PATHS[name][0](x)), PATHS[name][1](x), PATHS[name][2]
    with C.debugging.use_backend("reference"):
        expected = whole.eval(data)[..., top : top + like.shape[1], left : left + like.shape[2]]
        np.testing.assert_array_equal(C.crop_automatic(whole, like).eval(data), expected)


def test_crop_with_ancestors(backend, rng):
    a, b, data = image(1, 8, 8), image(1, 8, 8), rng.standard_normal((1, 1, 8, 8))
    y = C.crop_automatic_with_ancestors(a, down(b, (5, 3)), a, b)
    np.testing.assert_array_equal(y.eval({a: data, b: 0 * data}), data[..., 2:6, 1:7])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: C.crop_automatic(x, image(1, 4, 4)), "finds no image"),
        (lambda x: C.crop_automatic(x, C.swapaxes(x, 1, 2)), "finds no image"),
        (lambda x: C.crop_automatic(x, halve(x)), "one resolution"),
        (lambda x: C.crop_manual(x, halve(x), 5, 0), "cannot fit"),
        (lambda x: C.roipooling(x, image(1, 4), C.AVG_POOLING, (2, 2), 1), "MAX_POOLING"),
        (lambda x: C.roipooling(x, image(1, 5), C.MAX_POOLING, (2, 2), 1), r"\(regions, 4\)"),
    ],
)
def test_bad_operands(build, message):
    with pytest.raises(C.ShapeError, match=message):
        build(image(1, 8, 8))
