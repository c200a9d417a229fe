import numpy as np
import pytest

import graphkit as C
from tests.convolution.naive import check, image, pool, unpool

KINDS = {"max": (C.MAX_POOLING, np.max), "average": (C.AVG_POOLING, np.mean)}
WINDOWS = {
    "overlapping": ((2, 5, 6), (3, 2), (2, 1), True, False),
    "ceil": ((1, 5, 8), (2, 4), (2, 3), (False, True), True),
    "across-channels": ((4, 2, 5), (2, 1, 2), (2, 1, 3), False, False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", WINDOWS)
def test_pooling(name, kind, backend, rng):
    (shape, taps, strides, pad, ceil), (code, combine) = WINDOWS[name], KINDS[kind]
    x = image(*shape)
    y = C.pooling(x, code, taps, strides, pad, ceil)
    feed = {x: rng.standard_normal((2, *shape)) - 3}
    check(y, feed, lambda x: pool(x, combine, taps, strides=strides, pad=pad, ceil=ceil))


def test_include_pad(backend):
    y = C.pooling(image(6), C.AVG_POOLING, 3, 2, True, ceil_out_dim=True, include_pad=True)
    np.testing.assert_allclose(y.eval(np.arange(1.0, 7)), [[1, 3, 5, 2]])


@pytest.mark.parametrize(
    ("layer", "combine"),
    [(C.layers.GlobalMaxPooling, np.max), (C.layers.GlobalAveragePooling, np.mean)],
)
def test_global_pooling_of_free_lengths(layer, combine, backend, rng):
    x = image(2, C.FreeDimension, C.FreeDimension)
    y = layer()(x)
    assert y.shape == (2, 1, 1)
    check(y, {x: rng.standard_normal((2, 2, 3, 4))}, lambda x: combine(x, (1, 2), keepdims=True))


@pytest.mark.parametrize(("taps", "strides", "pad"), [((2, 2), 2, False), ((3, 3), (1, 2), True)])
def test_unpooling(taps, strides, pad, backend, rng):
    x = C.input_variable((2, 4, 5), np.float64)
    values = image(*C.pooling(x, C.MAX_POOLING, taps, strides, pad).shape)
    y = C.layers.MaxUnpooling(taps, strides, pad)(values, x)
    feed = {v: rng.standard_normal((2, *v.shape)) - 2 for v in (values, x)}
    check(y, feed, lambda values, x: unpool(values, x, taps, strides=strides, pad=pad))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: C.pooling(x, 2, (2, 2)), "MAX_POOLING or"),
        (lambda x: C.pooling(x, C.MAX_POOLING, (0, 2)), "positive integers"),
        (lambda x: C.pooling(x, C.MAX_POOLING, (1, 1, 1, 1)), "more than its operand has"),
        (lambda x: C.unpooling(x, x, C.MAX_UNPOOLING, (2, 2)), r"shape \(1, 3, 3\)"),
    ],
)
def test_bad_options(build, message):
    with pytest.raises(C.ShapeError, match=message):
        build(image(1, 4, 4))
