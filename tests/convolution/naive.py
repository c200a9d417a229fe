"""Convolution and pooling of one sample as plain loops, and a check of a graph against them."""

import itertools
import math

import numpy as np

import graphkit as C


def windows(lengths, taps, strides=1, pad=False, gaps=1, ceil=False):
    """The output's lengths, and for each place its (tap, pixel) pairs that are on the image."""
    starts = []
    for n, k, s, p, d in np.broadcast(lengths, taps, strides, pad, gaps):
        span = (k - 1) * d + 1
        count = (math.ceil if ceil else math.floor)((n - (1 if p else span)) / s) + 1
        left = (span - 1) // 2 - int((n - 1 - (count - 1) * s) / 2) if p else 0
        starts.append([place * s - left for place in range(count)])
    shape, found = tuple(map(len, starts)), {}
    for place, corner in zip(np.ndindex(shape), itertools.product(*starts), strict=True):
        pairs = [(tap, tuple(np.add(corner, np.multiply(tap, gaps)))) for tap in np.ndindex(taps)]
        found[place] = [
            (tap, at) for tap, at in pairs if min(at) >= 0 and np.less(at, lengths).all()
        ]
    return shape, found


def convolve(w, x, groups=1, **options):
    shape, places = windows(x.shape[1:], w.shape[2:], **options)
    y = np.zeros((len(w), *shape))
    for output in range(len(w)):
        group = np.split(x, groups)[output // (len(w) // groups)]
        for place, pairs in places.items():
            y[output][place] = sum(w[output, :, *tap] @ group[:, *at] for tap, at in pairs)
    return y


def transpose(w, x, lengths, **options):
    y = np.zeros((w.shape[1], *lengths))
    shape, places = windows(lengths, w.shape[2:], **options)
    assert shape == x.shape[1:]
    for place, pairs in places.items():
        for tap, at in pairs:
            y[:, *at] += x[:, *place] @ w[:, :, *tap]
    return y


def pool(x, combine, taps, **options):
    shape, places = windows(x.shape[-len(taps) :], taps, **options)
    y = np.zeros((*x.shape[: -len(taps)], *shape))
    for place, pairs in places.items():
        y[..., *place] = combine([x[..., *at] for _, at in pairs], axis=0)
    return y


def unpool(values, x, taps, **options):
    y = np.zeros_like(x)
    for place, pairs in windows(x.shape[1:], taps, **options)[1].items():
        for channel, image in enumerate(x):
            y[channel][max((at for _, at in pairs), key=image.__getitem__)] = values[channel][place]
    return y


def image(*shape):
    return C.input_variable(shape, np.float64, needs_gradient=True)


def filters(*shape):
    return C.parameter(shape, np.random.default_rng(1).standard_normal(shape), np.float64)


def check(y, feed, formula, parameters=()):
    """Compare the value with `formula(*parameters, *samples)`, and the gradient with its slopes.

    The loss is the sum of the sines, and each slope is taken along a random direction.
    """
    rng = np.random.default_rng(2)
    point = {p: p.value for p in parameters} | feed

    def expected(point):
        fixed = [point[p] for p in parameters]
        samples = zip(*[point[x] for x in feed], strict=True)
        return [formula(*fixed, *sample) for sample in samples]

    def loss(variable, direction, step):
        moved = [a + step * b for a, b in zip(point[variable], direction, strict=True)]
        moved = moved if variable in feed else np.array(moved)
        return sum(np.sin(sample).sum() for sample in expected(point | {variable: moved}))

    for found, wanted in zip(y.eval(feed), expected(point), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-11, strict=True)
    wrt = [variable for variable in point if variable.needs_gradient]
    gradients = C.sin(y).grad(feed, wrt=wrt)
    for variable in wrt:
        gradient = gradients[variable] if len(wrt) > 1 else gradients
        direction = [rng.standard_normal(np.shape(part)) for part in point[variable]]
        slope = (loss(variable, direction, 1e-6) - loss(variable, direction, -1e-6)) / 2e-6
        found = sum(np.sum(a * b) for a, b in zip(gradient, direction, strict=True))
        np.testing.assert_allclose(found, slope, rtol=1e-6, atol=1e-6)
